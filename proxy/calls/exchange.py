"""One exchange with a vendor, and the kind that relays bytes in the caller's own API."""

from typing import Final, Protocol

from aiohttp import (
    ClientConnectorError,
    ClientError,
    ClientResponse,
    ClientSession,
    ClientTimeout,
    ConnectionTimeoutError,
    DummyCookieJar,
    TCPConnector,
)
from multidict import CIMultiDict

from ledger.outcomes import Ending
from ledger.records import Limit
from proxy.calls.offer import Outgoing
from proxy.calls.order import Order
from proxy.dialects.base import StreamReader

_CONNECT_SECONDS: Final = 10
#: Headers about one connection or one site, which mean nothing or harm beyond it.
_NOT_PASSED_BACK: Final = (
    "Connection",
    "Keep-Alive",
    "Transfer-Encoding",
    "Content-Length",
    "Content-Encoding",
    "Set-Cookie",
    "Alt-Svc",
    "Strict-Transport-Security",
    "Access-Control-Allow-Origin",
    "Access-Control-Allow-Credentials",
    "Access-Control-Expose-Headers",
)


class ExchangeError(Exception):
    """The exchange broke. The message is fit for the caller: it holds no address or credential."""


class Exchange(Protocol):
    """The pipeline keeps the time and cancels; an exchange only talks and reports."""

    #: What the caller is to get, once `open` has returned.
    status: int
    headers: CIMultiDict[str]
    streaming: bool
    #: Whether a stream's closing event has come.
    closed: bool

    async def open(self) -> None:
        """Send the request and wait for the start of the reply."""

    async def body(self) -> bytes:
        """The whole of a reply that is not streaming."""

    async def chunk(self) -> bytes | None:
        """A stream's next bytes, which may be none for now. None at its end."""

    def finish(self) -> tuple[Ending, bytes]:
        """Hang up. Gives what the wire showed, and the bytes that a stream kept back."""


def new_client() -> ClientSession:
    """The one HTTP client of a process. Calls keep their own time, and holds limit their number."""
    return ClientSession(
        connector=TCPConnector(limit=0, ttl_dns_cache=60),
        timeout=ClientTimeout(sock_connect=_CONNECT_SECONDS),
        cookie_jar=DummyCookieJar(),
        skip_auto_headers=("Accept-Encoding",),
    )


def passed_back(response: ClientResponse) -> CIMultiDict[str]:
    headers = CIMultiDict(response.headers)
    for name in _NOT_PASSED_BACK:
        headers.popall(name, None)
    return headers


class Relay:
    __slots__ = (
        "_client",
        "_ending",
        "_most",
        "_order",
        "_outgoing",
        "_reader",
        "_response",
        "closed",
        "headers",
        "status",
        "streaming",
    )

    status: int
    headers: CIMultiDict[str]

    def __init__(
        self,
        client: ClientSession,
        order: Order,
        outgoing: Outgoing,
        max_bytes: int,
        limit: Limit | None = None,
    ) -> None:
        """`limit` corrects the second book, where `outgoing` differs from the plan."""
        self.streaming = self.closed = False
        self._client, self._order, self._outgoing, self._most = client, order, outgoing, max_bytes
        self._ending = Ending(limit=limit)
        self._response: ClientResponse | None = None
        self._reader: StreamReader | None = None

    async def open(self) -> None:
        order, (upstream, model, _, _) = self._order, self._outgoing.route
        try:
            self._response = response = await self._client.request(
                "POST" if order.errand is None else order.errand.verb,
                upstream.url(order.path, order.query, model),
                data=self._outgoing.data or None,
                headers=upstream.headers(order.headers, order.dialect.api),
                allow_redirects=False,
            )
        except (ClientConnectorError, ConnectionTimeoutError) as error:
            self._ending.sent = False
            raise ExchangeError(f"could not be reached ({type(error).__name__})") from error
        except (ClientError, OSError) as error:
            raise _broken(error) from error
        self.status = self._ending.status = response.status
        self.headers = passed_back(response)
        if self.status == 200 and "text/event-stream" in self.headers.get("Content-Type", ""):
            self.streaming = True
            self._reader = order.dialect.stream_reader(self._outgoing.hide_usage)

    async def body(self) -> bytes:
        pieces, size = [], 0
        while piece := await self._read():
            pieces.append(piece)
            if (size := size + len(piece)) > self._most:
                raise ExchangeError("sent a reply larger than limits.max_response_bytes")
        body = b"".join(pieces)
        self._ending.reading = self._order.dialect.read(body, self.status)
        return body

    async def chunk(self) -> bytes | None:
        assert self._reader is not None
        if not (piece := await self._read()):
            return None
        data = self._reader.feed(piece)
        self.closed = self._reader.closed
        return data

    def finish(self) -> tuple[Ending, bytes]:
        if self._response is not None and not self._response.closed:
            self._response.close()
        tail = b""
        if self._reader is not None:
            tail = self._reader.tail()
            self._ending.reading = self._reader.reading()
        return self._ending, tail

    async def _read(self) -> bytes:
        assert self._response is not None
        try:
            return await self._response.content.readany()
        except (ClientError, OSError) as error:
            raise _broken(error) from error


def _broken(error: Exception) -> ExchangeError:
    return ExchangeError(f"broke the connection ({type(error).__name__})")
