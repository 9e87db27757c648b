"""Mistakes in a request for a method, in a verifier, and in a model's reply."""

import json
import shutil
from itertools import count

import pytest

from tests.support.vendor import Behaviour

COT = {"agent_mode": "chain_of_thought"}
HIDDEN = COT | {"cot_config": {"show_reasoning": False}}
VOTE = {"consistency_config": {"n": 5}}


@pytest.fixture(scope="module")
def daemon(start_shared_daemon):
    custom = {"strategy": "custom", "custom_template": "Think."}
    return start_shared_daemon(
        task_types={"custom": {"method": COT | VOTE | {"cot_config": custom}}},
        verifiers={
            "broken": {"command": ["no-such-program"]},
            "noisy": {"command": ["sh", "solution.py"]},
        },
    )


@pytest.fixture
def vendor(shared_vendor):
    return shared_vendor


@pytest.mark.parametrize(
    ("body", "task_type", "field"),
    [
        (COT | {"cot_config": {"custom_template": "x"}}, "default", "cot_config.custom_template"),
        (COT | VOTE, "default", "consistency_config"),
        (COT | {"best_of_config": {"n": 2}}, "default", "best_of_config"),
        (HIDDEN | {"agent_mode": "self_consistency"}, "default", "cot_config"),
        (VOTE | {"agent_mode": "none"}, "default", "consistency_config"),
        (VOTE, "custom", "consistency_config"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(daemon, vendor, body, task_type, field):
    reply = daemon.chat(headers={"X-Task-Type": task_type}, **body)
    assert (reply.status_code, reply.json()["error"]["param"], vendor.seen) == (400, field, [])


@pytest.mark.parametrize("config", [{"strategy": "pros_cons"}, {"custom_template": "Mine."}])
def test_a_types_default_may_hold_more_than_a_request_uses(daemon, vendor, config):
    assert daemon.chat(headers={"X-Task-Type": "custom"}, cot_config=config).status_code == 200
    assert b"Think." not in vendor.seen[0].raw


@pytest.mark.parametrize(
    "path",
    ["responses", "messages", "embeddings", "completions", "audio/speech", "messages/count_tokens"],
)
@pytest.mark.parametrize("field", [COT, VOTE, {"stream_format": "events"}])
def test_methods_are_refused_on_other_routes(daemon, vendor, path, field):
    messages = [{"role": "user", "content": "Hi"}]
    body = {"model": "test-model", "input": "Hi", "prompt": "Hi", "messages": messages}
    reply = daemon.http.post(f"/v1/{path}", json=body | {"max_tokens": 9} | field)
    assert (reply.status_code, vendor.seen) == (400, [])
    assert reply.json()["error"]["message"].startswith(f"{next(iter(field))} works only on")


def test_a_vendors_own_stream_format_is_relayed(daemon, vendor):
    body = {"model": "test-model", "input": "Hi", "stream_format": "sse"}
    daemon.http.post("/v1/audio/speech", json=body)
    assert [seen.body for seen in vendor.seen] == [body]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "text",
    [
        "<think>\nFinal answer: maybe 41? secret\n</think>\nStep 1: a\nANSWER: 42",
        "Step 1: a\nANSWER: 41\nStep 2: secret\n**ANSWER: 42**",
    ],
)
def test_hidden_reasoning_stays_out_of_the_content(daemon, vendor, text, stream):
    vendor.answer(text=text, chunks=20)
    reply = daemon.chat(**HIDDEN, stream=stream)
    if stream:
        lines = [line for line in reply.text.splitlines() if line.startswith("data: {")]
        parts = [json.loads(line.removeprefix("data: ")) for line in lines]
        content = "".join(part["choices"][0]["delta"].get("content", "") for part in parts)
    else:
        parts = [reply.json()]
        content = parts[0]["choices"][0]["message"]["content"]
    assert content == parts[-1]["threebooks"]["answer"] == "42"
    assert "secret" in parts[-1]["threebooks"]["trace"]


def test_different_answers_in_blocks_do_not_agree(daemon, vendor):
    turn = count()
    vendor.behave = lambda seen: Behaviour(text=f"ANSWER:\n\\[\n\\boxed{{{next(turn)}}}\n\\]")
    meta = daemon.chat(agent_mode="self_consistency").json()["threebooks"]
    assert (meta["status"], meta["votes"]) == ("low_agreement", {f"{n}.0": 1 for n in range(5)})


@pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")
def test_the_log_says_why_a_sandbox_failed_and_nothing_of_a_candidate(daemon, vendor):
    def check(verifier):
        return daemon.chat(agent_mode="best_of_n", best_of_config={"n": 1, "verifier": verifier})

    assert check("broken").json()["error"]["code"] == "sandbox_unavailable"
    vendor.answer(text="yes private-words")
    assert check("noisy").json()["threebooks"]["status"] == "unverified"
    assert "no program no-such-program" in daemon.log()
    assert "the sandbox had started" in daemon.log()
    assert "private-words" not in daemon.log()
