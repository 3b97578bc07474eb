"""The bitmask of the tokens that a request's logits processors allow next, lowest bit first."""

from collections.abc import Iterable
from functools import lru_cache

import numpy as np

from despina.engine.request import LogitsProcessors, TokenFilter
from despina.errors import InvalidRequest

_BANS_NOTHING = TokenFilter(())


def _in_vocabulary(token_ids: Iterable[int], vocab_size: int) -> np.ndarray:
    known_ids = [token_id for token_id in token_ids if token_id < vocab_size]
    return np.array(known_ids, np.int64)


@lru_cache(maxsize=512)
def _filter_bits(token_filter: TokenFilter, vocab_size: int) -> np.ndarray:
    listed = _in_vocabulary(token_filter.token_ids, vocab_size)
    is_allowed = np.full(vocab_size, not token_filter.keep)
    is_allowed[listed] = token_filter.keep
    return np.packbits(is_allowed, bitorder="little")


def _without(bits: np.ndarray, token_ids: Iterable[int], vocab_size: int) -> np.ndarray:
    """Return a copy of `bits` that bans `token_ids`."""
    banned = _in_vocabulary(token_ids, vocab_size)
    byte_indices, bit_indices = np.divmod(banned, 8)
    banned_bits = (1 << bit_indices).astype(np.uint8)
    bits = bits.copy()
    np.bitwise_and.at(bits, byte_indices, ~banned_bits)
    return bits


def _bad_word_endings(bad_words: tuple[tuple[int, ...], ...], output_ids: np.ndarray) -> list[int]:
    """Return the tokens that would complete a bad word after `output_ids`."""
    longest = max(map(len, bad_words))
    tail = tuple(output_ids[-longest:].tolist())
    endings = []
    for word in bad_words:
        beginning = word[:-1]
        if not beginning or tail[-len(beginning) :] == beginning:
            endings.append(word[-1])
    return endings


def allowed_bits(
    processors: LogitsProcessors,
    output_ids: np.ndarray,
    vocab_size: int,
    grammar_result: bytes | str | None = None,
) -> np.ndarray | None:
    """Return the bitmask of the tokens that may follow `output_ids`, or None for all. Raise if none may.

    `grammar_result` is the grammar's bitmask there, or the cause of its failure.
    """
    if isinstance(grammar_result, str):
        raise InvalidRequest(f"`structured_outputs` cannot be followed: {grammar_result:.500}")
    first_filter, later_filter = processors.filters
    token_filter = later_filter if len(output_ids) else first_filter
    bad_ids = []
    if processors.bad_words:
        bad_ids = _bad_word_endings(processors.bad_words, output_ids)
    is_too_early = len(output_ids) < processors.min_tokens
    if not (token_filter or bad_ids or is_too_early or grammar_result is not None):
        return None

    bits = _filter_bits(token_filter or _BANS_NOTHING, vocab_size)
    if grammar_result is not None:
        # The grammar has the tokenizer's vocabulary, which may be smaller or larger than the head's.
        fitted = grammar_result[: len(bits)].ljust(len(bits), b"\0")
        bits = bits & np.frombuffer(fitted, np.uint8)
    if bad_ids:
        bits = _without(bits, bad_ids, vocab_size)
    if not bits.any():
        raise InvalidRequest(
            "`structured_outputs`, `allowed_token_ids` and `bad_words` leave no token to choose"
        )

    # A grammar that is complete ends the output, whatever `min_tokens` and `ignore_eos` say.
    unwanted = processors.end_token_ids if is_too_early else processors.ignored_token_ids
    if unwanted:
        without_ends = _without(bits, unwanted, vocab_size)
        if without_ends.any():
            return without_ends
    return bits
