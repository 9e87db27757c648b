"""Whether an answer is the expected one."""

import re
import unicodedata
from typing import Final, Literal

from proxy.methods import patterns
from proxy.methods.answers import normalise

Grading = Literal["exact", "regex", "contains"]

_NUMBER: Final = re.compile(r"(?<![\w.])-?(?:[0-9]{1,3}(?:,[0-9]{3})+|[0-9]+)(?:\.[0-9]+)?(?!\d)")
_NORMAL_NUMBER: Final = re.compile(r"-?[0-9]+\.[0-9]+")


def is_correct(answer: str, expected: tuple[str, ...], grading: Grading) -> bool:
    """Any one of the expected answers will do."""
    if grading == "regex":
        return any(patterns.matches(pattern, answer) for pattern in expected)
    if grading == "contains":
        return any(_contains(answer, wanted) for wanted in expected)
    return normalise(answer) in map(normalise, expected)


def _contains(answer: str, wanted: str) -> bool:
    """As whole words, or as a whole number: 4 is not in 42, 4.5 or -4."""
    text = _folded(answer)
    if _NORMAL_NUMBER.fullmatch(number := normalise(wanted)):
        return any(normalise(found) == number for found in _NUMBER.findall(text))
    words = _folded(wanted)
    before = r"(?<!\w)" if _is_spaced(words[0]) else ""
    after = r"(?!\w)" if _is_spaced(words[-1]) else ""
    return re.search(before + re.escape(words) + after, text) is not None


def _is_spaced(character: str) -> bool:
    """Scripts from Thai onwards in Unicode mostly put no space between words."""
    return character.isalnum() and character < "\u0e00"


def _folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).replace("\u2212", "-").casefold().split())
