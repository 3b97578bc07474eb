"""ModernBERT: an encoder with rotary positions, a gated MLP, and a window in most of its layers."""

from collections.abc import Iterable
from typing import cast, get_args

from torch import Tensor

from despina.engine.config.recipe import Dense, Head, HeadStep, InnerActivation, LayerNorm
from despina.engine.layers.modernbert import ModernBertDecoder, ModernBertSpec
from despina.engine.layers.rotary import Rotary
from despina.engine.layers.spec import activation_named, shared_fields, sliding_layers_of
from despina.engine.models.native.encoder_family import SKIPPED, EncoderFamily
from despina.engine.ops.interface import NormStyle
from despina.errors import LoadError

# The matrices that the checkpoint stacks, by its name for each stack.
_STACKS = {".Wqkv.": (".q_proj.", ".k_proj.", ".v_proj."), ".Wi.": (".gate_proj.", ".up_proj.")}


class ModernBert(EncoderFamily):
    """ModernBERT, and the models that have its architecture, such as mmBERT and gte-modernbert."""

    decoder_class = ModernBertDecoder
    weight_renames = (
        (r"^model\.", ""),
        (r"^(head|decoder|classifier)\.", SKIPPED),
        (r"^embeddings\.tok_embeddings\.", "decoder.embed_tokens."),
        (r"^embeddings\.norm\.", "decoder.layers.0.input_layernorm."),
        (r"^final_norm\.", "decoder.norm."),
        (r"^layers\.", "decoder.layers."),
        (r"\.attn_norm\.", ".input_layernorm."),
        (r"\.attn\.Wo\.", ".self_attn.o_proj."),
        (r"\.attn\.", ".self_attn."),
        (r"\.mlp_norm\.", ".post_attention_layernorm."),
        (r"\.mlp\.Wo\.", ".mlp.down_proj."),
    )

    def decoder_spec(self) -> ModernBertSpec:
        config = self.config
        fields = shared_fields(config, "full_attention")
        fields["tied_head"] = True  # so that none is built
        return ModernBertSpec(
            **fields,
            norm_style=NormStyle(config.norm_eps, centred=True),
            norm_bias=config.norm_bias,
            activation=activation_named(config.hidden_activation),
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            mlp_bias=config.mlp_bias,
            keeps_keys=False,
            is_causal=False,
            sliding_window=config.local_attention // 2,
            sliding_layers=sliding_layers_of(config),
            sliding_rotary=Rotary.from_config(config, fields["head_size"], "sliding_attention"),
        )

    def convert_weight(self, name: str, weight: Tensor) -> Iterable[tuple[str, Tensor]]:
        for stack, parts in _STACKS.items():
            if stack in name:
                names = [name.replace(stack, part) for part in parts]
                return zip(names, weight.tensor_split(len(parts)), strict=True)
        return super().convert_weight(name, weight)

    def sequence_head(self) -> Head:
        config = self.config
        modes = (config.classifier_pooling,)
        return Head(size=config.num_labels, modes=modes, steps=self.token_steps(), activation="softmax")

    def token_steps(self) -> tuple[HeadStep, ...]:
        config = self.config
        size = config.hidden_size
        activation = config.classifier_activation
        supported = get_args(InnerActivation)
        if activation not in supported:
            raise LoadError(
                f"the config's `classifier_activation` is {activation!r}, which is not supported; "
                f"supported: {', '.join(supported)}"
            )
        dense = Dense(
            name="head.dense",
            in_size=size,
            out_size=size,
            has_bias=config.classifier_bias,
            activation=cast(InnerActivation, activation),
        )
        norm = LayerNorm(name="head.norm", size=size, eps=config.norm_eps, has_bias=config.norm_bias)
        return dense, norm, self.classifier("classifier")
