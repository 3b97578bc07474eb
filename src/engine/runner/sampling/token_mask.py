"""The bitmask of the tokens that a request's logits processors allow next, lowest bit first."""

from functools import lru_cache

import numpy as np

from despina.engine.request import LogitsProcessors, TokenFilter
from despina.errors import InvalidRequest


@lru_cache(maxsize=512)
def _filter_bits(token_filter: TokenFilter, vocab_size: int) -> np.ndarray:
    is_allowed = np.full(vocab_size, not token_filter.keep)
    is_allowed[[id_ for id_ in token_filter.token_ids if id_ < vocab_size]] = token_filter.keep
    return np.packbits(is_allowed, bitorder="little")


def _without(bits: np.ndarray, token_ids: list[int], vocab_size: int) -> np.ndarray:
    banned = np.array([id_ for id_ in token_ids if id_ < vocab_size], np.int64)
    bits = bits.copy()
    np.bitwise_and.at(bits, banned // 8, ~(1 << banned % 8).astype(np.uint8))
    return bits


def allowed_bits(
    processors: LogitsProcessors, output_ids: np.ndarray, vocab_size: int, result: bytes | str | None = None
) -> np.ndarray | None:
    """Return the bitmask of the tokens that may follow `output_ids`, or None for all. Raise if none may.

    `result` is the grammar's bitmask there, or the cause of its failure.
    """
    token_filter = processors.filters[len(output_ids) > 0]
    bad_words = processors.bad_words
    tail = tuple(output_ids[-max(map(len, bad_words), default=1) :].tolist())
    bad_ids = [word[-1] for word in bad_words if len(word) == 1 or tail[1 - len(word) :] == word[:-1]]
    is_too_early = len(output_ids) < processors.min_tokens
    if not (token_filter or bad_ids or is_too_early or result is not None):
        return None
    bits = _filter_bits(token_filter or TokenFilter(()), vocab_size)
    if result is not None:
        if isinstance(result, str):
            raise InvalidRequest(f"`structured_outputs` cannot be followed: {result:.500}")
        bits = bits & np.frombuffer(result[: len(bits)].ljust(len(bits), b"\0"), np.uint8)
    if bad_ids:
        bits = _without(bits, bad_ids, vocab_size)
    if not bits.any():
        raise InvalidRequest(
            "`structured_outputs`, `allowed_token_ids` and `bad_words` leave no token to choose"
        )
    # A grammar that is complete ends the output, whatever `min_tokens` and `ignore_eos` say.
    unwanted = processors.end_token_ids if is_too_early else processors.ignored_token_ids
    if unwanted and (longer := _without(bits, list(unwanted), vocab_size)).any():
        return longer
    return bits
