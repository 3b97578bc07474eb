"""Collects the rules of a grammar in llguidance's Lark, where special tokens are matched by id."""

import json
import re
from collections.abc import Collection

from llguidance import LLTokenizer

_RULE_PART = re.compile(r'"(?:\\.|[^"\\])*"|/(?:\\.|[^/\\])*/|NAME|KEY|ARGUMENTS')
MARKER = re.compile(r"(<[^<>]+>|\[[A-Z_/]+\])")


class SpecialTokens:
    """The tokens that llguidance matches only by id."""

    def __init__(self, tokenizer: LLTokenizer, tokenizer_json: str, end_token_ids: Collection[int]) -> None:
        added = json.loads(tokenizer_json)["added_tokens"]
        self.ids = {one["content"]: one["id"] for one in added if tokenizer.is_special_token(one["id"])}
        self.end_ids = frozenset(end_token_ids)


def quoted(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def either(options: list[str]) -> str:
    if not options:
        raise ValueError("a part of the schema allows no value")
    return f"({' | '.join(options)})"


class Rules:
    def __init__(self, specials: SpecialTokens) -> None:
        self.specials = specials
        self.lines = ["TEXT: /(?s:.*)/", r"SPACE: /[ \n]{1,4}/"]
        self._names: dict[tuple[str, str], str] = {}

    def add(self, body: str, kind: str = "rule", options: str = "") -> str:
        """Define `body` once, and return its name. A `kind` in capitals makes it a terminal."""
        if (name := self._names.get(key := (body, kind + options))) is None:
            name = self._names[key] = f"{kind}{len(self.lines)}"
            self.lines.append(f"{name}{options}: {body}")
        return name

    def literal(self, text: str) -> str:
        ids, parts = self.specials.ids, [""]
        for part in MARKER.split(text):
            if part in ids:
                parts += [part, ""]
            else:
                parts[-1] += part
        return " ".join(f"<[{ids[one]}]>" if one in ids else quoted(one) for one in parts if one)

    def fill(self, rule: str, **values: str) -> str:
        """Return one of a format's rules, with its special tokens as ids and with `values` for its names."""

        def replace(match: re.Match[str]) -> str:
            part = match[0]
            return f"({self.literal(json.loads(part))})" if part[0] == '"' else values.get(part, part)

        return _RULE_PART.sub(replace, rule.replace("\n", " "))

    def until(self, body: str, close: str) -> str:
        """Return a rule for `body`, a terminal or `free`, up to the first `close` and with it."""
        if close in self.specials.ids:
            return f"{body} {self.literal(close)}"
        return self.add(f'{"TEXT" if body == "free" else body} "\\n"? {quoted(close)}', options="[lazy]")

    def any_order(self, required: list[str], optional: list[str], other: str | None, separator: str) -> str:
        """Return a rule for members in any order, each once, with any number of the `other` among them.

        The rule's parameter has a bit for each of the first 64 members, set once that one is written.
        """
        name, members = f"members{len(self.lines)}", [*required, *optional]
        tracked, repeatable = members[:64], members[64:] + ([other] if other else [])
        count = min(len(required), 64)
        rest = [
            f"{separator} {one} {name}::set_bit({at}) %if bit_clear({at})" for at, one in enumerate(tracked)
        ]
        rest += [f"{separator} {one} {name}::_" for one in repeatable]
        rest.append('""' + f" %if is_ones([0:{count}])" * bool(count))
        first = [f"{one} {name}::{1 << at:#x}" for at, one in enumerate(tracked)]
        first += [f"{one} {name}::0x0" for one in repeatable]
        if not tracked:
            return self.add(f"({other} ({separator} {other})*)?" if other else '""')
        self.lines.append(f"{name}::_ : {' | '.join(rest)}")
        return self.add(" | ".join(first + ['""'] * (not required)))
