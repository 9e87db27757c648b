"""Real Redis servers on free loopback ports: one alone, a Sentinel group and a Cluster.

Each starts on `start()` or on entering a `with` block.
"""

import shutil
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.support.daemon import free_port

HOST = "127.0.0.1"
WAIT_SECONDS = 30
SLOTS = 16384


def wait_until(condition, what):
    deadline = time.monotonic() + WAIT_SECONDS
    while time.monotonic() < deadline:
        with suppress(redis.RedisError):
            if condition():
                return
        time.sleep(0.01)
    raise TimeoutError(f"gave up waiting for {what}")


class _Running:
    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.stop()
            raise

    def __exit__(self, *_):
        self.stop()


class RedisServer(_Running):
    """With `aof`, every write is synced, and survives `kill` and `restart`."""

    def __init__(self, tmp_dir, aof=False, *, password=None, config=(), sentinel=False):
        self.port = free_port()
        self.password = password
        self.url = f"redis://{f':{password}@' if password else ''}{HOST}:{self.port}/0"
        self.directory = Path(tmp_dir) / f"redis-{self.port}"
        self.directory.mkdir(parents=True, exist_ok=True)
        self.process = None
        self._flags = ["--sentinel"] if sentinel else []
        lines = [f"bind {HOST}", f"port {self.port}"]
        if not sentinel:
            lines += ['save ""', "repl-diskless-sync-delay 0"]
        if aof:
            lines += ["appendonly yes", "appendfsync always"]
        if password:
            lines += [f"requirepass {password}", f"masterauth {password}"]
        (self.directory / "redis.conf").write_text("\n".join([*lines, *config, ""]))

    def start(self):
        if self.process is not None:
            return self
        program = shutil.which("redis-server")
        if program is None:
            raise RuntimeError("redis-server is not on PATH; `make test` installs it")
        log = self.directory / "redis.log"
        with log.open("ab") as output:
            self.process = subprocess.Popen(
                [program, str(self.directory / "redis.conf"), *self._flags],
                cwd=self.directory,
                stdout=output,
                stderr=output,
            )

        def answers():
            if self.process.poll() is not None:
                raise RuntimeError(f"redis-server exited:\n{log.read_text()}")
            return self.command("PING")

        wait_until(answers, "redis-server to start")
        return self

    def stop(self):
        self._end(signal.SIGTERM)

    def kill(self):
        self._end(signal.SIGKILL)

    def restart(self):
        self.stop()
        self.start()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def command(self, *words):
        with redis.Redis(
            HOST,
            self.port,
            password=self.password,
            protocol=2,
            decode_responses=True,
            socket_timeout=5,
            retry=Retry(NoBackoff(), 0),
        ) as client:
            return client.execute_command(*words)

    def _end(self, how):
        if self.process is None:
            return
        self.process.send_signal(how)
        self.thaw()
        try:
            self.process.wait(5)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        self.process = None


class SentinelGroup(_Running):
    """A primary, a replica and one sentinel that watches them."""

    service = "ledger"

    def __init__(self, tmp_dir, aof=False, *, password=None):
        self.primary = RedisServer(tmp_dir, aof, password=password)
        follow = [f"replicaof {HOST} {self.primary.port}"]
        self.replica = RedisServer(tmp_dir, aof, password=password, config=follow)
        watch = [
            f"sentinel monitor {self.service} {HOST} {self.primary.port} 1",
            f"sentinel down-after-milliseconds {self.service} 2000",
            f"sentinel failover-timeout {self.service} 5000",
        ]
        if password:
            watch.append(f"sentinel auth-pass {self.service} {password}")
        self.sentinel = RedisServer(tmp_dir, config=watch, sentinel=True)
        credential = f":{password}@" if password else ""
        self.url = f"redis+sentinel://{credential}{HOST}:{self.sentinel.port}/{self.service}"

    def start(self):
        self.primary.start()
        self.replica.start()
        self._wait_for_replica()
        self.sentinel.start()
        return self

    def stop(self):
        for server in (self.sentinel, self.replica, self.primary):
            server.kill()

    def fail_over(self, frozen_for=None):
        """Kill the primary, have the sentinel promote the replica, and rejoin as its replica.

        Blocks for a second or two. Writes that had not reached the replica are lost. With
        `frozen_for`, the primary is only frozen, and then still takes writes for that many seconds.
        """
        old, new = self.primary, self.replica
        if frozen_for is None:
            old.kill()
        else:
            old.freeze()

        def promoted():
            return int(self._ask("GET-MASTER-ADDR-BY-NAME")[1]) == new.port

        # The sentinel may begin by itself, and then refuses to be asked.
        wait_until(lambda: promoted() or self._ask("FAILOVER"), "a failover to begin")
        wait_until(promoted, "a failover")
        self.primary, self.replica = new, old
        if frozen_for is not None:
            old.thaw()
            time.sleep(frozen_for)
            old.kill()
        with (old.directory / "redis.conf").open("a") as config:
            config.write(f"replicaof {HOST} {new.port}\n")
        old.start()
        self._wait_for_replica()

    def _ask(self, question):
        return self.sentinel.command("SENTINEL", question, self.service)

    def _wait_for_replica(self):
        wait_until(
            lambda: self.replica.command("INFO", "replication").get("master_link_status") == "up",
            "the replica to catch up",
        )


class RedisCluster(_Running):
    """Three primaries that share the slots."""

    def __init__(self, tmp_dir, aof=False):
        self._bus_ports = [free_port() for _ in range(3)]
        self.nodes = [
            RedisServer(tmp_dir, aof, config=["cluster-enabled yes", f"cluster-port {port}"])
            for port in self._bus_ports
        ]
        self.url = "redis+cluster://" + ",".join(f"{HOST}:{node.port}" for node in self.nodes)

    def start(self):
        count = len(self.nodes)
        for index, node in enumerate(self.nodes):
            node.start()
            first, end = SLOTS * index // count, SLOTS * (index + 1) // count
            node.command("CLUSTER", "ADDSLOTSRANGE", first, end - 1)
            node.command("CLUSTER", "SET-CONFIG-EPOCH", index + 1)
            for earlier, bus_port in zip(self.nodes[:index], self._bus_ports, strict=False):
                node.command("CLUSTER", "MEET", HOST, earlier.port, bus_port)
        wait_until(
            lambda: all("cluster_state:ok" in n.command("CLUSTER", "INFO") for n in self.nodes),
            "the cluster to form",
        )
        return self

    def stop(self):
        for node in self.nodes:
            node.kill()
