"""Parses the PTX text of one kernel."""

import re
from typing import NamedTuple

_NOISE = re.compile(r"//.*|^\s*\.(loc|file|pragma)\b.*", re.MULTILINE)
_ENTRY = re.compile(r"\.entry \w+\((?P<parameters>.*?)\).*?\{(?P<body>.*)\}", re.DOTALL)
_PARAMETER = re.compile(r"\.param \.(\w+).*?(\w+_param_\d+)")
_BRACE_OR_LABEL = re.compile(r"\s*(?:[{}]|(?P<label>[\w$]+):(?!:))")
_STATEMENT = re.compile(r"(?:@(?P<guard>\S+)\s+)?(?P<opcode>[\w.:]+)(?P<operands>.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|[^,]+")


class Statement(NamedTuple):
    """One instruction. A vector operand is a list, and any other is its text, such as `%r1` or `[%rd2+8]`."""

    words: list[str]  # of the opcode, such as `add` and `s32`
    operands: list[str | list[str]]
    guard: str | None = None  # a predicate, perhaps after `!`
    text: str = ""


class Listing(NamedTuple):
    parameters: dict[str, str]  # each one's type, by name
    statements: list[Statement]
    labels: dict[str, int]  # the index of the statement that follows each


def _parse_statement(text: str) -> Statement:
    parts = _STATEMENT.fullmatch(text)
    compact = "".join(parts["operands"].split())
    operands = [
        operand[1:-1].split(",") if operand.startswith("{") else operand
        for operand in _OPERAND.findall(compact)
    ]
    return Statement(parts["opcode"].split("."), operands, parts["guard"], text)


def parse(ptx: str) -> Listing:
    code, _, _ = ptx.partition(".section")
    entry = _ENTRY.search(_NOISE.sub("", code))
    parameters = {name: kind for kind, name in _PARAMETER.findall(entry["parameters"])}
    listing = Listing(parameters, [], {})
    for text in entry["body"].split(";"):
        while prefix := _BRACE_OR_LABEL.match(text):
            if prefix["label"]:
                listing.labels[prefix["label"]] = len(listing.statements)
            text = text[prefix.end() :]
        text = text.strip()
        is_declaration = text.startswith(".")
        if text and not is_declaration:
            listing.statements.append(_parse_statement(text))
    return listing
