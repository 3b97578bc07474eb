"""Catches the arguments with which a model calls its language model. They say how its media get there."""

from contextlib import suppress
from typing import Any

from despina.engine.models.transformers.compat import attention_of, replacing_forward, set_attention

Arguments = dict[str, Any]


class _Entered(Exception):
    """Stops the model where its language model would start."""


def language_model_arguments(model: Any, inputs: Arguments, attention: str = "eager") -> Arguments:
    """Run `model` on `inputs` until it calls its language model, and return the arguments of that call.

    With the default `attention`, a mask that the model makes is one that can be read.
    """
    caught: Arguments = {}

    def catch(**arguments: Any) -> None:
        caught.update(arguments)
        raise _Entered

    usual_attention = attention_of(model)
    set_attention(model, attention)
    try:
        with suppress(_Entered), replacing_forward(model.get_decoder(), catch):
            model(**inputs, use_cache=False)
    finally:
        set_attention(model, usual_attention)
    return caught
