"""Find the answer in a model's text, and tell when two answers are the same."""

import re
import unicodedata
from decimal import Context, Decimal
from fractions import Fraction
from typing import Final

from proxy.methods import patterns

#: A longer text is compared as text, whatever it spells.
NUMBER_LENGTH_MAX: Final = 100

#: `ANSWER:` anywhere, or in any letter case at the start of a line or after "final".
_MARKER: Final = re.compile(
    r"(?:(?<![A-Za-z])ANSWER|(?i:^[ \t>#*_-]{0,8}answer|final answer))[*_]{0,2} ?[:\uff1a]",
    re.MULTILINE,
)
_WRAPPERS: Final = (
    ("**", "**"),
    ("`", "`"),
    ("$", "$"),
    ("\\(", "\\)"),
    ("\\[", "\\]"),
    ("\\boxed{", "}"),
    ("\\text{", "}"),
    ('"', '"'),
    ("'", "'"),
    ("\u201c", "\u201d"),
)
_WRAPPERS_MAX: Final = 8
_NUMBER: Final = re.compile(
    r"([+-]?)\$? ?((?:[1-9][0-9]{0,2}(?:,[0-9]{3})+|[0-9]+)(?:\.[0-9]*)?|\.[0-9]+)"
    r"(e[+-]?[0-9]{1,2})?"
)
_FRACTION: Final = re.compile(r"([+-]?[0-9]+) ?/ ?(0*[1-9][0-9]*)")
_EXACT: Final = Context(prec=4 * NUMBER_LENGTH_MAX)


def last_marker(text: str) -> re.Match[str] | None:
    found = None
    for found in _MARKER.finditer(text):  # noqa: B007
        pass
    return found


def extract(text: str, pattern: str | None = None) -> str | None:
    """The last `ANSWER:` line's answer, as written; or the last match of `pattern`.

    A pattern gives its first group if it has one. Raises ValueError for a bad pattern.
    """
    if pattern is not None:
        return (patterns.last_match(pattern, text) or "").strip() or None
    marker = last_marker(text)
    if marker is None:
        return None
    # The answer may stand on the line below its marker.
    line = text[marker.end() :].lstrip("* \t\r\n").partition("\n")[0]
    return line.rstrip("* \t\r") or None


def normalise(text: str) -> str:
    """One spelling for equal answers: `1,000`, `$1000.` and `1e3` are all `1000.0`."""
    # Only full-width forms are folded: all of NFKC would turn a squared 2 into 22.
    folded = re.sub("[\uff01-\uff5e]", lambda wide: chr(ord(wide[0]) - 0xFEE0), text)
    folded = unicodedata.normalize("NFC", folded).replace("\u2212", "-")
    word = _unwrapped(" ".join(folded.casefold().split()))
    if len(word) > NUMBER_LENGTH_MAX:
        return word
    if number := _NUMBER.fullmatch(word):
        return _decimal(Decimal(number[1] + number[2].replace(",", "") + (number[3] or "")))
    if parts := _FRACTION.fullmatch(word):
        fraction = Fraction(int(parts[1]), int(parts[2]))
        quotient = _EXACT.divide(fraction.numerator, fraction.denominator)
        return _decimal(quotient) if quotient == fraction else str(fraction)
    return word


def _unwrapped(word: str) -> str:
    for _ in range(_WRAPPERS_MAX):
        word = word.rstrip(". \u3002") or word
        for opening, closing in _WRAPPERS:
            inner = word[len(opening) : -len(closing)].strip()
            if inner and word.startswith(opening) and word.endswith(closing):
                word = inner
                break
        else:
            break
    return word


def _decimal(number: Decimal) -> str:
    whole, _, part = f"{number or Decimal(0):f}".partition(".")
    return f"{whole}.{part.rstrip('0') or '0'}"
