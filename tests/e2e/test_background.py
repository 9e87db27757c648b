"""A background response stays held until its receipt appears, and is then settled once."""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.vendor import Raw
from tests.support.waiting import eventually

ANN, BOB = "tb-ann-0123456789abcdef0123456789", "tb-bob-0123456789abcdef0123456789"
KEYS = {"ann": {"secret": ANN}, "bob": {"secret": BOB}}
USAGE = {"input_tokens": 100, "output_tokens": 10, "total_tokens": 110}
COST = "0.0002"


class Job:
    """One background response at the vendor. Polls see it finish only if `polled` is set."""

    def __init__(self, vendor, polled=False):
        self.id, self.task = f"resp_{uuid.uuid4().hex}", uuid.uuid4().hex
        self.status, self.usage, self.polled, self.fault = "queued", None, polled, None
        self.ends_stream = False
        vendor.behave = self.reply

    def finish(self, status="completed", usage=USAGE):
        self.status, self.usage = status, usage

    def reply(self, seen):
        if seen.method != "POST" and self.id not in seen.path:
            return Raw(404, "application/json", [b"{}"])
        if seen.method == "DELETE" or seen.path.endswith("input_items"):
            return Raw(200, "application/json", [json.dumps({"id": self.id, "data": []}).encode()])
        queued = self.body("queued", None)
        shown = self.polled or "X-Caller" in seen.headers
        now = self.body(self.status, self.usage) if shown else queued
        if seen.stream:
            last = self.body("completed", USAGE) if self.ends_stream else queued
            events = [event("created", queued), event(last["status"], last)]
            return Raw(200, "text/event-stream", events, fault=self.fault)
        if seen.query.get("stream"):
            return Raw(200, "text/event-stream", [event(now["status"], now)])
        return Raw(200, "application/json", [json.dumps(now).encode()])

    def body(self, status, usage):
        fixed = {"id": self.id, "model": "test-model", "background": True, "output": []}
        return fixed | {"status": status, "usage": usage}

    def start(self, daemon, key=ANN, **options):
        headers = {"X-Task-Id": self.task, "X-Task-Ceiling": "usd=1, calls=1"}
        api = daemon.openai(api_key=key, default_headers=headers).responses
        return api.create(model="test-model", input="Hi", background=True, **options)

    def call(self, daemon, scope="ann"):
        (call,) = daemon.calls(self.task, scope=scope)
        return call

    def assert_settled_once(self, daemon, scope="ann"):
        task = daemon.task(self.task, scope)
        assert (task["spent"]["usd"], task["spent"]["calls"]) == (COST, 1)
        assert (task["held"]["usd"], task["unconfirmed"]["usd"]) == ("0", "0")
        assert self.call(daemon, scope)["gaps"] == []


def event(kind, response):
    data = json.dumps({"type": f"response.{kind}", "sequence_number": 0, "response": response})
    return f"event: response.{kind}\ndata: {data}\n\n".encode()


def responses(daemon, key=ANN):
    return daemon.openai(api_key=key, default_headers={"X-Caller": "1"}).responses


@pytest.fixture(scope="module")
def daemon(start_shared_daemon):
    return start_shared_daemon(keys=KEYS)


@pytest.fixture
def job(shared_vendor, daemon):
    return Job(shared_vendor)


def test_it_is_settled_once_through_any_process(start_daemon, vendor, redis_server):
    store = {"url": redis_server.url, "name": f"t{uuid.uuid4().hex}"}
    first, second = (start_daemon(keys=KEYS, store=store) for _ in range(2))
    job = Job(vendor)
    assert job.start(first).status == "queued"
    assert responses(second).retrieve(job.id).status == "queued"
    call = job.call(second)
    assert (call["state"], call["receipt"]["output_tokens"]) == ("held", None)

    job.finish()
    assert responses(second).retrieve(job.id).usage.output_tokens == 10
    job.assert_settled_once(first)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda api: api.retrieve(job.id), [responses(first), responses(second)] * 4))
    job.assert_settled_once(first)


