"""Pair the models of a bill with those of the ledger, which may spell them differently."""

import re
from collections import defaultdict
from collections.abc import Collection
from typing import Final, NamedTuple

_VERSION: Final = re.compile(r"[-@](20\d\d-?\d\d-?\d\d)$")


class Pairing(NamedTuple):
    """Names on each side that stand for one model version."""

    name: str
    billed: list[str]
    booked: list[str]


def _is_version(name: str) -> bool:
    return _VERSION.search(name) is not None


def undated(name: str) -> str:
    return _VERSION.sub("", name)


def stem(name: str) -> str:
    """What "Claude Haiku 3.5", claude-3-5-haiku-latest and claude-3-5-haiku-20241022 share."""
    words = re.split(r"[-\s._]+", undated(name.casefold()))
    if words[0] not in ("claude", "opus", "sonnet", "haiku"):
        return "-".join(words)
    numbers = [word for word in words if word.isdigit() and word != "0"]
    rest = {word for word in words if not word.isdigit()} - {"claude", "latest"}
    return "-".join(["claude", *sorted(rest), *numbers])


def pair(billed: Collection[str], booked: Collection[str]) -> list[Pairing]:
    """Two dated versions stay apart, unless the bill itself does not tell them apart."""
    families: dict[str, Pairing] = defaultdict(lambda: Pairing("", [], []))
    for name in sorted(billed):
        families[stem(name)].billed.append(name)
    for name in sorted(booked):
        families[stem(name)].booked.append(name)
    pairings = []
    for _, theirs, ours in families.values():
        versions = sorted({name.casefold() for name in (*theirs, *ours) if _is_version(name)})
        known = {name.casefold() for name in ours}
        if len(versions) < 2:
            name = next(filter(_is_version, (*ours, *theirs)), (*ours, *theirs)[0])
            pairings.append(Pairing(name, theirs, ours))
        elif vague := [n for n in theirs if not _is_version(n) and n.casefold() not in known]:
            pairings.append(Pairing(vague[0], theirs, ours))
        else:
            for same in sorted(known | {name.casefold() for name in theirs}):
                sides = [[n for n in side if n.casefold() == same] for side in (theirs, ours)]
                pairings.append(Pairing((*sides[1], *sides[0])[0], *sides))
    return sorted(pairings)
