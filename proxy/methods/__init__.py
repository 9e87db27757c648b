from aiohttp import web

from proxy.calls.order import Order
from proxy.daemon import Daemon
from proxy.http.replies import Responder


def may_apply(daemon: Daemon, order: Order) -> bool:
    """Whether a chat request may want a method. Every chat request pays for this check."""
    return False


async def respond(daemon: Daemon, order: Order, responder: Responder) -> web.StreamResponse:
    return await responder.finish(await daemon.pipeline.run(order, responder))
