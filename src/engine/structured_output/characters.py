"""Sets of characters, and the regular expressions for how a string spells them: bare, or as JSON may."""

import json
import re
import sys
from collections.abc import Iterable
from functools import cache, lru_cache

import regex

from despina.engine.structured_output.numbers import numerals

Characters = tuple[tuple[int, int], ...]  # ranges of code points, with both ends, in order

EVERY_CHARACTER: Characters = ((0, 0xD7FF), (0xE000, sys.maxunicode))  # all but the surrogates

# JSON escapes an astral character as two surrogates. The high one selects a row of characters, and the low
# one a column.
_FIRST_ASTRAL = 0x10000
_HIGH_SURROGATE = 0xD800
_LOW_SURROGATE = 0xDC00
_ROW_SIZE = 1 << 10
_SHORT_ESCAPES = {'"': '"', "\\": "\\", "/": "/", "\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}


def union(ranges: Iterable[tuple[int, int]]) -> Characters:
    """Return the set of the characters that are in any of `ranges`."""
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged:
            last_low, last_high = merged[-1]
            if low <= last_high + 1:
                merged[-1] = (last_low, max(high, last_high))
                continue
        merged.append((low, high))
    return tuple(merged)


def complement(characters: Characters) -> Characters:
    """Return the code points that are not among `characters`."""
    gaps = []
    start = 0
    for low, high in characters:
        if start < low:
            gaps.append((start, low - 1))
        start = high + 1
    if start <= sys.maxunicode:
        gaps.append((start, sys.maxunicode))
    return tuple(gaps)


def without(characters: Characters, others: Characters) -> Characters:
    """Return those of `characters` that are not among `others`."""
    return complement(union(complement(characters) + others))


def each_of(text: str) -> Characters:
    """Return the set of the characters in `text`."""
    return union((code, code) for code in map(ord, text))


@cache
def _all_code_points() -> str:
    return "".join(map(chr, range(sys.maxunicode + 1)))


@cache
def cased_letters() -> str:
    """Return every letter that has an upper or a lower case."""
    return "".join(regex.findall(r"\p{Cased}+", _all_code_points()))


def in_any_case(characters: Characters) -> Characters:
    """Return `characters` together with their other cases."""
    ranges = "".join(rf"\U{low:08x}-\U{high:08x}" for low, high in characters)
    letters = regex.findall(f"(?i)[{ranges}]", cased_letters())
    return union(characters + each_of("".join(letters)))


@lru_cache(1024)
def matching(character_class: str) -> Characters:
    """Return the characters of a class that needs Unicode's tables, such as the letters."""
    runs = regex.finditer(f"{character_class}+", _all_code_points())
    return tuple((run.start(), run.end() - 1) for run in runs)


_SURROGATES = complement(EVERY_CHARACTER)
_NEVER_BARE = union([(0, 0x1F), *each_of('"\\')])
# Encoders escape none of these. Where nothing else fits, they stay bare, so that the next tokens are forced.
_ALWAYS_BARE = without(((0x20, 0x7E),), each_of("\"\\/<>&'"))


def _as_class(characters: Characters) -> str:
    if not characters:
        return r"[^\s\S]"
    ranges = "".join(rf"\x{{{low:x}}}-\x{{{high:x}}}" for low, high in characters)
    return f"[{ranges}]"


def _code_units(low: int, high: int) -> str:
    return numerals(low, high, width=4, base=16)


def _surrogate_pairs(low: int, high: int) -> list[str]:
    r"""Return regexes for the pairs of escapes of a range of astral characters, without the first `\u`.

    The range is cut into rectangles: a part of a row, whole rows, and another part of a row.
    """
    pairs = []
    start = low - _FIRST_ASTRAL
    end = high - _FIRST_ASTRAL
    while start <= end:
        first_row, first_column = divmod(start, _ROW_SIZE)
        num_whole_rows = (end - start + 1) // _ROW_SIZE
        if first_column == 0 and num_whole_rows:
            last = start + num_whole_rows * _ROW_SIZE - 1
        else:
            last = min(end, (first_row + 1) * _ROW_SIZE - 1)
        last_row, last_column = divmod(last, _ROW_SIZE)
        rows = _code_units(_HIGH_SURROGATE + first_row, _HIGH_SURROGATE + last_row)
        columns = _code_units(_LOW_SURROGATE + first_column, _LOW_SURROGATE + last_column)
        pairs.append(rf"{rows}\\u{columns}")
        start = last + 1
    return pairs


@lru_cache(4096)
def bare(characters: Characters) -> str:
    """Return a regex for one of `characters`, with no escapes."""
    return _as_class(without(characters, _SURROGATES))


@lru_cache(4096)
def in_any_json(characters: Characters) -> str:
    """Return a regex for every way in which a JSON string can hold one of `characters`."""
    characters = without(characters, _SURROGATES)
    options = [_as_class(without(characters, _NEVER_BARE))]

    escape_letters = ""
    for character, letter in _SHORT_ESCAPES.items():
        is_in_set = not without(each_of(character), characters)
        if is_in_set:
            escape_letters += letter
    if escape_letters:
        options.append(r"\\" + _as_class(each_of(escape_letters)))

    units = []
    for low, high in characters:
        if low < _FIRST_ASTRAL:
            units.append(_code_units(low, min(high, _FIRST_ASTRAL - 1)))
        units += _surrogate_pairs(max(low, _FIRST_ASTRAL), high)
    if units:
        options.append(rf"\\u({'|'.join(units)})")
    return f"({'|'.join(options)})"


@lru_cache(4096)
def in_json(characters: Characters) -> str:
    """Do as `in_any_json`, but allow no escapes for a set that no encoder escapes, such as the digits."""
    if without(characters, _ALWAYS_BARE):
        return in_any_json(characters)
    return bare(characters)


def _optional_escapes() -> list[dict[int, str]]:
    """List what different encoders escape for the sake of HTML, as tables for `str.translate`."""
    tables = []
    for slash in ("/", r"\/"):
        for signs in ("", "<>&", "<>&'"):
            table = {ord("/"): slash}
            for sign in signs:
                table[ord(sign)] = rf"\u{ord(sign):04x}"
            tables.append(table)
    return tables


_OPTIONAL_ESCAPES = _optional_escapes()
_ESCAPE = re.compile(r"(\\.)((?<=u)....)?")  # its start, and its hex digits if it has any


def _with_upper_case_digits(escape: re.Match[str]) -> str:
    start, digits = escape.groups("")
    return start + digits.upper()


def json_spellings(text: str) -> list[str]:
    """Return the ways in which encoders write `text` within a JSON string.

    With a choice at each character, a few hundred constants in Chinese would exhaust the lexer.
    """
    if re.fullmatch(r"[\w .:-]*", text, re.ASCII):
        return [text]
    spellings = []
    for is_ascii in (False, True):
        inside = json.dumps(text, ensure_ascii=is_ascii)[1:-1]
        for escapes in _OPTIONAL_ESCAPES:
            spelling = inside.translate(escapes)
            spellings.append(spelling)
            spellings.append(_ESCAPE.sub(_with_upper_case_digits, spelling))
    return list(dict.fromkeys(spellings))
