"""Writes what llguidance compiles for a value of `structured_outputs`, or for a chat reply."""

import json
from collections.abc import Callable
from typing import NamedTuple

import msgspec
from llguidance import grammar_from

from despina.engine.chat.reply_grammar import ANSWER, write_reply
from despina.engine.schemas.reader import SchemaReader
from despina.engine.schemas.variant import Schema
from despina.engine.structured_output.joint_matcher import CHECKED
from despina.engine.structured_output.json_grammar import WHITESPACE, JsonWriter
from despina.engine.structured_output.lark import Rules, SpecialTokens, quoted
from despina.engine.structured_output.params import ReplyGrammar, StructuredOutputs
from despina.engine.structured_output.unenforced import Unenforced

_MAX_SHARES = 8  # grammars that are followed at once; each adds to the time of a bitmask

_FindFault = Callable[[bytes], str] | None


class _Source(NamedTuple):
    text: str
    num_shares: int = 1
    find_fault: _FindFault = None


def _choice_grammar(choices: list[str]) -> str:
    """Make the choices one terminal. As rules they compile ten times slower, and over 2,000 fail."""
    words = " | ".join(quoted(choice) for choice in choices if choice)
    if not words:
        return 'start: ""'
    return f"start: CHOICE{'?' if '' in choices else ''}\nCHOICE: {words}"


def _schema(wanted: StructuredOutputs) -> Schema:
    if not isinstance(wanted.json, str):
        return {"type": "object"} if wanted.json is None else wanted.json
    try:
        return msgspec.json.decode(wanted.json, type=dict)
    except RecursionError as error:
        raise ValueError("its JSON is nested too deeply") from error


def _json_source(wanted: StructuredOutputs, rules: Rules) -> _Source:
    schema = _schema(wanted)
    if "x-guidance" in schema:
        raise ValueError(
            "`x-guidance` is not supported; use `whitespace_pattern` or `disable_any_whitespace`"
        )
    reader = SchemaReader(schema, wanted.disable_additional_properties)
    unenforced = Unenforced(reader, wanted.strict)
    whitespace = None if wanted.disable_any_whitespace else wanted.whitespace_pattern or WHITESPACE
    writer = JsonWriter(rules, reader, unenforced, whitespace)
    if (start := writer.value([schema])) is None:
        raise writer.no_value()
    if not unenforced.keywords:
        return _Source(rules.as_grammar(start), rules.num_shares)
    from despina.engine.structured_output.final_check import FinalCheck  # jsonschema is slow to import

    start = rules.add(start, options=f'[capture="{CHECKED}"]')
    find_fault = FinalCheck(schema).find_fault if rules.share == 0 else None
    return _Source(rules.as_grammar(start), rules.num_shares, find_fault)


def _answer_source(wanted: StructuredOutputs, rules: Rules) -> _Source:
    if wanted.regex is not None:
        return _Source(grammar_from("regex", wanted.regex))
    if wanted.choice is not None:
        return _Source(grammar_from("lark", _choice_grammar(wanted.choice)))
    if wanted.grammar is not None:
        return _Source(grammar_from("grammar", wanted.grammar))
    return _json_source(wanted, rules)


def _source(wanted: StructuredOutputs | ReplyGrammar, specials: SpecialTokens, share: int) -> _Source:
    rules = Rules(specials, share)
    if isinstance(wanted, StructuredOutputs):
        return _answer_source(wanted, rules)
    grammars = [{"name": "reply", "lark_grammar": write_reply(wanted, rules)}]
    answer = _Source("")
    if wanted.answer:
        answer = _answer_source(wanted.answer, Rules(specials, share))
        is_list = answer.text.startswith("{")
        first, *others = json.loads(answer.text)["grammars"] if is_list else [{"lark_grammar": answer.text}]
        grammars += [first | {"name": ANSWER}, *others]
    return _Source(
        json.dumps({"grammars": grammars}), max(rules.num_shares, answer.num_shares), answer.find_fault
    )


def write_grammars(
    wanted: StructuredOutputs | ReplyGrammar, specials: SpecialTokens
) -> tuple[list[str], _FindFault]:
    """Return the grammars that an output must all follow, and a check of its JSON if one is needed."""
    first = _source(wanted, specials, 0)
    others = [_source(wanted, specials, share) for share in range(1, min(first.num_shares, _MAX_SHARES))]
    return [one.text for one in (first, *others)], first.find_fault
