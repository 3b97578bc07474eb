"""Parses the regular expression of a schema's `pattern`, whose characters a grammar has to spell anew."""

import re
from functools import lru_cache
from typing import Literal, NamedTuple

import regex

from despina.engine.structured_output.characters import (
    EVERY_CHARACTER,
    Characters,
    complement,
    each_of,
    in_any_case,
    matching,
    union,
)

_Kind = Literal["characters", "group", "ahead", "not ahead", "start", "end"]

_LOOK_AHEADS: dict[str, _Kind] = {"(?=": "ahead", "(?!": "not ahead"}
_HEX = "[0-9a-fA-F]"
_PAIR = rf"u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}"
_ESCAPE = rf"\\(?:[pPux]\{{[^}}]*\}}|[pP]\w|{_PAIR}|U{_HEX}{{8}}|u{_HEX}{{4}}|x{_HEX}{{2}}|c[A-Za-z]|.)"
_MEMBER = rf"\[:\w+:\]|{_ESCAPE}|[^\]\\]"  # of a class
_GROUP = r"\((?:\?(?:[=!]|<[=!]|P?<\w+>|[a-z]*[:)]))?"
_REPEAT = r"(?:[*+?]|\{(?:\d+|\d+,\d*|,\d+)\})\??"
_TOKEN = re.compile(rf"(?P<repeat>{_REPEAT})|\[(?:{_MEMBER})*+\]|{_GROUP}|{_ESCAPE}|.", re.DOTALL)
_RANGE = re.compile(rf"({_MEMBER})(?:-({_MEMBER}))?", re.DOTALL)
_SIGNS = {"*": "{0,}", "+": "{1,}", "?": "{0,1}"}
_CONTROLS = dict(zip("0bfnrtv", "\0\b\f\n\r\t\v", strict=True))
_DIGITS = ((ord("0"), ord("9")),)
_CLASSES = {"d": _DIGITS, "w": union([*_DIGITS, (ord("A"), ord("Z")), (ord("a"), ord("z")), *each_of("_")])}


class UnsupportedPattern(ValueError):
    """The pattern is malformed, or asks for what a grammar cannot check."""


class Item(NamedTuple):
    kind: _Kind
    characters: Characters = ()
    branches: tuple[tuple["Item", ...], ...] = ()
    repeat: str = ""  # as `{least,most}`

    @property
    def has_assertion(self) -> bool:
        if self.kind == "group":
            return any(item.has_assertion for branch in self.branches for item in branch)
        return self.kind != "characters"


def _member(token: str) -> Characters:
    """Return the characters that one character or one escape stands for."""
    if len(token) == 1:
        return each_of(token)
    letter = token[1]
    rest = token[2:]
    if token[0] == "[" or letter in "pPsS":
        return matching(f"[{token}]")
    if named := _CLASSES.get(letter.lower()):
        return named if letter.islower() else complement(named)
    if "\\" in rest:
        return each_of(bytes.fromhex(token.replace("\\u", "")).decode("utf-16-be"))
    if rest:
        return each_of(chr(ord(rest) % 32 if letter == "c" else int(rest.strip("{}"), 16)))
    if letter.isascii() and letter.isalnum() and letter not in _CONTROLS:
        raise UnsupportedPattern(f"{token} is not supported")
    return each_of(_CONTROLS.get(letter, letter))


def _class(members: str) -> Characters:
    ranges: list[tuple[int, int]] = []
    for first, last in _RANGE.findall(members):
        ends = _member(first) + (_member(last) if last else ())
        if len(ends) == 2 and last and all(low == high for low, high in ends):
            if ends[0] > ends[1]:
                raise UnsupportedPattern(f"the range {first}-{last} runs backwards")
            ranges.append((ends[0][0], ends[1][0]))
        else:  # in `\w-.`, the dash is itself
            ranges += ends + each_of("-" * bool(last))
    return union(ranges)


def _characters(token: str, flags: str) -> Characters:
    if token == ".":
        return EVERY_CHARACTER if "s" in flags else complement(each_of("\n"))
    is_negated = token.startswith("[^")
    found = _class(token[1 + is_negated : -1]) if token[0] == "[" else _member(token)
    if "i" in flags and found:
        found = in_any_case(found)
    return complement(found) if is_negated else found


def _repeat(token: str) -> str:
    if token[0] in _SIGNS:
        return _SIGNS[token[0]]
    least, comma, most = token.strip("{}?").partition(",")
    if most and int(most) < int(least or 0):
        raise UnsupportedPattern(f"{token} runs backwards")
    return f"{{{least or 0},{most if comma else least}}}"


def _flags(token: str) -> str:
    letters = token[2:-1] if token[-1] in ":)" else ""
    if set(letters) - set("isu"):
        raise UnsupportedPattern(f"the flags {letters} are not supported")
    return letters


def _group(tokens: list[re.Match[str]], flags: str, opening: str) -> Item:
    """Take a group's items and its closing bracket off the end of `tokens`, which are reversed."""
    branches: list[list[Item]] = [[]]
    while tokens and (token := (match := tokens.pop())[0]) != ")":
        items = branches[-1]
        if match["repeat"]:
            if not items or items[-1].repeat:
                raise UnsupportedPattern(f"{token} has nothing to repeat")
            items[-1] = items[-1]._replace(repeat=_repeat(token))
        elif token == "|":
            branches.append([])
        elif token in ("(?<=", "(?<!", r"\b", r"\B", "[", "\\"):
            cause = (
                "is not closed" if len(token) == 1 else "looks behind, and that look-around is not supported"
            )
            raise UnsupportedPattern(f"{token} {cause}")
        elif token[0] == "(" and token[-1] == ")":
            flags += _flags(token)
        elif token[0] == "(":
            items.append(_group(tokens, flags + _flags(token), token))
        elif token in ("^", r"\A", "$", r"\z", r"\Z"):
            items.append(Item("start" if token in ("^", r"\A") else "end"))
        else:
            items.append(Item("characters", _characters(token, flags)))
    if bool(tokens) != bool(opening):
        raise UnsupportedPattern("its brackets do not match")
    return Item(_LOOK_AHEADS.get(opening, "group"), branches=tuple(map(tuple, branches)))


@lru_cache(256)
def parse_pattern(pattern: str) -> Item:
    """Return `pattern` as a group."""
    tokens = [*_TOKEN.finditer(pattern), *_TOKEN.finditer(")")]
    try:
        return _group(tokens[::-1], "", "")
    except (regex.error, OverflowError, ValueError) as error:
        raise UnsupportedPattern(str(error)) from error
