"""Parses a client's grammar in Lark, as far as it says which texts are valid.

A grammar for a string cannot be used as it is, since JSON may spell each of its characters as an escape.
"""

import json
import re
from typing import NamedTuple

from despina.engine.structured_output.characters import each_of
from despina.engine.structured_output.pattern_parser import Item, UnsupportedPattern, parse_pattern

_TOKEN = re.compile(
    r"""(?P<blank>[ \t\r]+|(?://|\#)[^\n]*)
    |(?P<string>"(?:\\.|[^"\\\n])*"i?)
    |(?P<regex>/(?:\\.|[^/\\\n])+/[imslux]*)
    |(?P<repeat>[?*+]|\{\d*,?\s*\d*\}|~\s*\d+(?:\s*\.\.\s*\d+)?)
    |(?P<name>[A-Za-z_](?:\w|-(?!>))*)
    |%\w+|->|\.\.|\.-?\d+|\n|.""",
    re.VERBOSE,
)
_SIGNS = {"*": "{0,}", "+": "{1,}", "?": "{0,1}"}
_BYTE_ESCAPE = re.compile(r"\\(?:x([0-9a-fA-F]{2})|.)")
_DECIMAL = r"(\d+\.\d*|\.\d+)"
_FLOAT = rf"(\d+[eE][+-]?\d+|{_DECIMAL}([eE][+-]?\d+)?)"
# What `%import common` offers.
_COMMON = {
    "DIGIT": r"\d",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": r"\d+",
    "SIGNED_INT": r"[+-]?\d+",
    "DECIMAL": _DECIMAL,
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[+-]?{_FLOAT}",
    "NUMBER": rf"{_FLOAT}|\d+",
    "SIGNED_NUMBER": rf"[+-]?({_FLOAT}|\d+)",
    "ESCAPED_STRING": r'"([^"\\\n]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[A-Za-z]",
    "WORD": "[A-Za-z]+",
    "CNAME": r"[A-Za-z_]\w*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(\r?\n)+",
    "SH_COMMENT": r"#[^\n]*",
    "CPP_COMMENT": r"//[^\n]*",
    "C_COMMENT": r"/\*([^*]|\*+[^*/])*\*+/",
    "SQL_COMMENT": r"--[^\n]*",
}


class Group(NamedTuple):
    """Alternatives, each a sequence, and how often one of them comes."""

    branches: list[list["Node"]]
    repeat: str = ""  # as `{least,most}`


Node = Group | Item | str  # an `Item` is a literal or a regex, and a string is a definition's name


class LarkGrammar(NamedTuple):
    """A grammar's rules and terminals by name, and what may stand between any two terminals."""

    definitions: dict[str, Node]
    ignored: list[Node]


def read_lark(text: str) -> LarkGrammar:
    """Parse `text`, or raise a ValueError that says where it is wrong."""
    return _Parser(text).grammar()


