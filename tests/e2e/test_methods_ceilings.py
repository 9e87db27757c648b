"""Methods under ceilings, on both stores, with spend counted at the vendor."""

from decimal import Decimal

import pytest

from tests.support.vendor import Behaviour

TWENTY = {"agent_mode": "self_consistency", "consistency_config": {"n": 20}, "max_tokens": 1000}


@pytest.fixture(scope="module")
def daemon(start_shared_daemon, shared_store_config):
    return start_shared_daemon(
        store=shared_store_config,
        task_types={"asks": {"ceiling": {"calls": 3}, "on_exhausted": "ask"}},
        methods={"store_traces": True},
    )


@pytest.fixture
def vendor(shared_vendor):
    shared_vendor.answer(text="Step 1: Think.\nANSWER: 4", output_tokens=1000, delay=0.02)
    return shared_vendor


def test_the_ceiling_holds_for_twenty_in_parallel(daemon, vendor):
    reply = daemon.chat("twenty", {"usd": "0.08"}, **TWENTY)
    billed, ran = vendor.billed_nano(), len(vendor.seen)
    # Each sample is held for a little over $0.011, so no other would have fitted.
    assert 80_000_000 - 12_000_000 < billed <= 80_000_000
    assert Decimal(reply.headers["X-Ledger-Cost-Usd"]) * 10**9 == billed
    assert len(reply.json()["threebooks"]["samples"]) == ran
    assert [call["state"] for call in daemon.calls("twenty")] == ["settled"] * ran
    (gap,) = daemon.listing("/ledger/gaps", task="twenty")
    found = [gap[key] for key in ("kind", "field", "expected", "observed", "cause")]
    assert found == ["budget_degraded", "n", 20, ran, "ceiling"]

    assert daemon.chat("twenty", **TWENTY).json()["error"]["code"] == "ceiling_exceeded"
    assert [call["state"] for call in daemon.calls("twenty")][ran:] == ["refused"]
    assert len(vendor.seen) == ran


def test_the_ceiling_holds_for_several_such_requests_at_once(daemon, vendor):
    replies = daemon.burst([{"task": "many", "ceiling": {"usd": "0.25"}, **TWENTY}] * 4)
    assert 250_000_000 - 12_000_000 < vendor.billed_nano() <= 250_000_000
    costs = [Decimal(reply.headers["X-Ledger-Cost-Usd"]) for reply in replies]
    assert sum(costs) * 10**9 == vendor.billed_nano()


def test_fewer_samples_do_not_pause_a_task_but_none_does(daemon, vendor):
    assert daemon.chat("asks", headers={"X-Task-Type": "asks"}, **TWENTY).status_code == 200
    assert (len(vendor.seen), daemon.task("asks")["status"]) == (3, "running")
    assert daemon.chat("asks", **TWENTY).headers["X-Ledger-Task-Status"] == "paused"


def test_a_trace_is_stored_if_the_operator_says_so(daemon, vendor):
    daemon.chat("traced", agent_mode="chain_of_thought")
    (event,) = daemon.listing("/ledger/events", task="traced")
    assert (event["kind"], event["trace"], event["answer"]) == ("trace", "Step 1: Think.", "4")


def test_a_change_of_keys_never_buys_samples_twice(
    start_shared_daemon, shared_store_config, vendor
):
    store = shared_store_config and shared_store_config | {"name": "keys"}
    daemon = start_shared_daemon(store=store)
    secret = daemon.admin("POST", "/ledger/keys", json={"name": "one"}).json()["secret"]
    changes = {
        4: lambda: daemon.admin("POST", "/ledger/keys", json={"name": "other"}),
        3: lambda: daemon.admin("DELETE", "/ledger/keys/one"),
    }
    # The first three disagree, so that a second wave is needed after the change.
    request = TWENTY | {"key": secret, "consistency_config": {"n": 4, "early_stop": True}}
    for ran, change in changes.items():
        vendor.reset()
        vendor.behave = lambda seen: Behaviour(text=f"ANSWER: {seen.number // 2}")
        with vendor.gate() as gate:
            replies = daemon.start_burst([request])
            gate.wait_for(3)
            assert change().is_success
        (reply,) = replies.result()
        assert len(reply.json()["threebooks"]["samples"]) == len(vendor.seen) == ran
