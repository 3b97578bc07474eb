"""Collects a request's constraints on its next token, and its bias."""

from dataclasses import replace

import numpy as np

from despina.engine.inputs.child_prompt import TokenFilters
from despina.engine.inputs.sampling_params import SamplingParams
from despina.engine.request import LogitBias, LogitsProcessors, LogitsRule, TokenFilter
from despina.engine.tokenization.tokenizer import Tokenizer

_MAX_BIAS = 100


def make_logits_processors(
    params: SamplingParams,
    tokenizer: Tokenizer,
    end_token_ids: frozenset[int],
    filters: TokenFilters,
    rule: LogitsRule | None,
    grammar: bytes,
) -> LogitsProcessors | None:
    """Join the constraints of `params` with the model's `filters` and `rule`. Most requests have none."""
    first_filter, later_filter = filters
    processors = LogitsProcessors(
        filters=(
            _restrict(first_filter, params.allowed_token_ids),
            _restrict(later_filter, params.allowed_token_ids),
        ),
        rule=rule,
        bad_words=_tokenize_bad_words(params.bad_words, tokenizer),
        min_tokens=params.min_tokens,
        grammar=grammar,
    )
    if processors == LogitsProcessors() and not params.logit_bias:
        return None
    ignored_ids: frozenset[int] = frozenset()
    if params.ignore_eos and grammar:
        ignored_ids = end_token_ids.difference(params.stop_token_ids)
    return replace(
        processors,
        bias=_bias(params.logit_bias),
        end_token_ids=end_token_ids.union(params.stop_token_ids),
        ignored_token_ids=ignored_ids,
    )


def _restrict(own: TokenFilter | None, allowed_ids: list[int] | None) -> TokenFilter | None:
    """Restrict the model's filter `own` to `allowed_ids`. A filter that forces a token is left as it is."""
    if allowed_ids is None or (own and own.keep):
        return own
    banned_ids = own.token_ids if own else ()
    kept_ids = set(allowed_ids).difference(banned_ids)
    return TokenFilter(tuple(kept_ids), keep=True)


def _tokenize_bad_words(words: list[str], tokenizer: Tokenizer) -> tuple[tuple[int, ...], ...]:
    """Tokenise each of `words` with and without a leading space, since the tokens differ."""
    spellings = set()
    for word in words:
        spellings.add(word.lstrip())
        spellings.add(" " + word.lstrip())
    sequences = set()
    for text in spellings:
        token_ids = tokenizer.encode(text, add_special_tokens=False)
        if token_ids:
            sequences.add(tuple(token_ids))
    return tuple(sequences)


def _bias(logit_bias: dict[int, float]) -> LogitBias | None:
    if not logit_bias:
        return None
    token_ids = np.array(list(logit_bias))
    values = np.array(list(logit_bias.values()))
    clipped = values.clip(-_MAX_BIAS, _MAX_BIAS)
    return LogitBias(token_ids, clipped.astype(np.float32))
