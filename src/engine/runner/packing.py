"""Puts a loaded model's matrices into the layout that its ops multiply fastest."""

import torch
from torch import nn

from despina.engine.models.layers import Linear
from despina.engine.runner.weights import Model


def pack_weights(model: Model) -> None:
    """A packed matrix replaces its weight, unless that is also the embeddings."""
    if (pack := model.ops.pack_linear) is None:
        return
    decoder = model.decoder
    for linear in (decoder.lm_head or decoder.embed_tokens, *decoder.layers.modules()):
        if isinstance(linear, Linear):
            linear.packed = pack(linear.weight, linear.bias)
            if linear.packed and linear is not decoder.embed_tokens:
                del linear.weight
    for module in model.encoder.modules() if model.encoder else ():
        if type(module) is nn.Linear and (product := pack(module.weight, module.bias)):
            module.forward = product  # type: ignore[assignment]
            module.weight.data = module.weight.new_empty(0)  # transformers reads its type and device
        elif type(module).__name__ == "GELUTanh" and model.dtype == torch.float32:  # PyTorch's is slow
            module.forward = lambda x: model.ops.activate(
                x.flatten(0, -2).contiguous(), "gelu_tanh", False
            ).view_as(x)
