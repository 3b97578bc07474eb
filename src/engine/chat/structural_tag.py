"""Writes the rules for xgrammar's structural tags, by which Dynamo describes a reply with tool calls."""

from typing import Any, Literal

import msgspec

from despina.engine.chat.argument_grammar import write_arguments
from despina.engine.chat.formats import CALL_FORMATS
from despina.engine.chat.tools import Function
from despina.engine.schemas.reader import SchemaReader
from despina.engine.structured_output.json_grammar import JsonWriter
from despina.engine.structured_output.lark import EMPTY, Rules, either, quoted
from despina.engine.structured_output.unenforced import Unenforced

# Our format with the same arguments as each of xgrammar's styles, and what follows those arguments there.
_STYLES = {
    "qwen_xml": ("qwen3_coder", "\n"),
    "glm_xml": ("glm", ""),
    "minimax_xml": ("minimax", ""),
    "deepseek_xml": ("deepseek_v3_2", ""),
}


class _Node(msgspec.Struct, forbid_unknown_fields=True, tag_field="type"):
    pass


class _Constant(_Node, tag="const_string"):
    value: str


class _Regex(_Node, tag="regex"):
    pattern: str


class _Value(_Node, tag="json_schema"):
    json_schema: dict[str, Any] | bool
    style: Literal["json", "qwen_xml", "glm_xml", "minimax_xml", "deepseek_xml"] = "json"


class _AnyText(_Node, tag="any_text"):
    excludes: list[str] = []


class _Sequence(_Node, tag="sequence"):
    elements: list["_Format"]


class _Choice(_Node, tag="or"):
    elements: list["_Format"]


class _Optional(_Node, tag="optional"):
    content: "_Format"


class _Star(_Node, tag="star"):
    content: "_Format"


class _Plus(_Node, tag="plus"):
    content: "_Format"


class _Tag(_Node, tag="tag"):
    begin: str
    content: "_Format"
    end: str | list[str]


class _TagList(_Node, tag="tags_with_separator"):
    tags: list[_Tag]
    separator: str
    at_least_one: bool = False
    stop_after_first: bool = False


class _TriggeredTags(_Node, tag="triggered_tags"):
    """Free text, in which each trigger starts one of the tags that begin with it."""

    triggers: list[str]
    tags: list[_Tag]
    at_least_one: bool = False  # then no text comes before the first tag
    stop_after_first: bool = False
    excludes: list[str] = []


_Format = (
    _Constant
    | _Regex
    | _Value
    | _AnyText
    | _Sequence
    | _Choice
    | _Optional
    | _Star
    | _Plus
    | _Tag
    | _TagList
    | _TriggeredTags
)


class _StructuralTag(_Node, tag="structural_tag"):
    format: _Format


def write_structural_tag(rules: Rules, value: dict[str, Any]) -> str:
    """Return an expression for the replies that the structural tag `value` allows."""
    return _TagWriter(rules).write(msgspec.convert(value, _StructuralTag).format, close="")


