"""Parses the regular expression of a schema's `pattern`.

A grammar cannot use the pattern as it is, since JSON may spell each of its characters as an escape.
"""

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

# How a pattern is cut into tokens.
_HEX = "[0-9a-fA-F]"
_PAIR = rf"u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}"  # of surrogates
_ESCAPE = rf"\\(?:[pPux]\{{[^}}]*\}}|[pP]\w|{_PAIR}|U{_HEX}{{8}}|u{_HEX}{{4}}|x{_HEX}{{2}}|c[A-Za-z]|.)"
_MEMBER = rf"\[:\w+:\]|{_ESCAPE}|[^\]\\]"  # of a class
_GROUP = r"\((?:\?(?:[=!]|<[=!]|P?<\w+>|[a-z]*[:)]))?"  # a group's opening, or flags such as (?i)
_REPEAT = r"(?:[*+?]|\{(?:\d+|\d+,\d*|,\d+)\})\??"
_TOKEN = re.compile(rf"(?P<repeat>{_REPEAT})|\[(?:{_MEMBER})*+\]|{_GROUP}|{_ESCAPE}|.", re.DOTALL)
_RANGE = re.compile(rf"({_MEMBER})(?:-({_MEMBER}))?", re.DOTALL)

# What the tokens mean.
_LOOK_AHEADS: dict[str, _Kind] = {"(?=": "ahead", "(?!": "not ahead"}
_LOOK_BEHINDS = ("(?<=", "(?<!", r"\b", r"\B")
_ANCHORS: dict[str, _Kind] = {"^": "start", r"\A": "start", "$": "end", r"\z": "end", r"\Z": "end"}
_SIGNS = {"*": "{0,}", "+": "{1,}", "?": "{0,1}"}
_CONTROLS = {"0": "\0", "b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "v": "\v"}
_DIGITS = ((ord("0"), ord("9")),)
_LETTERS = ((ord("A"), ord("Z")), (ord("a"), ord("z")))
_CLASSES = {"d": _DIGITS, "w": union(_DIGITS + _LETTERS + each_of("_"))}


class UnsupportedPattern(ValueError):
    """The pattern is malformed, or asks for what a grammar cannot check."""


class Item(NamedTuple):
    """One element of a pattern, and how often it comes."""

    kind: _Kind
    characters: Characters = ()
    branches: tuple[tuple["Item", ...], ...] = ()  # of a group or a look-ahead
    repeat: str = ""  # as `{least,most}`

    @property
    def has_assertion(self) -> bool:
        """Whether it is or holds an anchor or a look-ahead."""
        if self.kind == "group":
            return any(item.has_assertion for branch in self.branches for item in branch)
        return self.kind != "characters"


@lru_cache(256)
def parse_pattern(pattern: str) -> Item:
    """Return `pattern` as a group."""
    tokens = [*_TOKEN.finditer(pattern), *_TOKEN.finditer(")")]
    tokens.reverse()
    try:
        return _group(tokens, flags="", opening="")
    except (regex.error, OverflowError, ValueError) as error:
        raise UnsupportedPattern(str(error)) from error


def _group(tokens: list[re.Match[str]], flags: str, opening: str) -> Item:
    """Take a group's items and its closing bracket off the end of `tokens`, which are reversed.

    The whole pattern is a group with no `opening`, which the last token closes.
    """
    branches: list[list[Item]] = [[]]
    while tokens:
        match = tokens.pop()
        token = match[0]
        if token == ")":
            break
        _check_token(token)
        items = branches[-1]
        if match["repeat"]:
            if not items or items[-1].repeat:
                raise UnsupportedPattern(f"{token} has nothing to repeat")
            items[-1] = items[-1]._replace(repeat=_repeat(token))
        elif token == "|":
            branches.append([])
        elif token.startswith("(") and token.endswith(")"):
            flags += _flags(token)
        elif token.startswith("("):
            items.append(_group(tokens, flags + _flags(token), opening=token))
        else:
            items.append(_single_item(token, flags))
    is_inner = bool(opening)
    if bool(tokens) != is_inner:
        raise UnsupportedPattern("its brackets do not match")
    kind = _LOOK_AHEADS.get(opening, "group")
    return Item(kind, branches=tuple(map(tuple, branches)))


def _check_token(token: str) -> None:
    if token in ("[", "\\"):
        raise UnsupportedPattern(f"{token} is not closed")
    if token in _LOOK_BEHINDS:
        raise UnsupportedPattern(f"{token} looks behind, and that look-around is not supported")


def _repeat(token: str) -> str:
    """Return a repeat in the form `{least,most}`. A lazy one matches the same strings."""
    if token[0] in _SIGNS:
        return _SIGNS[token[0]]
    least, comma, most = token.strip("{}?").partition(",")
    least = least or "0"
    if not comma:
        most = least
    elif most and int(most) < int(least):
        raise UnsupportedPattern(f"{token} runs backwards")
    return f"{{{least},{most}}}"


def _flags(token: str) -> str:
    """Return the flags that `(?flags)` or `(?flags:` sets. Other openings set none."""
    if not token.endswith((":", ")")):
        return ""
    letters = token[2:-1]
    if set(letters) - set("isu"):
        raise UnsupportedPattern(f"the flags {letters} are not supported")
    return letters


def _single_item(token: str, flags: str) -> Item:
    if token in _ANCHORS:
        return Item(_ANCHORS[token])
    return Item("characters", _characters(token, flags))


def _characters(token: str, flags: str) -> Characters:
    """Return the characters that a dot, a class, an escape or a plain character matches."""
    if token == ".":
        return EVERY_CHARACTER if "s" in flags else complement(each_of("\n"))
    is_negated = token.startswith("[^")
    if is_negated:
        found = _class(token[2:-1])
    elif token.startswith("["):
        found = _class(token[1:-1])
    else:
        found = _member(token)
    if "i" in flags and found:
        found = in_any_case(found)
    return complement(found) if is_negated else found


def _class(members: str) -> Characters:
    """Return the characters that `members`, the text between a class's brackets, stand for."""
    ranges: list[tuple[int, int]] = []
    for first, last in _RANGE.findall(members):
        if not last:
            ranges += _member(first)
            continue
        ends = _member(first) + _member(last)
        is_range = len(ends) == 2 and all(low == high for low, high in ends)
        if is_range:
            (low, _), (high, _) = ends
            if low > high:
                raise UnsupportedPattern(f"the range {first}-{last} runs backwards")
            ranges.append((low, high))
        else:  # in `\w-.`, the dash stands for itself
            ranges += ends + each_of("-")
    return union(ranges)


def _member(token: str) -> Characters:
    """Return the characters that one character, one escape or a name such as [:alpha:] stands for."""
    if len(token) == 1:
        return each_of(token)
    letter = token[1]
    rest = token[2:]
    if token.startswith("[") or letter in "pPsS":
        return matching(f"[{token}]")
    if letter.lower() in _CLASSES:
        named = _CLASSES[letter.lower()]
        return named if letter.islower() else complement(named)
    if "\\" in rest:  # a pair of surrogates
        code_units = bytes.fromhex(token.replace("\\u", ""))
        return each_of(code_units.decode("utf-16-be"))
    if rest and letter == "c":  # \cJ is Control-J
        return each_of(chr(ord(rest) % 32))
    if rest:
        code_point = int(rest.strip("{}"), 16)
        return each_of(chr(code_point))
    if letter.isascii() and letter.isalnum() and letter not in _CONTROLS:
        raise UnsupportedPattern(f"{token} is not supported")
    return each_of(_CONTROLS.get(letter, letter))
