"""Writes the Lark grammar of a chat reply: a free thought, and then text, a structured answer or calls."""

from despina.engine.chat.argument_grammar import write_arguments
from despina.engine.chat.formats import CALL_FORMATS, PLAIN_CALLS, THOUGHT_FORMATS, CallFormat
from despina.engine.chat.tools import Function
from despina.engine.structured_output.lark import MARKER, Rules, either, quoted
from despina.engine.structured_output.params import ReplyGrammar

ANSWER = "answer"  # the name of the grammar for `structured_outputs`, beside this one


def _define_free_text(rules: Rules, markers: list[str]) -> None:
    """Define `free`: text with any special token that neither ends it nor starts one of `markers`."""
    ids = rules.specials.ids
    reserved = {ids.get(first) for text in markers for first in MARKER.findall(text)[:1]}
    others = ",".join(map(str, sorted(set(ids.values()) - reserved - rules.specials.end_ids)))
    rules.lines.append("free: TEXT" + f" (<[{others}]> TEXT)*" * bool(others))


def _text(wanted: ReplyGrammar, form: CallFormat, rules: Rules) -> str:
    if wanted.answer:
        return f"@{ANSWER}"
    if wanted.functions:
        return rules.fill(form.text) or "free"
    if form.trigger in ("", *rules.specials.ids):
        return "free"
    return rules.add(f"TEXT & ~(TEXT {quoted(form.trigger)} TEXT)", "WITHOUT_CALLS")


def _call(function: Function, form: CallFormat, rules: Rules) -> str:
    name = quoted(function.name)
    arguments = write_arguments(rules, form, function)
    return rules.fill(form.call, NAME=name, QUOTED_NAME=quoted(name), ARGUMENTS=arguments)


def _calls(wanted: ReplyGrammar, form: CallFormat, rules: Rules) -> str:
    options = [_call(one, form, rules) for one in wanted.functions.values()]
    call = rules.add(either(options))
    lead = ""
    if form.trigger:
        follows_text = not (wanted.is_required or wanted.answer)
        lead = rules.until("free", form.trigger) if follows_text else f"SPACE? {rules.literal(form.trigger)}"
    more = f"({rules.fill(form.separator)} {call})*" if form.separator and wanted.is_parallel else ""
    return f"{lead} {rules.fill(form.begin)} {call} {more} {rules.fill(form.end)}"


def write_reply(wanted: ReplyGrammar, rules: Rules) -> str:
    form = CALL_FORMATS[wanted.call_format or PLAIN_CALLS]
    thought = THOUGHT_FORMATS.get(wanted.thought_format or "")
    markers = [thought.open, thought.close] if thought else []
    _define_free_text(rules, [*markers, form.trigger * bool(wanted.call_format)])
    thought = thought if wanted.stage != "answer" else None
    text = f"{rules.literal(thought.answer_open if thought else '')} {_text(wanted, form, rules)}"
    start = either(
        [text] * (not wanted.is_required) + ([_calls(wanted, form, rules)] if wanted.functions else [])
    )
    if thought:
        thinking = f"{rules.until('free', thought.close)} {rules.literal(thought.after) or 'SPACE?'}"
        opened = f"(SPACE? {rules.literal(thought.open)} {thinking})?"
        start = f"{thinking if wanted.stage == 'thought' else opened} {start}"
    return rules.as_grammar(start)