class _Parser:
    def __init__(self, text: str) -> None:
        self._text = text
        tokens: list[re.Match[str]] = []
        for token in _TOKEN.finditer(f"{text}\n"):
            while token[0] == "|" and tokens and tokens[-1][0] == "\n":  # a definition goes on
                tokens.pop()
            if not token["blank"]:
                tokens.append(token)
        self._tokens = tokens[::-1]  # the next one is last, and the very last is a line break
        self._grammar = LarkGrammar({}, [])

    def grammar(self) -> LarkGrammar:
        while self._tokens:
            if self._takes("%import"):
                self._import()
            elif self._takes("%ignore"):
                self._grammar.ignored.append(self._alternatives())
            elif self._tokens[-1][0] != "\n":
                self._definition()
            self._expect("\n")
        return self._grammar

    def _definition(self) -> None:
        # These signs, and a priority, only shape the tree of a parse.
        self._takes("!")
        self._takes("?")
        name = self._name()
        if re.fullmatch(r"\.-?\d+", self._tokens[-1][0]):
            self._tokens.pop()
        self._expect(":")
        self._define(name, self._alternatives())

    def _import(self) -> None:
        self._expect("common")
        if self._takes("."):
            name = self._name()
            alias = self._name() if self._takes("->") else name
            self._define(alias, _common(name))
            return
        self._expect("(")
        while not self._takes(")"):
            name = self._name()
            self._define(name, _common(name))
            self._takes(",")

    def _define(self, name: str, body: Node) -> None:
        if name in self._grammar.definitions:
            raise ValueError(f"the grammar defines {name:.100} twice")
        self._grammar.definitions[name] = body

    def _alternatives(self) -> Group:
        branches: list[list[Node]] = [[]]
        while self._tokens[-1][0] not in ("\n", ")", "]"):
            if self._takes("|"):
                branches.append([])
            elif self._takes("->"):  # an alias only names a node of the tree
                self._name()
            else:
                branches[-1].append(self._repeated(self._atom()))
        return Group(branches)

    def _repeated(self, node: Node) -> Node:
        sign = self._tokens[-1]["repeat"]
        if not sign:
            return node
        self._tokens.pop()
        if sign in _SIGNS:
            return Group([[node]], _SIGNS[sign])
        least, comma, most = re.sub(r"[\s~{}]", "", sign).replace("..", ",").partition(",")
        return Group([[node]], f"{{{least or 0},{most if comma else least}}}")

    def _atom(self) -> Node:
        if self._takes("("):
            group = self._alternatives()
            self._expect(")")
            return group
        if self._takes("["):
            group = self._alternatives()
            self._expect("]")
            return group._replace(repeat=_SIGNS["?"])
        if self._tokens[-1]["regex"]:
            pattern, _, flags = self._tokens.pop()[0][1:].rpartition("/")
            return _regex(f"(?{flags}){pattern}" if flags else pattern)
        if self._tokens[-1]["string"]:
            return self._literal()
        return self._name()

    def _literal(self) -> Item:
        ignores_case = self._tokens[-1][0].endswith("i")
        text = self._string()
        if self._takes(".."):
            last = self._string()
            if len(text) != 1 or len(last) != 1 or text > last:
                raise ValueError(f"the grammar's range from {text!r:.50} to {last!r:.50} is not valid")
            return Item("characters", ((ord(text), ord(last)),))
        if ignores_case:
            return _regex("(?i)" + "".join(rf"\x{{{ord(character):x}}}" for character in text))
        characters = tuple(Item("characters", each_of(character)) for character in text)
        return Item("group", branches=(characters,))

    def _string(self) -> str:
        literal = self._tokens[-1]["string"]
        if not literal:
            raise self._unexpected()
        as_json = _BYTE_ESCAPE.sub(lambda escape: rf"\u00{escape[1]}" if escape[1] else escape[0], literal)
        try:
            text = json.loads(as_json.removesuffix("i"), strict=False)
        except ValueError as error:
            raise self._unexpected() from error
        self._tokens.pop()
        return text

    def _name(self) -> str:
        if not self._tokens[-1]["name"]:
            raise self._unexpected()
        return self._tokens.pop()[0]

    def _takes(self, text: str) -> bool:
        """Take the next token if it is `text`, and return whether it was."""
        is_next = self._tokens[-1][0] == text
        if is_next:
            self._tokens.pop()
        return is_next

    def _expect(self, text: str) -> None:
        if not self._takes(text):
            raise self._unexpected()

    def _unexpected(self) -> ValueError:
        token = self._tokens[-1]
        line = self._text.count("\n", 0, token.start()) + 1
        return ValueError(f"{token[0]!r:.50} is not supported where it stands, in line {line} of the grammar")


def _common(name: str) -> Item:
    if name not in _COMMON:
        raise ValueError(f"the grammar imports {name:.100}, which `common` does not have")
    return parse_pattern(_COMMON[name])


def _regex(pattern: str) -> Item:
    try:
        item = parse_pattern(pattern)
    except UnsupportedPattern as error:
        raise ValueError(f"the grammar's regex /{pattern:.100}/ is not supported: {error}") from error
    if item.has_assertion:
        raise ValueError(f"the grammar's regex /{pattern:.100}/ has an anchor or a look-around")
    return item
