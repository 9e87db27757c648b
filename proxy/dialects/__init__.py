"""One module for each vendor API: bytes and dicts in, records out, and no I/O."""

from typing import Final

from proxy.dialects.base import Dialect
from proxy.dialects.chat import Chat

CHAT: Final[Dialect] = Chat()
BY_API: Final[dict[str, Dialect]] = {"chat": CHAT}
