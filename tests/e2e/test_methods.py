"""The reasoning methods, through the running daemon and the openai SDK."""

import json
import shutil
import sys
from decimal import Decimal
from itertools import count

import openai
import pytest

from tests.conftest import TEST_MODEL
from tests.support.vendor import Behaviour, Raw

QUESTION = [{"role": "user", "content": "What is it?"}]
CHAIN = "Step 1: Ten tens.\nStep 2: Ten of those.\nANSWER: 1,000"
COT = {"agent_mode": "chain_of_thought"}
HIDDEN = COT | {"cot_config": {"show_reasoning": False}}
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {}}}]
both_ways = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def daemon(start_shared_daemon, shared_vendor, tmp_path_factory):
    checks = tmp_path_factory.mktemp("checks")
    checks.chmod(0o755)
    (checks / "test_add.py").write_text(
        "from solution import add\ndef test_add():\n    assert add(2, 3) == 5\n"
    )
    pytest_command = [sys.executable, "-m", "pytest", "-q", "--disable-plugin-autoload"]
    voting = {"agent_mode": "self_consistency", "consistency_config": {"n": 3}}
    return start_shared_daemon(
        prices={
            "test-model": TEST_MODEL,
            "judge-model": TEST_MODEL,
            "thinker": TEST_MODEL | {"supports_reasoning": True},
        },
        task_types={
            "voted": {"method": voting},
            "asks": {"method": voting | {"on_low_agreement": "ask"}},
            "climbs": {
                "method": voting | {"on_low_agreement": "escalate"},
                "effort": {"default": "low", "max": "medium"},
            },
        },
        verifiers={
            "exact": {"exact": "1000"},
            "regex": {"regex": r"\b1,?000\b"},
            "schema": {"json_schema": {"type": "object", "required": ["a"]}},
            "private": {"exact": "1", "task_types": ["voted"]},
            "reward": {"url": f"{shared_vendor.url}/reward"},
            "judge": {"judge": "judge-model", "rubric": "Is it right?", "compare_with": "exact"},
            "itself": {"judge": "test-model", "rubric": "Is it right?"},
            "broken": {"command": ["no-such-program"]},
            "pytest": {
                "command": pytest_command,
                "files": str(checks),
                "read_only": [sys.prefix, sys.base_prefix],
            },
        },
    )


@pytest.fixture
def vendor(shared_vendor):
    return shared_vendor


@pytest.fixture
def task(request):
    return request.node.name


@pytest.fixture
def ask(daemon, task):
    """Gives the content, the finish reason, `threebooks` and the usage, streamed or not."""

    def ask(extra, stream=False, **options):
        options = {"model": "test-model", "messages": QUESTION, "extra_body": extra} | options
        with daemon.openai(default_headers={"X-Task-Id": task}, max_retries=0) as client:
            if not stream:
                reply = client.chat.completions.create(**options)
                (choice,) = reply.choices
                return choice.message.content, choice.finish_reason, reply.threebooks, reply.usage
            options |= {"stream": True, "stream_options": {"include_usage": True}}
            *chunks, last, usage = client.chat.completions.create(**options)
        assert not any(chunk.choices[0].finish_reason for chunk in chunks)
        content = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        return content, last.choices[0].finish_reason, last.threebooks, usage.usage

    return ask


def say(vendor, *replies, other=None):
    """Give samples these replies in turn, and any other request to `other`."""
    turn = count()

    def behave(seen):
        if other and (seen.api is None or b"You grade" in seen.raw):
            return other(seen)
        reply = replies[next(turn) % len(replies)]
        return Behaviour(text=reply) if isinstance(reply, str) else reply

    vendor.behave = behave


def voting(n, **config):
    return {"agent_mode": "self_consistency", "consistency_config": {"n": n, **config}}


def best_of(n, verifier, **config):
    return {"agent_mode": "best_of_n", "best_of_config": {"n": n, "verifier": verifier, **config}}


