"""Writes the Lark grammar of a chat reply: a free thought, and then text, a structured answer or calls."""

import json
import re
from collections.abc import Collection
from typing import Any

from llguidance import LLTokenizer, regex_to_lark

from despina.engine.chat.formats import CALL_FORMATS, PLAIN_CALLS, THOUGHT_FORMATS
from despina.engine.chat.tools import Function, Schema, constants, types_of, variants
from despina.engine.structured_output.json_schema import WHITESPACE, prepare_schema
from despina.engine.structured_output.params import ReplyGrammar

ANSWER = "answer"  # the name of the grammar for `structured_outputs`, beside this one
_RULE_PART = re.compile(r'"(?:\\.|[^"\\])*"|/(?:\\.|[^/\\])*/|NAME|KEY|ARGUMENTS')
_MARKER = re.compile(r"(<[^<>]+>|\[[A-Z_/]+\])")
_ANY_KEY = r"/\w+/"
_NOTHING = '""'


class SpecialTokens:
    """The tokens that llguidance matches only by id. Any but an end token may stand in free text."""

    def __init__(self, tokenizer: LLTokenizer, tokenizer_json: str, end_token_ids: Collection[int]) -> None:
        added = json.loads(tokenizer_json)["added_tokens"]
        self.ids = {one["content"]: one["id"] for one in added if tokenizer.is_special_token(one["id"])}
        self.end_ids = frozenset(end_token_ids)


def _either(options: list[str]) -> str:
    if not options:
        raise ValueError("a part of the schema allows no value")
    return f"({' | '.join(options)})"


def _string_terminal(schema: Schema) -> str:
    lengths = (
        f"{{{int(schema.get('minLength', 0))},{int(schema['maxLength']) if 'maxLength' in schema else ''}}}"
    )
    if (pattern := schema.get("pattern")) is None:
        return "TEXT" if lengths == "{0,}" else f"/(?s:.{lengths})/"
    before, after = "(?s:.*)" * (not pattern.startswith("^")), "(?s:.*)" * (not pattern.endswith("$"))
    inner = regex_to_lark(pattern.removeprefix("^").removesuffix("$"), "dw")
    return f"(/(?s:.{lengths})/ & /{before}(?:{inner}){after}/)"


