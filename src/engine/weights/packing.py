"""Puts a loaded model's matrices into the layout that its ops multiply fastest."""

from torch import nn

from despina.engine.layers.transformer import Linear
from despina.engine.weights.loader import Model


def pack_weights(model: Model) -> None:
    """A packed matrix replaces its weight, unless that is also the embeddings."""
    if (pack := model.ops.pack_linear) is None:
        return
    decoder = model.decoder
    towers = list(model.encoder.modules()) if model.encoder else []
    for linear in (decoder.lm_head or decoder.embed_tokens, *decoder.layers.modules(), *towers):
        if isinstance(linear, Linear):
            linear.packed = pack(linear.weight, linear.bias)
            if linear.packed and linear is not decoder.embed_tokens:
                del linear.weight
    for module in towers:  # transformers' projectors
        if type(module) is nn.Linear and (product := pack(module.weight, module.bias)):
            module.forward = product  # type: ignore[assignment]
            module.weight.data = module.weight.new_empty(0)
