"""A custom tool, whose input is free text. To the model, it is a function with one string argument."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from despina.engine.schemas.variant import GRAMMAR, Schema

INPUT_KEY = "input"
ToolName = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_.-]{1,128}\Z")]
_SYNTAX_NAMES = {"lark": "Lark grammar", "regex": "regular expression"}


class _Grammar(msgspec.Struct):
    syntax: Literal["lark", "regex"]
    definition: str


class _TextFormat(msgspec.Struct, tag="text"):
    pass


class _GrammarFormat(msgspec.Struct, tag="grammar"):
    grammar: _Grammar


class CustomTool(msgspec.Struct):
    """A custom tool as the client sent it."""

    name: ToolName
    description: str | None = None
    format: _TextFormat | _GrammarFormat | None = None

    @property
    def schema(self) -> Schema:
        """The schema that holds the function's calls."""
        if not isinstance(self.format, _GrammarFormat):
            return _arguments()
        return _arguments(**{GRAMMAR: msgspec.structs.asdict(self.format.grammar)})

    @property
    def shown_schema(self) -> Schema:
        """The schema that the model reads in its prompt."""
        description = "The tool's input, as plain text."
        if isinstance(self.format, _GrammarFormat):
            grammar = self.format.grammar
            description += f" It must match this {_SYNTAX_NAMES[grammar.syntax]}:\n{grammar.definition}"
        return _arguments(description=description)


def _arguments(**keywords: object) -> Schema:
    text = {"type": "string"} | keywords
    return {"type": "object", "properties": {INPUT_KEY: text}, "required": [INPUT_KEY]}
