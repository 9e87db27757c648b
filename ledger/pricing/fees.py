"""Fees that a vendor charges on all its models, for entries that state none. USD a piece."""

from fractions import Fraction
from typing import Final

#: Held where a request offers the image tool, whose model has a bill of its own and no cap. It
#: pays for 12,500 image tokens at $40 per million.
IMAGE_TOOL_ALLOWANCE: Final = Fraction("0.50")

VENDOR_FEES: Final[dict[str, dict[str, Fraction]]] = {
    "openai": {
        # $10 per 1,000 calls of the `web_search` tool on any model: OpenAI's price list as quoted
        # at community.openai.com/t/1363698, and genai-prices 0.4.0.
        "web_search": Fraction("0.01"),
        # $2.50 per 1,000 calls: litellm 1.114.2 (constants.py) and genai-prices 0.4.0.
        "file_search": Fraction("0.0025"),
        # The smallest container: the `openai/container` entry of litellm 1.114.2.
        "code_session": Fraction("0.03"),
    },
    # $10 per 1,000 searches: every Anthropic entry that has a fee in litellm 1.114.2.
    "anthropic": {"web_search": Fraction("0.01")},
}