def gaps(daemon, task):
    rows = daemon.listing("/ledger/gaps", task=task)
    return [(row["kind"], row["field"], row["expected"], row["observed"]) for row in rows]


def events(daemon, task, kind):
    return [each for each in daemon.listing("/ledger/events", task=task) if each["kind"] == kind]


def named_events(response):
    blocks = [block.split("\n") for block in response.text.strip().split("\n\n")]
    return [(name[len("event: ") :], json.loads(data[len("data: ") :])) for name, data in blocks]


# Chain of thought


@both_ways
@pytest.mark.parametrize(
    ("extra", "content"), [(COT, CHAIN), (HIDDEN, "1,000")], ids=["shown", "hidden"]
)
def test_chain_of_thought(daemon, vendor, task, ask, stream, extra, content):
    vendor.answer(text=CHAIN, chunks=17)
    said, finish, meta, usage = ask(extra, stream)
    assert (said, finish, meta["status"], meta["answer"]) == (content, "stop", "complete", "1,000")
    assert [step["content"] for step in meta["steps"]] == ["Ten tens.", "Ten of those."]
    (seen,), (call,) = vendor.seen, daemon.calls(task)
    assert not extra.keys() & seen.body.keys()
    assert usage.completion_tokens == seen.bill.output_tokens
    assert (meta["call_ids"], call["state"], call["gaps"]) == ([call["id"]], "settled", [])
    assert not any(b"Ten tens" in file.read_bytes() for file in daemon.data_dir.glob("*.*"))


@both_ways
def test_a_chain_that_is_cut_off_has_no_answer(vendor, ask, stream):
    vendor.answer(text=CHAIN)
    said, finish, meta, _ = ask(HIDDEN, stream, max_tokens=7)
    assert (said, finish, meta["status"], meta["answer"]) == ("", "length", "truncated", None)


def test_a_broken_stream_is_an_error(vendor, ask):
    vendor.answer(text=CHAIN, fault="cut_mid_stream")
    with pytest.raises(openai.APIError, match="broke the connection"):
        ask(HIDDEN, stream=True)


@both_ways
def test_too_many_steps_are_one_gap(daemon, vendor, task, ask, stream):
    def counted():
        metrics = daemon.metrics()
        gaps = metrics.sum("threebooks_gaps_total", kind="steps_exceeded")
        return gaps, metrics.sum("threebooks_stops_total")

    vendor.answer(text=CHAIN)
    before = counted()
    assert ask(COT | {"cot_config": {"max_steps": 1}}, stream)[2]["gaps"] == ["steps_exceeded"]
    assert gaps(daemon, task) == [("steps_exceeded", "max_steps", 1, 2)]
    assert counted() == (before[0] + 1, before[1] + 1)
    assert Decimal(daemon.task(task)["spent"]["usd"]) * 10**9 == vendor.billed_nano()


def test_named_events(daemon, vendor):
    vendor.answer(text=CHAIN, chunks=9)
    found = named_events(daemon.chat(**COT, stream=True, stream_format="events"))
    names = [name for name, _ in found]
    assert (names[0], names[-2:]) == ("node_started", ["llm_finished", "node_finished"])
    assert "".join(data["token"] for name, data in found if name == "llm_token") == CHAIN
    assert [data["step_number"] for name, data in found if name == "cot_step"] == [1, 2]
    assert "llm_token" in names[names.index("cot_step") :]
    bill = vendor.seen[0].bill
    assert found[-2][1]["total_tokens"] == bill.input_tokens + bill.output_tokens
    assert found[-1][1]["status"] == "complete"
    assert len({data["node_id"] for _, data in found}) == 1

    found = named_events(daemon.chat(**voting(2), stream=True, stream_format="events"))
    assert found[0][1]["node_type"] == "self_consistency"
    assert found[-1][1]["threebooks"]["answer"] == "1000.0"