class _TagWriter:
    """Its methods take `close`, the text after a node, which they write too.

    It is empty at the reply's end, and None where more than one thing may follow. The lexer ends free text
    only at a text that it knows of, or at a special token.
    """

    def __init__(self, rules: Rules) -> None:
        self._rules = rules

    def write(self, node: _Format, close: str | None) -> str:
        match node:
            case _AnyText(excludes):
                return self._text(excludes, close)
            case _TriggeredTags():
                return self._triggered(node, close)
            case _Sequence(elements):
                return self._sequence(elements, close)
            case _Choice(elements):
                return either([self.write(element, close) for element in elements])
            case _Optional(content):
                return either([self.write(content, close), self._literal(close)])
            case _Tag(begin, content, end):
                ends = [end] if isinstance(end, str) else end
                if isinstance(content, _AnyText):  # it stops at whichever end comes first
                    content = _AnyText([*content.excludes, *filter(None, ends)])
                bodies = [self._sequence([content, _Constant(text)], close) for text in ends]
                return self._rules.add(f"{self._literal(begin)} {either(bodies)}")
            case _Value() if node.style != "json":
                return self._arguments(node, close or "")
        return f"{self._closed_part(node)} {self._literal(close)}"

    def _closed_part(self, node: _Constant | _Regex | _Value | _Star | _Plus | _TagList) -> str:
        """Return the expression for a node that ends by itself."""
        match node:
            case _Constant(value):
                return self._literal(value)
            case _Regex(pattern):
                from llguidance import regex_to_lark  # only the grammar workers need llguidance

                return f"/{regex_to_lark(pattern)}/"
            case _Value(schema):
                return self._json(schema)
            case _Star(content):
                return f"({self.write(content, close=None)})*"
            case _Plus(content):
                return f"({self.write(content, close=None)})+"
        tag = self._rules.add(either([self.write(tag, close=None) for tag in node.tags]))
        tags = tag
        if not node.stop_after_first:
            tags += f" ({self._literal(node.separator)} {tag})*"
        return tags if node.at_least_one else f"({tags})?"

    def _literal(self, text: str | None) -> str:
        return self._rules.literal(text or "") or EMPTY

    def _sequence(self, elements: list[_Format], close: str | None) -> str:
        """Write `elements` from the last to the first, so that each knows the text that follows it."""
        parts = []
        for element in reversed(elements):
            if isinstance(element, _Constant):
                if element.value:
                    parts.append(self._literal(close))
                    close = element.value
            elif isinstance(element, _Tag) and element.begin:
                parts.append(self.write(msgspec.structs.replace(element, begin=""), close))
                close = element.begin
            else:
                parts.append(self.write(element, close))
                close = None
        return " ".join([self._literal(close), *reversed(parts)])

    def _json(self, schema: dict[str, Any] | bool) -> str:
        if schema is False:
            raise ValueError("the schema allows no value")
        reader = SchemaReader({} if schema is True else schema)
        writer = JsonWriter(self._rules, reader, Unenforced(reader, is_strict=True))
        value = writer.value([reader.root])
        if value is None:
            raise writer.no_value()
        return value

    def _arguments(self, node: _Value, close: str) -> str:
        if node.json_schema is False:
            raise ValueError("the schema allows no value")
        name, own_ending = _STYLES[node.style]
        schema = {"type": "object"} if node.json_schema is True else node.json_schema
        function = Function("", parameters=schema, strict=True)
        arguments = write_arguments(self._rules, CALL_FORMATS[name], function)
        return f"{arguments} {self._literal(close.removeprefix(own_ending))}"

    def _text(self, excludes: list[str], close: str | None) -> str:
        """Return free text without `excludes`. One with a special token bans that token."""
        rules = self._rules
        specials = rules.specials
        allowed_ids = set(specials.ids.values()) - specials.end_ids
        plain = []
        for text in excludes:
            token = specials.pattern.search(text)
            if token:
                allowed_ids.discard(specials.ids[token[0]])
            elif text != close:
                plain.append(quoted(text))
        if close is None and (plain or not excludes):
            raise ValueError("free text must end at one known text, or at a special token that it excludes")
        closing_token = specials.pattern.search(close or "")
        if closing_token:
            allowed_ids.discard(specials.ids[closing_token[0]])

        piece = "TEXT"
        if plain:
            piece = rules.add(f"TEXT & ~(TEXT {either(plain)} TEXT)", "WITHOUT")
        earlier_pieces = ""
        if allowed_ids:
            earlier_pieces = f"({piece} <[{','.join(map(str, sorted(allowed_ids)))}]>)*"
        last_piece = rules.until(piece, close) if close else piece
        return rules.add(f"{earlier_pieces} {last_piece}")

    def _triggered(self, node: _TriggeredTags, close: str | None) -> str:
        excludes = [*node.excludes, *node.triggers]
        after_text = []
        for tag in node.tags:
            opening = self._opening(tag.begin, node.triggers)
            rest = msgspec.structs.replace(tag, begin=tag.begin.removeprefix(opening))
            after_text.append(f"{self._text(excludes, opening)} {self.write(rest, close=None)}")
        text_and_tag = self._rules.add(either(after_text))
        last_text = self._text(excludes, close)

        first_tag = either([self.write(tag, close=None) for tag in node.tags])
        if node.stop_after_first and node.at_least_one:
            return f"{first_tag} {self._literal(close)}"
        if node.stop_after_first:
            return either([f"{text_and_tag} {self._literal(close)}", last_text])
        if node.at_least_one:
            return f"{first_tag} {text_and_tag}* {last_text}"
        return f"{text_and_tag}* {last_text}"

    def _opening(self, begin: str, triggers: list[str]) -> str:
        """Return the trigger that `begin` starts with, and the rest of a special token that it ends in."""
        lengths = [len(trigger) for trigger in triggers if trigger and begin.startswith(trigger)]
        if not lengths:
            raise ValueError(f"no trigger starts the tag {begin!r}")
        length = min(lengths)
        for token in self._rules.specials.pattern.finditer(begin):
            if token.start() < length:
                length = max(length, token.end())
        return begin[:length]
