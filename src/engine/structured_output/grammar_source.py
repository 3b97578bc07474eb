"""Writes the text that llguidance compiles, for a value of `structured_outputs` or for an outer grammar."""

import json
from typing import Any, NamedTuple

import msgspec
from llguidance import grammar_from

from despina.engine.schemas.reader import SchemaReader
from despina.engine.schemas.variant import Schema
from despina.engine.structured_output.joint_matcher import CHECKED, FindFault
from despina.engine.structured_output.json_grammar import WHITESPACE, JsonWriter
from despina.engine.structured_output.lark import Rules, SpecialTokens, quoted
from despina.engine.structured_output.outer_grammar import ANSWER, OuterGrammar
from despina.engine.structured_output.params import StructuredOutputs
from despina.engine.structured_output.unenforced import Unenforced

_MAX_SHARES = 8  # grammars that are followed at once; each adds to the time of a bitmask


class Grammars(NamedTuple):
    """The grammars that an output must all follow, and a check of its finished JSON if one is needed."""

    texts: list[str]
    find_fault: FindFault | None


class _Source(NamedTuple):
    """The grammar for one share. `Rules.tracked` explains shares."""

    text: str
    num_shares: int = 1
    find_fault: FindFault | None = None


def write_grammars(wanted: StructuredOutputs | OuterGrammar, specials: SpecialTokens) -> Grammars:
    """Write the first share's grammar, which shows how many shares are needed, and then the others'."""
    first = _source(wanted, specials, share=0)
    texts = [first.text]
    for share in range(1, min(first.num_shares, _MAX_SHARES)):
        texts.append(_source(wanted, specials, share).text)
    return Grammars(texts, first.find_fault)


def _source(wanted: StructuredOutputs | OuterGrammar, specials: SpecialTokens, share: int) -> _Source:
    rules = Rules(specials, share)
    if isinstance(wanted, StructuredOutputs):
        return _answer_source(wanted, rules)

    grammars = [{"name": "reply", "lark_grammar": wanted.write(rules)}]
    answer = _Source("")
    if wanted.answer:
        answer = _answer_source(wanted.answer, Rules(specials, share))
        first, *others = _as_grammar_list(answer.text)
        grammars.append(first | {"name": ANSWER})
        grammars += others
    text = json.dumps({"grammars": grammars})
    num_shares = max(rules.num_shares, answer.num_shares)
    return _Source(text, num_shares, answer.find_fault)


def _as_grammar_list(text: str) -> list[dict[str, Any]]:
    """Return the grammars in `text`, which is either Lark or llguidance's JSON list of grammars."""
    if text.startswith("{"):
        return json.loads(text)["grammars"]
    return [{"lark_grammar": text}]


def _answer_source(wanted: StructuredOutputs, rules: Rules) -> _Source:
    if wanted.regex is not None:
        return _Source(grammar_from("regex", wanted.regex))
    if wanted.choice is not None:
        return _Source(grammar_from("lark", _choice_grammar(wanted.choice)))
    if wanted.grammar is not None:
        return _Source(grammar_from("grammar", wanted.grammar))
    return _json_source(wanted, rules)


def _choice_grammar(choices: list[str]) -> str:
    """Make the choices one terminal. As rules they compile ten times slower, and over 2,000 fail."""
    words = " | ".join(quoted(choice) for choice in choices if choice)
    if not words:
        return 'start: ""'
    start = "CHOICE?" if "" in choices else "CHOICE"
    return f"start: {start}\nCHOICE: {words}"


def _json_source(wanted: StructuredOutputs, rules: Rules) -> _Source:
    schema = _schema(wanted)
    if "x-guidance" in schema:
        raise ValueError(
            "`x-guidance` is not supported; use `whitespace_pattern` or `disable_any_whitespace`"
        )
    whitespace = None
    if not wanted.disable_any_whitespace:
        whitespace = wanted.whitespace_pattern or WHITESPACE
    reader = SchemaReader(schema, wanted.disable_additional_properties)
    unenforced = Unenforced(reader, wanted.strict)
    writer = JsonWriter(rules, reader, unenforced, whitespace)
    start = writer.value([schema])
    if start is None:
        raise writer.no_value()
    if not unenforced.keywords:
        return _Source(rules.as_grammar(start), rules.num_shares)

    # The keywords that the grammar cannot enforce are checked on the finished text, which it captures.
    from despina.engine.structured_output.final_check import FinalCheck  # jsonschema is slow to import

    start = rules.add(start, options=f'[capture="{CHECKED}"]')
    find_fault = None
    if rules.share == 0:
        find_fault = FinalCheck(schema).find_fault
    return _Source(rules.as_grammar(start), rules.num_shares, find_fault)


def _schema(wanted: StructuredOutputs) -> Schema:
    if wanted.json is None:  # `json_object`
        return {"type": "object"}
    if not isinstance(wanted.json, str):
        return wanted.json
    try:
        return msgspec.json.decode(wanted.json, type=dict)
    except RecursionError as error:
        raise ValueError("its JSON is nested too deeply") from error
