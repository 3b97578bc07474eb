"""Puts a loaded model's matrices into the layout that its ops multiply fastest."""

from despina.engine.models.layers import Linear
from despina.engine.ops.interface import Ops
from despina.engine.runner.weights import Model


def pack_weights(model: Model, ops: Ops) -> None:
    """A packed matrix replaces its weight, unless that is also the embeddings."""
    decoder = model.decoder
    for linear in (decoder.lm_head or decoder.embed_tokens, *decoder.layers.modules()):
        if isinstance(linear, Linear) and ops.pack_linear:
            linear.packed = ops.pack_linear(linear.weight, linear.bias)
            if linear.packed and linear is not decoder.embed_tokens:
                del linear.weight
