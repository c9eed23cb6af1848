"""Finds the rows that match the text in a page's search box."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

T = TypeVar("T")

_MOST_WORDS = 20
_ID_LETTERS = 4  # Ids are random, so a shorter word would match the start of some id by chance.
_NUMBER = re.compile(r"[\d.]+")
_BETWEEN = r"[^\w\n]+"
_NEVER = "(?!)"


class SearchEntry(NamedTuple):
    id: str
    facts: Sequence[str | None]
    prose: str = ""
    """This text is full of counts and codes, so a number matches in it only after the query's previous word."""


def find(query: str, rows: list[T], entry_of: Callable[[T], SearchEntry]) -> list[T]:
    """Return the rows that have every word. If some have the words side by side, as in "seed 3", return only those."""
    words = query.casefold().split()[:_MOST_WORDS]
    if not words:
        return rows
    patterns = [_pattern(word) for word in words]
    tests = []
    for position, word in enumerate(words):
        prose_pattern = patterns[position]
        if _NUMBER.fullmatch(word):
            prose_pattern = f"{patterns[position - 1]}{_BETWEEN}{prose_pattern}" if position else _NEVER
        tests.append((word, re.compile(patterns[position]), re.compile(prose_pattern)))
    phrase = re.compile(_BETWEEN.join(patterns))
    found, exact = [], []
    for row in rows:
        entry = entry_of(row)
        facts, prose = "\n".join(filter(None, entry.facts)).casefold(), entry.prose.casefold()
        if all(
            in_facts.search(facts) or in_prose.search(prose) or (len(word) >= _ID_LETTERS and entry.id.startswith(word))
            for word, in_facts, in_prose in tests
        ):
            found.append(row)
            if len(words) > 1 and phrase.search(f"{facts}\n{prose}"):
                exact.append(row)
    return exact or found


def _pattern(word: str) -> str:
    """Return a word's pattern. A number is matched whole, so 17 finds 017, but neither 170 nor 0.17."""
    before = r"(?<!\d)(?<!\d\.)0*" if word[0].isdigit() else ""
    after = r"(?!\.?\d)" if word[-1].isdigit() else ""
    return before + re.escape(word) + after
