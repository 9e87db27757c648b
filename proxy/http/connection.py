"""A caller's connection, which tells its calls when the caller leaves.

aiohttp can cancel a handler instead, but a cancelled handler cannot read on for its receipt.
"""

from typing import Any, cast

from aiohttp import web

from ledger.waiting import Presence


class Connection(web.RequestHandler):  # type: ignore[type-arg, unused-ignore]
    __slots__ = ("presence",)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.presence = Presence()

    def connection_lost(self, exc: BaseException | None) -> None:
        super().connection_lost(exc)
        self.presence.leave()


def presence_of(request: web.Request) -> Presence:
    return cast(Connection, request.protocol).presence