def test_steps_arrive_while_the_vendor_is_still_writing(daemon, vendor):
    vendor.answer(text=CHAIN + "0" * 60, chunks=20)
    gate = vendor.gate("mid_stream")
    with gate, daemon.stream(**COT, stream_format="events") as response:
        assert "event: cot_step" in response.iter_lines()
        assert not vendor.seen[0].finished


def test_a_custom_template_is_plain_text(daemon, vendor):
    template = "Use {0.__class__} and {question} and %s."
    reply = daemon.chat(**COT, cot_config={"strategy": "custom", "custom_template": template})
    assert vendor.seen[0].body["messages"][0] == {"role": "system", "content": template}
    assert reply.headers["X-Ledger-Method-Status"] == "no_answer"


@pytest.mark.parametrize(("ceiling", "cap"), [(9000, 3000), (2000, 2000), (1010, 1000)])
def test_the_cap_is_scaled_within_the_ceiling(daemon, vendor, task, ceiling, cap):
    config = {"cap_scale": 3}
    daemon.chat(task, {"output_tokens": ceiling}, **COT, cot_config=config, max_tokens=1000)
    assert [seen.cap for seen in vendor.seen] == [cap]
    assert len(daemon.calls(task)) == 1


# Self-consistency


@both_ways
def test_self_consistency(daemon, vendor, task, ask, stream):
    cut = Behaviour(text="ANSWER: 7", stop="length")
    say(vendor, "ANSWER: 7", "ANSWER: 1,000", "ANSWER: 7\nANSWER: 1000.0", cut, "No idea.")
    said, finish, meta, usage = ask(voting(5), stream, seed=10)
    assert (meta["answer"], meta["agreement"], meta["action"]) == ("1000.0", 0.4, "flagged")
    assert "000" in said and finish == "stop" and len(meta["samples"]) == 5
    assert usage.completion_tokens == sum(seen.bill.output_tokens for seen in vendor.seen)
    assert Decimal(meta["cost_usd"]) * 10**9 == vendor.billed_nano()
    assert {seen.body["temperature"] for seen in vendor.seen} == {0.7}
    assert {seen.body["seed"] for seen in vendor.seen} == set(range(10, 15))
    assert {call["request_id"] for call in daemon.calls(task)} == {meta["request_id"]}
    assert gaps(daemon, task).count(("low_agreement", "min_agreement", 0.8, 0.4)) == 1


def test_samples_run_in_parallel_and_their_cost_is_summed(daemon, vendor):
    say(vendor, "It is (B).")
    with vendor.gate() as gate:
        replies = daemon.start_burst([voting(4, answer_pattern=r"\((\w)\)") | {"temperature": 0}])
        gate.wait_for(4)
    (reply,) = replies.result()
    meta = reply.json()["threebooks"]
    assert (meta["answer"], meta["status"]) == ("b", "complete")
    assert "temperature is 0" in meta["warnings"][0]
    assert Decimal(reply.headers["X-Ledger-Cost-Usd"]) * 10**9 == vendor.billed_nano()


def test_one_unknown_cost_makes_the_sum_unknown(daemon, vendor):
    say(vendor, "ANSWER: 1", Behaviour(text="ANSWER: 1", omit_usage=True))
    reply = daemon.chat(**voting(2))
    assert "X-Ledger-Cost-Usd" not in reply.headers
    assert reply.json()["usage"] is reply.json()["threebooks"]["cost_usd"] is None


def test_if_every_sample_fails_the_vendors_error_comes_back(daemon, vendor):
    vendor.answer(status=429)
    assert daemon.chat(**voting(2)).status_code == 429


def test_early_stop_buys_only_the_samples_that_matter(daemon, vendor, task, ask):
    say(vendor, "ANSWER: 1")
    assert ask(voting(9, early_stop=True))[2]["agreement"] == 1
    assert (len(vendor.seen), gaps(daemon, task)) == (5, [])


