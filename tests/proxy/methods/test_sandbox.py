"""Each guard is tried on a file, a server or a process that the test itself made."""

import os
import shutil
import socket
import sys
import uuid
from pathlib import Path

import psutil
import pytest

from proxy.methods.sandbox import Sandbox, SandboxError, _own_folder
from proxy.settings import Settings
from tests.support.waiting import eventually

pytestmark = pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")


@pytest.fixture
def sandbox(tmp_path):
    def make(**given):
        verifier = {
            "command": [sys.executable, "-S", "solution.py"],
            "read_only": [sys.prefix, sys.base_prefix],
        }
        settings = Settings(data_dir=tmp_path / "data", verifiers={"v": verifier | given})
        return Sandbox(settings, settings.verifiers["v"])

    return make


async def run(sandbox, code):
    return await sandbox.run(code, lambda: True)


def raises(error, statement):
    return f"try:\n    {statement}\nexcept {error}:\n    pass\nelse:\n    raise SystemExit(3)\n"


async def test_the_exit_status_comes_back(sandbox):
    assert await run(sandbox(), "raise SystemExit(7)") == 7


async def test_the_working_folder_has_only_the_code_and_the_files(sandbox, tmp_path):
    (files := tmp_path / "checks").mkdir()
    files.chmod(0o755)
    (files / "given.txt").write_text("x")
    code = "import os\nassert sorted(os.listdir()) == ['given.txt', 'solution.py']"
    assert await run(sandbox(files=files), code) == 0


def test_the_sandboxs_own_folder_avoids_every_mount():
    assert _own_folder([Path("/work/env")]) == "/sandbox"
    assert _own_folder([Path("/sandbox/work/env"), Path("/opt/../sandbox_")]) == "/sandbox__"


async def test_nothing_outside_is_in_view(sandbox, tmp_path, monkeypatch):
    monkeypatch.setenv("PLANTED_FOR_TEST", "x")
    (planted := tmp_path / "planted").write_text("x")
    with socket.create_server(("127.0.0.1", 0)) as server:
        code = f"""import os, socket
assert os.getuid() != 0
assert "PLANTED_FOR_TEST" not in os.environ
assert not os.path.exists({str(planted)!r})
assert not os.path.exists("/proc/{os.getpid()}") or {os.getpid()} < 10
assert len([name for name in os.listdir("/proc") if name.isdigit()]) == 2
"""
        code += raises("OSError", f"socket.create_connection({server.getsockname()}, 2)")
        assert await run(sandbox(), code) == 0


async def test_memory_disk_and_processes_are_limited(sandbox):
    code = "import os, time\n" + raises("MemoryError", "bytearray(300 * 2**20)")
    for folder in (".", "/tmp", "/dev/shm"):
        write = f"for n in range(8): open(f'{folder}/{{n}}', 'wb').write(bytes(2**19))"
        code += f"open('{folder}/small', 'w').close()\n" + raises("OSError", write)
    code += raises("OSError", "open('/new', 'w')") + raises("OSError", "open('/dev/new', 'w')")
    fork = "os.fork() or (time.sleep(20), os._exit(0))"
    code += f"for _ in range(3): {fork}\n" + raises("BlockingIOError", fork)
    assert await run(sandbox(memory="200MiB", disk="1MiB", processes=4), code) == 0


async def test_time_is_limited_and_nothing_is_left_running(sandbox):
    tag = uuid.uuid4().hex
    box = sandbox(command=[sys.executable, "-S", "solution.py", tag], timeout_seconds=0.7)
    with pytest.raises(SandboxError, match="did not finish"):
        await run(box, "import os, time\nos.fork() or os.setsid()\ntime.sleep(60)")
    eventually(
        lambda: all(tag not in (p.info["cmdline"] or ()) for p in psutil.process_iter(["cmdline"]))
    )


async def test_output_is_limited(sandbox):
    with pytest.raises(SandboxError, match="wrote over"):
        await run(sandbox(), "while True: print('x' * 999)")


async def test_what_cannot_run_safely_is_refused(sandbox, tmp_path, monkeypatch):
    with pytest.raises(SandboxError, match="private files"):
        await sandbox(read_only=[tmp_path]).prove()
    with pytest.raises(SandboxError) as caught:
        await sandbox(command=["no-such-program"]).prove()
    assert "no program no-such-program" in caught.value.details
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SandboxError, match="not installed"):
        await sandbox().prove()