class LarkWriter:
    def __init__(self, wanted: ReplyGrammar, specials: SpecialTokens) -> None:
        self._wanted, self._specials = wanted, specials
        self._format = CALL_FORMATS[wanted.call_format or PLAIN_CALLS]
        self._rules = ["TEXT: /(?s:.*)/", r"SPACE: /[ \n]{1,4}/"]
        self._root: Schema = {}  # of the tool that is being written
        self._gemma_rules: dict[int, tuple[str, Any]] = {}  # by the id of a schema, which is kept alive

    def write(self) -> str:
        wanted, thought = self._wanted, THOUGHT_FORMATS.get(self._wanted.thought_format or "")
        markers = [
            self._format.trigger * bool(wanted.call_format),
            *([thought.open, thought.close] if thought else []),
        ]
        reserved = {self._specials.ids.get(one) for text in markers for one in _MARKER.findall(text)[:1]}
        others = sorted(set(self._specials.ids.values()) - reserved - self._specials.end_ids)
        self._rules.append("free: TEXT" + f" (<[{','.join(map(str, others))}]> TEXT)*" * bool(others))
        start = self._reply(thought.answer_open if thought and wanted.stage != "answer" else "")
        if thought and wanted.stage != "answer":
            thinking = self._until("free", thought.close)
            thinking += f" {self._literal(thought.after)}" if thought.after else " SPACE?"
            opened = f"(SPACE? {self._literal(thought.open)} {thinking})?"
            start = f"{thinking if wanted.stage == 'thought' else opened} {start}"
        return "\n".join(["%llguidance {}", f"start: {start}", *self._rules])

    def _reply(self, answer_open: str) -> str:
        wanted, form = self._wanted, self._format
        text = f"@{ANSWER}" if wanted.answer else self._fill(form.text * bool(wanted.functions)) or "free"
        if text == "free" and not wanted.functions and form.trigger not in ("", *self._specials.ids):
            text = self._terminal(f"TEXT & ~(TEXT {json.dumps(form.trigger)} TEXT)")  # `tool_choice` is none
        options = [] if wanted.is_required else [f"{self._literal(answer_open)} {text}"]
        if wanted.functions:
            call = self._rule(_either([self._call(function) for function in wanted.functions.values()]))
            more = f"({self._fill(form.separator)} {call})*" if form.separator and wanted.is_parallel else ""
            lead = f"SPACE? {self._literal(form.trigger)}" if form.trigger else ""
            if form.trigger and not (wanted.is_required or wanted.answer):
                lead = self._until("free", form.trigger)
            options.append(f"{lead} {self._fill(form.begin)} {call} {more} {self._fill(form.end)}")
        return _either(options)

    def _rule(self, body: str, options: str = "") -> str:
        self._rules.append(f"{(name := f'rule{len(self._rules)}')}{options}: {body}")
        return name

    def _terminal(self, body: str) -> str:
        self._rules.append(f"{(name := f'TERMINAL{len(self._rules)}')}: {body}")
        return name

    def _literal(self, text: str) -> str:
        ids, parts = self._specials.ids, [""]
        for part in _MARKER.split(text):
            if part in ids:
                parts += [part, ""]
            else:
                parts[-1] += part
        return " ".join(
            f"<[{ids[one]}]>" if one in ids else json.dumps(one, ensure_ascii=False) for one in parts if one
        )

    def _fill(self, rule: str, **values: str) -> str:
        """Return one of a format's rules, with its special tokens as ids and with `values` for its names."""

        def replace(match: re.Match[str]) -> str:
            return (
                f"({self._literal(json.loads(match[0]))})"
                if match[0][0] == '"'
                else values.get(match[0], match[0])
            )

        return _RULE_PART.sub(replace, rule.replace("\n", " "))

    def _until(self, body: str, close: str) -> str:
        """Return a rule for `body`, a terminal or `free`, up to the first `close` and with it."""
        if close in self._specials.ids:
            return f"{body} {self._literal(close)}"
        return self._rule(f'{"TEXT" if body == "free" else body} "\\n"? {json.dumps(close)}', "[lazy]")

    def _call(self, function: Function) -> str:
        self._root = root = prepare_schema(function.schema, True, drops_lookaround=not function.strict)
        write = {"json": self._json, "tags": self._tags, "gemma": self._gemma}[self._format.arguments]
        return self._fill(self._format.call, NAME=json.dumps(function.name), ARGUMENTS=write(root))

    def _json(self, schema: Schema) -> str:
        options = {"x-guidance": {"whitespace_pattern": WHITESPACE, "lenient": True}}
        text = json.dumps(schema | options)
        if schema is not self._root and '"$ref": "#' in text:  # a part takes the whole along
            whole = {key: value for key, value in self._root.items() if key != "$id"}
            text = json.dumps(schema | options | {"$defs": {"root": whole}})
            text = text.replace('"$ref": "#', '"$ref": "#/$defs/root')
        return self._rule(f"%json {text}")

    def _tags(self, schema: Schema) -> str:
        """Return a rule for the arguments as tags, each around bare text or JSON, in the schema's order."""
        options = []
        for one in variants(schema, self._root):
            members = [
                self._tag(json.dumps(key, ensure_ascii=False), value)
                + "?" * (key not in one.get("required", ()))
                for key, value in one.get("properties", {}).items()
                if value is not False
            ]
            if (extra := one.get("additionalProperties", True)) is not False:
                members.append(self._tag(_ANY_KEY, extra) + "*")
            options.append(" ".join(members) or _NOTHING)
        return self._rule(_either(options))

    def _tag(self, key: str, schema: Any) -> str:
        form, texts, others = self._format, [], []
        for one in variants(schema, self._root):
            if (values := constants(one)) is not None:
                bare = (value if isinstance(value, str) else json.dumps(value) for value in values)
                others += [json.dumps(text, ensure_ascii=False) for text in bare]
            elif "string" in (types := types_of(one)):
                texts.append(_string_terminal(one))
            else:  # Qwen3-Coder's template writes Python's booleans
                others += [self._json(one), *(['"True"', '"False"'] if "boolean" in types else [])]
        close = self._literal(form.value_close)
        options = [self._until(self._terminal(_either(texts)), form.value_close)] if texts else []
        if others and "TEXT" not in texts:
            options.append(f"{_either(others)} " + '"\\n"? ' * form.value_open.endswith('\\n"') + close)
        return self._rule(f'{self._fill(form.value_open, KEY=key)} {_either(options)} "\\n"?')

    def _gemma(self, schema: Any) -> str:
        """Return a rule for Gemma 4's JSON, whose keys are bare and sorted, and whose quote is a token."""
        key = id(schema) if schema not in (True, {}) else 0
        if key not in self._gemma_rules:
            self._gemma_rules[key] = (name := f"value{len(self._gemma_rules)}"), schema
            options = [rule for one in variants(schema, self._root) for rule in self._gemma_options(one)]
            self._rules.append(f"{name}: {_either(options)}")
        return self._gemma_rules[key][0]

    def _gemma_options(self, schema: Schema) -> list[str]:
        quote, options = self._literal(self._format.value_close), []
        if (values := constants(schema)) is not None:
            texts = (
                (isinstance(one, str), one if isinstance(one, str) else json.dumps(one)) for one in values
            )
            return [
                f"{quote * is_text} {json.dumps(text, ensure_ascii=False)} {quote * is_text}"
                for is_text, text in texts
            ]
        for kind in types_of(schema):
            if kind == "string":
                text = self._terminal(_string_terminal(schema))
                options.append(f"{quote} {self._until(text, self._format.value_close)}")
            elif kind == "array":
                item, least, most = (
                    self._gemma(schema.get("items", True)),
                    schema.get("minItems", 0),
                    schema.get("maxItems"),
                )
                further = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
                items = item + f' ("," {item}){further}' * (most != 1)
                options.append('"[" "]"' if most == 0 else f'"[" ({items}){"?" * (not least)} "]"')
            elif kind == "object":
                options.append(f'"{{" {self._gemma_members(schema)} "}}"')
            else:
                options.append(self._json(schema | {"type": kind}))
        return options

    def _gemma_members(self, schema: Schema) -> str:
        """Build from the last member: `first` starts at any optional one, and `rest` follows a member."""
        first = rest = _NOTHING
        if (extra := schema.get("additionalProperties", True)) is not False:
            member = self._rule(f'{_ANY_KEY} ":" {self._gemma(extra)}')
            rest = self._rule(f'("," {member})*')
            first = self._rule(f"({member} {rest})?")
        properties = {key: one for key, one in schema.get("properties", {}).items() if one is not False}
        for key in sorted(properties, key=str.lower, reverse=True):
            quote = "" if re.fullmatch(r"\w+", key) else self._literal(self._format.value_close)
            member = self._rule(
                f'{quote} {json.dumps(key, ensure_ascii=False)} {quote} ":" {self._gemma(properties[key])}'
            )
            is_optional = key not in schema.get("required", ())
            first = self._rule(f"{member} {rest}" + f" | {first}" * is_optional)
            rest = self._rule(f'("," {member}){"?" * is_optional} {rest}')
        return first