def test_fetches_that_race_settle_it_once(daemon, job, shared_vendor):
    job.start(daemon)
    job.finish()
    api = responses(daemon)
    with ThreadPoolExecutor(8) as pool, shared_vendor.gate() as gate:
        fetches = [pool.submit(api.retrieve, job.id) for _ in range(8)]
        gate.wait_for(8)
    assert {fetch.result().status for fetch in fetches} == {"completed"}
    job.assert_settled_once(daemon)


def test_a_cancel_with_no_usage_is_unconfirmed_until_usage_appears(daemon, job):
    job.start(daemon)
    job.finish("cancelled", None)
    assert responses(daemon).cancel(job.id).status == "cancelled"
    assert job.call(daemon)["state"] == "unconfirmed"

    job.finish("cancelled")
    responses(daemon).retrieve(job.id)
    job.assert_settled_once(daemon)
    assert job.call(daemon)["receipt"]["stop"] == "aborted"


def test_a_cut_stream_stays_held_and_its_resumption_settles_it(daemon, job):
    job.fault = "cut_mid_stream"
    with pytest.raises(openai.APIError):
        list(job.start(daemon, stream=True))
    assert job.call(daemon)["state"] == "held"

    job.finish()
    closing = next(responses(daemon).retrieve(job.id, stream=True, starting_after=0))
    assert closing.type == "response.completed"
    job.assert_settled_once(daemon)


def test_a_caller_who_leaves_the_stream_pays_the_real_bill(daemon, job, shared_vendor):
    job.ends_stream = True
    with shared_vendor.gate("mid_stream"):
        with job.start(daemon, stream=True) as stream:
            assert next(stream).response.id == job.id
        with pytest.raises(openai.NotFoundError):
            responses(daemon, BOB).retrieve(job.id)
        assert job.call(daemon)["state"] == "held"
    eventually(lambda: job.call(daemon)["state"] == "settled")
    job.assert_settled_once(daemon)


def test_another_key_cannot_reach_it(daemon, job, shared_vendor):
    job.start(daemon)
    job.finish()
    responses(daemon).retrieve(job.id)
    api, asked = responses(daemon, BOB), len(shared_vendor.seen)

    for attempt in (
        lambda: api.retrieve(job.id),
        lambda: api.retrieve(job.id.upper()),
        lambda: api.cancel(job.id),
        lambda: api.delete(job.id),
        lambda: api.input_items.list(job.id),
        lambda: api.create(model="test-model", input="Repeat", previous_response_id=job.id),
        lambda: api.compact(model="test-model", previous_response_id=job.id),
    ):
        with pytest.raises(openai.NotFoundError):
            attempt()

    assert not any("X-Caller" in seen.headers for seen in shared_vendor.seen[asked:])
    assert responses(daemon).input_items.list(job.id).data == []


@pytest.mark.parametrize(("finished", "state"), [(True, "settled"), (False, "unconfirmed")])
def test_deleting_it_first_looks_for_its_receipt(daemon, job, finished, state):
    job.start(daemon)
    if finished:
        job.finish()
    responses(daemon).delete(job.id)
    assert job.call(daemon)["state"] == state


def test_polling_settles_it_after_a_crash(start_daemon, vendor):
    daemon, job = start_daemon(keys=KEYS), Job(vendor, polled=True)
    job.start(daemon)
    daemon.kill()
    job.finish()
    daemon.start()
    eventually(lambda: job.call(daemon)["state"] == "settled")
    job.assert_settled_once(daemon)


def test_polling_uses_the_callers_own_key_and_never_stores_it(start_daemon, vendor):
    daemon = start_daemon(upstreams=[{"vendor": "openai", "base_url": f"{vendor.url}/v1"}])
    job = Job(vendor, polled=True)
    job.start(daemon, key="sk-callers-own")
    job.finish()

    eventually(lambda: job.call(daemon, "default")["state"] == "settled")

    job.assert_settled_once(daemon, "default")
    assert {seen.headers["Authorization"] for seen in vendor.seen} == {"Bearer sk-callers-own"}
    stored = [path.read_bytes() for path in daemon.directory.rglob("*") if path.is_file()]
    assert any(job.id.encode() in data for data in stored)
    assert not any(b"sk-callers-own" in data for data in stored)
