"""Collects the rules of a grammar in llguidance's Lark, where special tokens are matched by id."""

import json
import re
from collections.abc import Collection

from llguidance import LLTokenizer

_RULE_PART = re.compile(r'"(?:\\.|[^"\\])*"|/(?:\\.|[^/\\])*/|QUOTED_NAME|NAME|KEY|ARGUMENTS')
NOTHING = r"/[^\s\S]/"
MARKER = re.compile(r"(<[^<>]+>|\[[A-Z_/]+\])")


class SpecialTokens:
    """The tokens that llguidance matches only by id."""

    def __init__(self, tokenizer: LLTokenizer, tokenizer_json: str, end_token_ids: Collection[int]) -> None:
        added = json.loads(tokenizer_json)["added_tokens"]
        self.ids = {one["content"]: one["id"] for one in added if tokenizer.is_special_token(one["id"])}
        self.end_ids = frozenset(end_token_ids)


def quoted(text: str) -> str:
    """Return Lark's literal for `text`. It is JSON's, but for the character that Lark takes only escaped."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def either(options: list[str]) -> str:
    if not options:
        raise ValueError("the schema allows no value")
    return f"({' | '.join(options)})"


def repeated(part: str, least: int, most: int | None) -> str:
    if most == 0:
        return '""'
    return f"{part}{{{least},{'' if most is None else most}}}"


class Rules:
    def __init__(self, specials: SpecialTokens, share: int = 0) -> None:
        self.specials = specials
        self.share = share
        self.num_shares = 1
        self.lines = ["TEXT: /(?s:.*)/", r"SPACE: /[ \n]{1,4}/"]
        self._names: dict[tuple[str, str], str] = {}

    def add(self, body: str, kind: str = "rule", options: str = "") -> str:
        """Define `body` once, and return its name. A `kind` in capitals makes it a terminal."""
        if (name := self._names.get(key := (body, kind + options))) is None:
            name = self._names[key] = f"{kind}{len(self.lines)}"
            self.lines.append(f"{name}{options}: {body}")
        return name

    def literal(self, text: str) -> str:
        ids = self.specials.ids
        parts = [""]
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
        return self.add(f"{'TEXT' if body == 'free' else body} {quoted(close)}", options="[lazy]")

    def tracked(self, num_keys: int, num_bits: int) -> range:
        """Return which of an object's optional keys this grammar keeps from coming twice.

        An object with more keys than bits needs several grammars at once, each for its own `share` of them.
        """
        num_shares = max(-(-num_keys // num_bits), 1)
        self.num_shares = max(self.num_shares, num_shares)
        start = self.share % num_shares * num_bits
        return range(start, start + num_bits)

    def as_grammar(self, start: str) -> str:
        return "\n".join(["%llguidance {}", f"start: {start}", *self.lines])
