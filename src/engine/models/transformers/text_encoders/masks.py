"""Reads from a traced attention call which keys an encoder's token sees."""

import torch

from despina.engine.kv_cache.kinds.one_step import OneStepAttention
from despina.engine.models.transformers.attention_calls import AttentionCall, seen_keys
from despina.errors import LoadError


def one_step_kind(call: AttentionCall) -> OneStepAttention:
    """Return the kind of a call that sees its whole text, or a window on both sides. Refuse any other."""
    if call.mask is None:
        if call.options["is_causal"] or call.options.get("sliding_window"):
            raise LoadError("its attention has no mask, and does not see the whole text")
        return OneStepAttention()
    span, queries, keys, seen = seen_keys(call.mask)
    if seen.all():
        return OneStepAttention()
    is_near = (queries - keys).abs() <= span
    if torch.equal(seen, is_near):
        return OneStepAttention(radius=span)
    raise LoadError("its attention sees neither the whole text nor a window on both sides")