def test_low_agreement_goes_one_level_up(daemon, vendor):
    def behave(seen):
        answer = 42 if seen.body["reasoning_effort"] == "medium" else seen.number
        return Behaviour(text=f"ANSWER: {answer}", reasoning_tokens=5)

    vendor.behave = behave
    climbs = {"headers": {"X-Task-Type": "climbs"}, "model": "thinker"}
    meta = daemon.chat(**climbs).json()["threebooks"]
    assert (meta["action"], meta["answer"], len(meta["call_ids"])) == ("escalated", "42.0", 6)
    assert not any("temperature" in seen.body for seen in vendor.seen)

    say(vendor, "ANSWER: 1", "ANSWER: 2")
    meta = daemon.chat(**climbs, reasoning_effort="medium").json()["threebooks"]
    assert (meta["action"], len(meta["call_ids"])) == ("flagged", 3)


def test_low_agreement_asks_a_person(daemon, vendor, task):
    say(vendor, "ANSWER: 1", "ANSWER: 2")
    reply = daemon.chat(task, headers={"X-Task-Type": "asks"})
    assert (reply.status_code, reply.headers["X-Ledger-Task-Status"]) == (200, "paused")
    assert f"threebooks approve {task}" in daemon.chat(task).json()["error"]["message"]
    assert len(vendor.seen) == 3
    approved = daemon.cli("approve", task)
    assert approved.returncode == 0, approved.stderr
    say(vendor, "ANSWER: 1")
    assert daemon.chat(task).json()["threebooks"]["status"] == "complete"


# Choosing a method


def test_a_types_default_follows_the_task_and_can_be_left(daemon, vendor, task):
    def calls_made(**body):
        before = len(vendor.seen)
        assert daemon.chat(task, **body).status_code == 200
        return len(vendor.seen) - before

    assert calls_made(headers={"X-Task-Type": "voted"}) == calls_made() == 3
    assert calls_made(consistency_config={"n": 2}) == 2
    assert calls_made(agent_mode=None) == calls_made(agent_mode="none", cot_config={}) == 1
    assert calls_made(tools=TOOLS) == calls_made(response_format={"type": "json_object"}) == 1
    assert not any(b"agent_mode" in seen.raw or b"_config" in seen.raw for seen in vendor.seen)


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"agent_mode": "magic"}, "agent_mode"),
        ({"agent_mode": ["x"]}, "agent_mode"),
        ({"cot_config": {}}, "agent_mode"),
        (COT | {"cot_config": 5}, "cot_config"),
        (COT | {"cot_config": {"max_step": 1}}, "cot_config.max_step"),
        (COT | {"cot_config": {"strategy": "custom"}}, "cot_config.custom_template"),
        (COT | {"tools": TOOLS}, "tools"),
        (COT | {"n": 2}, "n"),
        (COT | {"stream_format": "events"}, "stream_format"),
        *((voting(n), "consistency_config.n") for n in (0, 41, True, 1.5, 10**30)),
        (voting(2, min_agreement=2), "consistency_config.min_agreement"),
        (voting(2, answer_pattern="("), "consistency_config.answer_pattern"),
        *(
            (best_of(2, name), "best_of_config.verifier")
            for name in (None, "nope", "private", "broken", {"command": ["true"]})
        ),
    ],
)
def test_a_bad_request_names_its_field_and_costs_nothing(daemon, vendor, body, field):
    reply = daemon.chat(**body)
    assert (reply.status_code, reply.json()["error"]["param"], vendor.seen) == (400, field, [])


# Best of N


@both_ways
@pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")
def test_pytest_picks_the_passing_candidate(daemon, vendor, task, ask, stream):
    wrong, right = (f"Here:\n```python\ndef add(a, b):\n    return a {s} b\n```" for s in "-+")
    say(vendor, wrong, right)
    said, _, meta, _ = ask(best_of(2, "pytest", pick="best"), stream)
    assert (said, meta["passed"], meta["strength"]) == (right, True, "deterministic")
    verdicts = [(each["decisive"], each["passed"]) for each in events(daemon, task, "verdict")]
    assert sorted(verdicts) == [(False, False), (False, True), (True, True)]
    assert daemon.task(task)["accepted"]


