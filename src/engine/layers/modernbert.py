"""The layers of ModernBERT. They are Llama's, but for LayerNorms, and a norm on the embeddings."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from despina.engine.layers.decoder import Decoder
from despina.engine.layers.spec import DecoderSpec
from despina.engine.layers.transformer import AttentionInputs, DecoderLayer, LayerKV, Norm
from despina.engine.ops.interface import Ops


@dataclass(frozen=True, kw_only=True)
class ModernBertSpec(DecoderSpec):
    """The structure of a ModernBERT."""

    norm_bias: bool


class FirstLayer(DecoderLayer):
    """Its first norm is that of the embeddings. So the residual starts from that norm's result."""

    def attend(
        self,
        x: Tensor,
        residual: Tensor | None,
        cos_sin: Tensor,
        inputs: AttentionInputs,
        kv: LayerKV,
    ) -> tuple[Tensor, Tensor]:
        x, _ = self.input_layernorm(x)
        return self.self_attn(x, cos_sin, inputs, kv.text), x


class ModernBertDecoder(Decoder):
    """ModernBERT, as the runner drives it."""

    def __init__(self, spec: ModernBertSpec, ops: Ops) -> None:
        super().__init__(spec, ops)
        if spec.norm_bias:
            return
        for module in self.modules():
            if isinstance(module, Norm):  # its bias becomes zeros, which the loader does not look for
                del module.bias
                module.register_buffer("bias", torch.zeros_like(module.weight), persistent=False)

    def build_layer(self, ops: Ops, index: int) -> nn.Module:
        layer_type = DecoderLayer if index else FirstLayer
        return layer_type(self.spec, ops, index)
