"""Writes the rule for a call's arguments from its tool's schema: as JSON, as tags, or as Gemma 4 does.

The arguments may come in any order. In a fixed one, a model that skips an optional key could not go back.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from llguidance import LLMatcher, regex_to_lark

from despina.engine.chat.formats import CallFormat
from despina.engine.chat.tools import GEMMA_KEY, Function, Schema, constants, types_of, variants
from despina.engine.structured_output.json_schema import WHITESPACE, prepare_schema
from despina.engine.structured_output.lark import Rules, either, quoted

_KEYS = {"json": r'/[^"\\\x00-\x1f]+/', "tags": r"/[^<>\n]+/", "gemma": f"/{GEMMA_KEY}/"}
_BLANK = f"/{WHITESPACE}/?"
_PYTHON_WORDS = {"boolean": ['"True"', '"False"'], "null": ['"None"']}  # as Qwen3-Coder's template has them
_ANCHOR = re.compile(r"(?<![\\[])\^|(?<!\\)\$")


def _is_supported(pattern: str) -> bool:
    return not LLMatcher.validate_grammar(
        LLMatcher.grammar_from_json_schema({"type": "string", "pattern": pattern})
    )


def _bare_string(schema: Schema) -> str:
    """Return the terminal for a string without quotes or escapes."""
    lengths = (
        f"{{{int(schema.get('minLength', 0))},{int(schema['maxLength']) if 'maxLength' in schema else ''}}}"
    )
    any_text = "TEXT" if lengths == "{0,}" else f"/(?s:.{lengths})/"
    pattern = schema.get("pattern", "")
    has_start, has_end = pattern.startswith("^"), pattern.endswith("$") and not pattern.endswith(r"\$")
    inner = pattern[has_start : len(pattern) - has_end].replace("$|^", "|")
    if not inner or _ANCHOR.search(inner) or ("|" in inner and has_start != has_end):
        return any_text  # Lark has no anchors
    before, after = "(?s:.*)" * (not has_start), "(?s:.*)" * (not has_end)
    return f"({any_text} & /{before}(?:{regex_to_lark(inner, 'dw')}){after}/)"


class ArgumentWriter:
    def __init__(self, rules: Rules, form: CallFormat, function: Function) -> None:
        self._rules, self._form, self._quote = rules, form, rules.literal(form.value_close)
        self._root = prepare_schema(function.schema, False, None if function.strict else _is_supported)
        self._gemma_rules: dict[int, tuple[str, Any]] = {}  # by the id of a schema, which is kept alive

    def write(self) -> str:
        options = []
        for one in variants(self._root, self._root):
            one = {"additionalProperties": "properties" not in one} | one
            if self._form.arguments == "tags":
                options.append(self._members(one, self._tag, ""))
            elif self._form.arguments == "gemma":
                options += self._gemma_options(one | {"type": "object"})
            else:
                members = self._members(one, self._json_member, f'"," {_BLANK}')
                options.append(f'"{{" {_BLANK} {members} {_BLANK} "}}"')
        return self._rules.add(either(options))

    def _members(self, schema: Schema, write: Callable[[str, Any], str], separator: str) -> str:
        """Return a rule for an object's members. `write` makes one from its key's terminal and its schema."""
        properties = dict.fromkeys(schema.get("required", ()), True) | schema.get("properties", {})
        members = {
            key: self._rules.add(write(self._key(key), one))
            for key, one in properties.items()
            if one is not False
        }
        required, other = [members.pop(key) for key in dict.fromkeys(schema.get("required", ()))], None
        if (extra := schema.get("additionalProperties", True)) is not False:
            key = _KEYS[self._form.arguments] + (
                f" & ~{either(list(map(quoted, properties)))}" if properties else ""
            )
            other = self._rules.add(write(self._rules.add(key, "KEY"), extra))
        return self._rules.any_order(required, list(members.values()), other, separator)

    def _key(self, key: str) -> str:
        if self._form.arguments == "gemma" and not re.fullmatch(GEMMA_KEY, key):
            return f"{self._quote} {quoted(key)} {self._quote}"
        return quoted(quoted(key)[1:-1] if self._form.arguments == "json" else key)

    def _json_member(self, key: str, schema: Any) -> str:
        return f'"\\"" {key} "\\":" {_BLANK} {self._json(schema if isinstance(schema, dict) else {})}'

    def _json(self, schema: Schema) -> str:
        schema = {key: value for key, value in schema.items() if key not in ("description", "title")}
        schema["x-guidance"] = {"whitespace_pattern": WHITESPACE, "lenient": True}
        if '"$ref": "#' in (text := json.dumps(schema)):  # a part takes the whole along
            whole = {key: value for key, value in self._root.items() if key != "$id"}
            text = json.dumps(schema | {"$defs": {"root": whole}}).replace(
                '"$ref": "#', '"$ref": "#/$defs/root'
            )
        return self._rules.add(f"%json {text}")

    def _tag(self, key: str, schema: Any) -> str:
        """Return a rule for one argument between tags: bare text if it may be a string, and else JSON."""
        form, rules, texts, others = self._form, self._rules, [], []
        for one in variants(schema, self._root):
            if (values := constants(one)) is not None:
                others += [quoted(value if isinstance(value, str) else quoted(value)) for value in values]
            elif "string" in types_of(one):
                texts.append(_bare_string(one))
            else:
                others.append(self._json(one))
            if values is None or None in values:
                others += [word for kind in types_of(one) for word in _PYTHON_WORDS.get(kind, ())]
        options = [rules.until(rules.add(either(texts), "VALUE"), form.value_close)] if texts else []
        if others and "TEXT" not in texts:
            options.append(f"{either(others)} " + '"\\n"? ' * form.value_open.endswith('\\n"') + self._quote)
        return f'{rules.fill(form.value_open, KEY=key)} {either(options)} "\\n"?'

    def _gemma(self, schema: Any) -> str:
        """Return a rule for Gemma 4's JSON, whose keys are bare, and whose quote is a token."""
        key = id(schema) if schema not in (True, {}) else 0
        if key not in self._gemma_rules:
            at = len(lines := self._rules.lines)
            lines.append("")  # a schema may refer to itself, so the name comes first
            self._gemma_rules[key] = f"value{at}", schema
            options = [rule for one in variants(schema, self._root) for rule in self._gemma_options(one)]
            lines[at] = f"value{at}: {either(options)}"
        return self._gemma_rules[key][0]

    def _gemma_options(self, schema: Schema) -> list[str]:
        quote, options = self._quote, []
        if (values := constants(schema)) is not None:
            return [
                f"{quote} {quoted(one)} {quote}" if isinstance(one, str) else quoted(quoted(one))
                for one in values
            ]
        for kind in types_of(schema):
            if kind == "string":
                text = self._rules.add(_bare_string(schema), "VALUE")
                options.append(f"{quote} {self._rules.until(text, self._form.value_close)}")
            elif kind == "array":
                item = self._gemma(schema.get("items", True))
                least, most = schema.get("minItems", 0), schema.get("maxItems")
                further = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
                items = item + f' ("," {item}){further}' * (most != 1)
                options.append('"[" "]"' if most == 0 else f'"[" ({items}){"?" * (not least)} "]"')
            elif kind == "object":
                schema = {"additionalProperties": not schema.get("properties")} | schema
                members = self._members(schema, lambda key, one: f'{key} ":" {self._gemma(one)}', '","')
                options.append(f'"{{" {members} "}}"')
            else:
                options.append(self._json(schema | {"type": kind}))
        return options