@pytest.mark.parametrize(
    ("verifier", "right"),
    [("exact", "ANSWER: 1,000"), ("regex", "It is 1000."), ("schema", '```json\n{"a": 1}\n```')],
    ids=["exact", "regex", "schema"],
)
def test_one_at_a_time_stops_at_the_first_pass(daemon, vendor, task, ask, verifier, right):
    say(vendor, "ANSWER: 10000", "{}", right)
    assert ask(best_of(9, verifier, parallel=1))[0] == right
    assert (len(vendor.seen), gaps(daemon, task)) == (3, [])


def test_a_pass_dismisses_the_candidates_that_wait_for_a_hold(daemon, vendor, task):
    vendor.answer(text="ANSWER: 1000", delay=0.05)
    # The ceiling can hold one at a time, and pay for all.
    reply = daemon.chat(task, {"output_tokens": 1900}, **best_of(20, "exact"), max_tokens=1000)
    assert (reply.json()["threebooks"]["passed"], gaps(daemon, task)) == (True, [])
    assert len(vendor.seen) < 20


def test_if_nothing_passes_the_reply_says_so(daemon, vendor, task):
    say(vendor, "ANSWER: 1", Behaviour(text="ANSWER: 1000", stop="length"))
    reply = daemon.chat(task, **best_of(3, "exact"))
    assert reply.headers["X-Ledger-Method-Status"] == "none_passed"
    assert reply.json()["threebooks"]["passed"] is daemon.task(task)["accepted"] is False


def test_an_endpoint_scores_the_candidates(vendor, ask):
    def score(seen):
        return Raw(200, "application/json", [b'{"score": %b}' % seen.body["candidate"].encode()])

    say(vendor, "0.6", "0.9", "0.1", other=score)
    said, _, meta, _ = ask(best_of(3, "reward", pick="best"))
    assert (said, meta["score"], meta["strength"]) == ("0.9", 0.9, "evidence")


@pytest.mark.parametrize(
    ("status", "body"), [(500, b'{"passed": true}'), (200, b'{"passed": 1}')], ids=["500", "junk"]
)
def test_a_verifier_that_errors_is_unknown(daemon, vendor, task, ask, status, body):
    say(vendor, "x", other=lambda seen: Raw(status, "application/json", [body]))
    meta = ask(best_of(2, "reward"))[2]
    assert (meta["status"], meta["passed"]) == ("unverified", None)
    assert (events(daemon, task, "verdict"), len(events(daemon, task, "verifier_error"))) == ([], 2)


def test_a_judge_is_billed_and_measured(daemon, vendor, task, ask):
    def judge(seen):
        return Behaviour(text="Hm.\nSCORE: " + ("1" if b"ANSWER: 3" in seen.raw else "9"))

    say(vendor, "ANSWER: 1000", "ANSWER: 2", "ANSWER: 3", other=judge)
    meta = ask(best_of(3, "judge", pick="best"))[2]
    assert (meta["strength"], meta["score"], len(meta["call_ids"])) == ("evidence", 0.9, 6)
    assert Decimal(daemon.task(task)["spent"]["usd"]) * 10**9 == vendor.billed_nano()
    (row,) = (row for row in daemon.listing("/ledger/verifiers") if row["name"] == "judge")
    assert (row["compared"], row["agreed"], row["false_passes"]) == (3, 2, 1)


def test_a_model_that_judges_itself_is_self_assessed(daemon, vendor, task, ask):
    say(vendor, "x", other=lambda seen: Behaviour(text="SCORE: 10"))
    assert ask(best_of(1, "itself"))[2]["strength"] == "self_assessed"
    assert not daemon.task(task)["accepted"]
