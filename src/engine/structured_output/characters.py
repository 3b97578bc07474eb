"""Sets of characters, and the regular expressions for how a string spells them: bare, or as JSON may."""

import json
import re
import sys
from collections.abc import Iterable
from functools import cache, lru_cache
from itertools import product

import regex

from despina.engine.structured_output.numbers import numerals

Characters = tuple[tuple[int, int], ...]  # ranges of code points, with both ends, in order

_HIGH_SURROGATE = 0xD800
_LOW_SURROGATE = 0xDC00
_SURROGATE_BITS = 10
_FIRST_ASTRAL = 0x10000
_SHORT_ESCAPES = dict(zip('"\\/\b\f\n\r\t', '"\\/bfnrt', strict=True))
# What some encoders escape for the sake of HTML, as tables for `str.translate`.
_OPTIONAL_ESCAPES = [
    {ord("/"): slash} | {ord(sign): rf"\u{ord(sign):04x}" for sign in signs}
    for slash, signs in product(("/", r"\/"), ("", "<>&", "<>&'"))
]
EVERY_CHARACTER: Characters = ((0, 0xD7FF), (0xE000, sys.maxunicode))


def union(ranges: Iterable[tuple[int, int]]) -> Characters:
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1] + 1:
            low, last = merged.pop()
            high = max(high, last)
        merged.append((low, high))
    return tuple(merged)


def complement(characters: Characters) -> Characters:
    starts = [0, *(high + 1 for _, high in characters)]
    ends = [*(low - 1 for low, _ in characters), sys.maxunicode]
    return tuple((low, high) for low, high in zip(starts, ends, strict=True) if low <= high)


def without(characters: Characters, others: Characters) -> Characters:
    return complement(union(complement(characters) + others))


def each_of(text: str) -> Characters:
    return union((ord(one), ord(one)) for one in text)


@cache
def _all_code_points() -> str:
    return "".join(map(chr, range(sys.maxunicode + 1)))


@cache
def cased_letters() -> str:
    return "".join(regex.findall(r"\p{Cased}+", _all_code_points()))


def in_any_case(characters: Characters) -> Characters:
    ranges = "".join(rf"\U{low:08x}-\U{high:08x}" for low, high in characters)
    return union(characters + each_of("".join(regex.findall(f"(?i)[{ranges}]", cased_letters()))))


@lru_cache(1024)
def matching(character_class: str) -> Characters:
    """Return the characters of a class that needs Unicode's tables, such as the letters."""
    return tuple(
        (run.start(), run.end() - 1) for run in regex.finditer(f"{character_class}+", _all_code_points())
    )


_NEVER_BARE = union([(0, 0x1F), *each_of('"\\')])
# Encoders escape none of these. Where nothing else fits, they stay bare, so that the next tokens are forced.
_ALWAYS_BARE = without(((0x20, 0x7E),), each_of("\"\\/<>&'"))


def _as_class(characters: Characters) -> str:
    if not characters:
        return r"[^\s\S]"
    return "[" + "".join(rf"\x{{{low:x}}}-\x{{{high:x}}}" for low, high in characters) + "]"


def _code_units(low: int, high: int) -> str:
    return numerals(low, high, width=4, base=16)


def _surrogate_pairs(low: int, high: int) -> list[str]:
    """Return regexes for the pairs of escapes of a range of astral characters, without the first `\\u`."""
    size = 1 << _SURROGATE_BITS
    pairs = []
    low = low - _FIRST_ASTRAL
    high = high - _FIRST_ASTRAL
    while low <= high:
        num_whole_rows = 0 if low % size else (high - low + 1) // size
        last = low + num_whole_rows * size - 1 if num_whole_rows else min(high, low | (size - 1))
        rows = _code_units(_HIGH_SURROGATE + low // size, _HIGH_SURROGATE + last // size)
        columns = _code_units(_LOW_SURROGATE + low % size, _LOW_SURROGATE + last % size)
        pairs.append(rf"{rows}\\u{columns}")
        low = last + 1
    return pairs


@lru_cache(4096)
def bare(characters: Characters) -> str:
    return _as_class(without(characters, complement(EVERY_CHARACTER)))


@lru_cache(4096)
def in_any_json(characters: Characters) -> str:
    """Return a regex for every way in which a JSON string can hold one of `characters`."""
    characters = without(characters, complement(EVERY_CHARACTER))
    units = []
    for low, high in characters:
        if low < _FIRST_ASTRAL:
            units.append(_code_units(low, min(high, _FIRST_ASTRAL - 1)))
        units += _surrogate_pairs(max(low, _FIRST_ASTRAL), high)
    options = [_as_class(without(characters, _NEVER_BARE))]
    if letters := [letter for one, letter in _SHORT_ESCAPES.items() if not without(each_of(one), characters)]:
        options.append(r"\\" + _as_class(each_of("".join(letters))))
    if units:
        options.append(rf"\\u({'|'.join(units)})")
    return f"({'|'.join(options)})"


@lru_cache(4096)
def in_json(characters: Characters) -> str:
    """As `in_any_json`, but a set of only such characters as letters and digits has no escapes."""
    return in_any_json(characters) if without(characters, _ALWAYS_BARE) else bare(characters)


def json_spellings(text: str) -> list[str]:
    """Return the ways in which encoders write `text` within a JSON string.

    With a choice at each character, a few hundred constants in Chinese would exhaust the lexer.
    """
    if re.fullmatch(r"[\w .:-]*", text, re.ASCII):
        return [text]
    spellings = []
    for is_ascii, escapes in product((False, True), _OPTIONAL_ESCAPES):
        lower = json.dumps(text, ensure_ascii=is_ascii)[1:-1].translate(escapes)
        upper = re.sub(r"(\\.)((?<=u)....)?", lambda escape: escape[1] + (escape[2] or "").upper(), lower)
        spellings += [lower, upper]
    return list(dict.fromkeys(spellings))
