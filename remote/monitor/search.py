"""What the pages' search boxes find."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

T = TypeVar("T")

_MOST_WORDS = 20
_LEAST_OF_AN_ID = 4
"""Ids are random, so any shorter word starts some of them."""
_NUMBER = re.compile(r"[\d.]+")
_BETWEEN = r"[^\w\n]+"


class SearchEntry(NamedTuple):
    id: str
    facts: Sequence[str | None]
    prose: str = ""
    """It is full of counts and codes, so a number is found there only after the word that the query has before it."""


def find(query: str, rows: list[T], entry_of: Callable[[T], SearchEntry]) -> list[T]:
    """The rows that have every word. If some have the words side by side, as in "seed 3", only those."""
    words = query.casefold().split()[:_MOST_WORDS]
    if not words:
        return rows
    patterns = [_pattern(word) for word in words]
    in_prose = [
        (f"{patterns[place - 1]}{_BETWEEN}{pattern}" if place else "(?!)") if _NUMBER.fullmatch(word) else pattern
        for place, (word, pattern) in enumerate(zip(words, patterns, strict=True))
    ]
    tests = list(zip(words, map(re.compile, patterns), map(re.compile, in_prose), strict=True))
    phrase = re.compile(_BETWEEN.join(patterns))
    found, exact = [], []
    for row in rows:
        entry = entry_of(row)
        facts, prose = "\n".join(filter(None, entry.facts)).casefold(), entry.prose.casefold()
        if all(
            fact.search(facts) or told.search(prose) or (len(word) >= _LEAST_OF_AN_ID and entry.id.startswith(word))
            for word, fact, told in tests
        ):
            found.append(row)
            if len(words) > 1 and phrase.search(f"{facts}\n{prose}"):
                exact.append(row)
    return exact or found


def _pattern(word: str) -> str:
    """A number is matched whole, so that 17 finds neither 170 nor 0.17. Zeros that pad it do not count."""
    before = r"(?<!\d)(?<!\d\.)0*" if word[0].isdigit() else ""
    after = r"(?!\.?\d)" if word[-1].isdigit() else ""
    return before + re.escape(word) + after
