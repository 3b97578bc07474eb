"""Collects the rules of a grammar in llguidance's Lark, where special tokens are matched by id.

In Lark, a name in capitals is a terminal, which the lexer matches as one regular expression. Terminals can
be intersected with `&` and negated with `~`. Any other name is a rule, which may be recursive.
"""

import json
import math
import re
from collections.abc import Collection
from functools import cached_property
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llguidance import LLTokenizer

NOTHING = r"/[^\s\S]/"  # matches no text at all
EMPTY = '""'  # matches the empty text
# In a format's rule: a quoted string, a regex, or a name to fill in.
_RULE_PART = re.compile(r'"(?:\\.|[^"\\])*"|/(?:\\.|[^/\\])*/|QUOTED_NAME|NAME|KEY|ARGUMENTS')


class SpecialTokens:
    """The tokens that llguidance matches only by id."""

    def __init__(self, tokenizer: "LLTokenizer", tokenizer_json: str, end_token_ids: Collection[int]) -> None:
        self.ids: dict[str, int] = {}
        for token in json.loads(tokenizer_json)["added_tokens"]:
            if tokenizer.is_special_token(token["id"]):
                self.ids[token["content"]] = token["id"]
        self.end_ids = frozenset(end_token_ids)

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        """Matches the text of any of these tokens, as its only group."""
        longest_first = sorted(self.ids, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def quoted(text: str) -> str:
    """Return Lark's literal for `text`. That is JSON's, except that Lark takes DEL only as an escape."""
    literal = json.dumps(text, ensure_ascii=False)
    return literal.replace("\x7f", r"\u007f")


def either(options: list[str]) -> str:
    """Return an expression that matches any of `options`."""
    if not options:
        raise ValueError("the schema allows no value")
    return f"({' | '.join(options)})"


def repeated(part: str, least: int, most: int | None) -> str:
    """Return an expression that matches `part` from `least` to `most` times. None is no limit."""
    if most == 0:
        return EMPTY
    if most is None:
        return f"{part}{{{least},}}"
    return f"{part}{{{least},{most}}}"


class Rules:
    """The definitions of one grammar, as they are written. `tracked` explains `share`."""

    def __init__(self, specials: SpecialTokens, share: int = 0) -> None:
        self.specials = specials
        self.share = share
        self.num_shares = 1
        self.lines = ["TEXT: /(?s:.*)/", r"SPACE: /[ \n]{1,4}/"]
        self.text_rules: set[str] = set()  # the insides of strings that are rules, and so fit in no terminal
        self._names: dict[tuple[str, str], str] = {}

    def add(self, body: str, kind: str = "rule", options: str = "") -> str:
        """Define `body` once, and return its name. A `kind` in capitals makes it a terminal."""
        key = (body, kind + options)
        if key not in self._names:
            name = f"{kind}{len(self.lines)}"
            self._names[key] = name
            self.lines.append(f"{name}{options}: {body}")
        return self._names[key]

    def literal(self, text: str) -> str:
        """Return an expression for exactly `text`, with the special tokens in it as ids."""
        expressions = []
        plain = ""  # the text since the last special token
        for piece in self.specials.pattern.split(text):
            if piece not in self.specials.ids:
                plain += piece
                continue
            if plain:
                expressions.append(quoted(plain))
                plain = ""
            expressions.append(f"<[{self.specials.ids[piece]}]>")
        if plain:
            expressions.append(quoted(plain))
        return " ".join(expressions)

    def fill(self, rule: str, **values: str) -> str:
        """Return one of a format's rules, with its special tokens as ids and with `values` for its names."""

        def replace(match: re.Match[str]) -> str:
            part = match[0]
            if part.startswith('"'):
                return f"({self.literal(json.loads(part))})"
            return values.get(part, part)

        return _RULE_PART.sub(replace, rule.replace("\n", " "))

    def until(self, body: str, close: str) -> str:
        """Return a rule for `body`, which is a terminal or a text rule, followed by the first `close`."""
        special = self.specials.pattern.search(close)
        if body in self.text_rules:  # whose terminals are single characters, which a longer one would beat
            end = special.start() if special else len(close)
            return " ".join([body, *map(quoted, close[:end]), self.literal(close[end:])])
        if not special:  # a lazy rule ends at its first match, but may hold only terminals
            if body != "TEXT":  # it might match only with `close` in its middle, where a reader would stop
                body = self.add(f"{body} & ~(TEXT {quoted(close)} TEXT)", "UNTIL")
            return self.add(f"{body} {quoted(close)}", options="[lazy]")
        if special.start():  # the lexer would take the text before that token for a part of the body
            body = self.add(f"{body} {quoted(close[: special.start()])}", "UNTIL")
        return f"{body} {self.literal(close[special.start() :])}"

    def tracked(self, num_keys: int, num_bits: int) -> range:
        """Return which of an object's optional keys this grammar keeps from coming twice.

        A grammar has `num_bits` for remembering keys. If an object has more keys than that, the whole grammar
        is written several times, each time tracking another share of the keys, and the output follows all.
        """
        num_shares = max(math.ceil(num_keys / num_bits), 1)
        self.num_shares = max(self.num_shares, num_shares)
        start = (self.share % num_shares) * num_bits
        return range(start, start + num_bits)

    def as_grammar(self, start: str) -> str:
        return "\n".join(["%llguidance {}", f"start: {start}", *self.lines])
