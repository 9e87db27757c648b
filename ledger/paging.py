"""Walk a range of a store a page at a time, so that no single read is long."""

from collections.abc import AsyncIterator, Sequence
from typing import Final

from ledger.records import Call, decode_call
from ledger.stores.base import Doc, Row, Span, Store

PAGE: Final = 200


async def all_docs(store: Store, prefix: str) -> AsyncIterator[tuple[str, Doc]]:
    after = None
    while page := await store.scan_docs(Span(prefix, after, limit=PAGE)):
        for item in page:
            yield item
        after = page[-1][0]


async def all_sums(
    store: Store, prefix: str, after: str | None = None, before: str | None = None
) -> AsyncIterator[tuple[str, Row]]:
    while page := await store.scan_sums(Span(prefix, after, before, PAGE)):
        for item in page:
            yield item
        after = page[-1][0]


async def all_marks(store: Store, prefix: str) -> AsyncIterator[str]:
    after = None
    while page := await store.scan_marks(Span(prefix, after, limit=PAGE)):
        for mark in page:
            yield mark
        after = page[-1]


async def read_calls(store: Store, call_ids: Sequence[str]) -> list[Call]:
    """Those of the calls that the store has, in the order given."""
    return [decode_call(entries) for entries in await store.entries(call_ids) if entries]
