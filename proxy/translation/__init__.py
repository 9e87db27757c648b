from ledger.records import Call
from proxy.calls.exchange import Exchange
from proxy.calls.offer import Outgoing
from proxy.calls.order import Order


async def translated(order: Order, outgoing: Outgoing, call: Call, max_bytes: int) -> Exchange:
    raise NotImplementedError


async def close() -> None:
    pass
