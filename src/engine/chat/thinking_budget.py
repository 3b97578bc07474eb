"""Ends a model's thought once it has had its `thinking_token_budget`."""

import math
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from despina.engine.tokenization.tokenizer import Tokenizer

_MAX_BLANK_LENGTH = 4  # characters of white space, as a reply's grammar allows before a thought


class Marker(NamedTuple):
    """The tokens of a text that opens or closes a thought."""

    token_ids: tuple[int, ...]
    # For each of them, the tokens that may stand there. Plain text merges with its neighbours, as in ".</".
    variants: tuple[tuple[int, ...], ...]

    def ends_in(self, token_ids: np.ndarray) -> np.ndarray:
        """Return the position after each place where `token_ids` have this marker."""
        length = len(self.token_ids)
        starts = np.arange(len(token_ids) - length + 1)
        for offset, variants in enumerate(self.variants):
            starts = starts[np.isin(token_ids[starts + offset], variants)]
        return starts + length

    def next_token(self, token_ids: np.ndarray) -> int:
        """Return the token that begins this marker after `token_ids`, or goes on with it."""
        longest = min(len(self.token_ids) - 1, len(token_ids))
        for num_written in range(longest, 0, -1):
            pairs = zip(token_ids[-num_written:].tolist(), self.variants, strict=False)
            if all(token_id in variants for token_id, variants in pairs):
                return self.token_ids[num_written]
        return self.token_ids[0]


def marker_of(text: str, tokenizer: Tokenizer, source: Any) -> Marker:
    """Tokenise `text`. `source` is transformers' tokenizer."""
    token_ids = _tokens_inside_a_text(text, tokenizer)
    variants: list[tuple[int, ...]] = [(token_id,) for token_id in token_ids]
    spellings = tokenizer.spellings(token_ids)
    for index, has_edge in ((0, str.endswith), (-1, str.startswith)):
        if token_ids[index] not in tokenizer.control_ids:
            vocabulary = source.get_vocab().items()
            variants[index] = tuple(id_ for token, id_ in vocabulary if has_edge(token, spellings[index]))
    return Marker(tuple(token_ids), tuple(variants))


def _tokens_inside_a_text(text: str, tokenizer: Tokenizer) -> list[int]:
    """Tokenise `text` without the space that some tokenizers put at a text's start."""
    lead = tokenizer.encode("\n", add_special_tokens=False)
    token_ids = tokenizer.encode(f"\n{text}", add_special_tokens=False)
    if token_ids[: len(lead)] == lead:
        return token_ids[len(lead) :]
    return tokenizer.encode(text, add_special_tokens=False)  # its first token has taken in the line break


def blank_token_ids(tokenizer: Tokenizer) -> frozenset[int]:
    """Return the tokens of the white space that may come before a thought."""
    token_ids = set()
    for length in range(1, _MAX_BLANK_LENGTH + 1):
        for characters in product(" \n", repeat=length):
            token_ids.update(tokenizer.encode("".join(characters), add_special_tokens=False))
    return frozenset(token_ids)


@dataclass(frozen=True)
class ThinkingBudget:
    """The `LogitsRule` that forces a thought's closing marker after `num_tokens` of it."""

    num_tokens: int
    open: Marker
    close: Marker
    is_open: bool  # the prompt has opened the thought
    lead_ids: frozenset[int] | None = None  # if a thought must come first, the tokens that may precede it

    def apply(self, logits: Any, outputs: dict[int, np.ndarray], upload: Any) -> None:
        for row, output_ids in outputs.items():
            if not self._is_spent(output_ids):
                continue
            token_id = self.close.next_token(output_ids)
            # A grammar bans the marker inside a character. Then the thought goes on for another token.
            logit = logits[row, token_id].clone()
            logits[row].masked_fill_(logit > -math.inf, -math.inf)
            logits[row, token_id] = logit

    def _is_spent(self, output_ids: np.ndarray) -> bool:
        """Return whether the output is inside a thought that has had all its tokens."""
        if len(output_ids) < self.num_tokens:
            return False
        closes = self.close.ends_in(output_ids)
        if self.is_open and not len(closes):
            return True
        start = closes[-1] if len(closes) else 0
        opens = start + self.open.ends_in(output_ids[start:])
        if not len(opens) or len(output_ids) - opens[0] < self.num_tokens:
            return False
        lead = output_ids[: opens[0] - len(self.open.token_ids)]
        return self.lead_ids is None or all(token_id in self.lead_ids for token_id in lead)
