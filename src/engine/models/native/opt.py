"""OPT: learned positions, biased LayerNorm and an ungated MLP.

The 350M size differs from the others: its embeddings are narrower than its layers, and its norms follow
the residual sums.
"""

import re
from collections.abc import Iterable

from torch import Tensor

from despina.engine.layers.rotary import Rotary
from despina.engine.layers.spec import DecoderSpec, activation_named
from despina.engine.models.family import Family
from despina.engine.ops.interface import NormStyle
from despina.errors import LoadError

_POSITION_OFFSET = 2  # the rows before position 0 are for padding
_LAYER_NORM = re.compile(r"decoder\.layers\.(\d+)\.(self_attn|final)_layer_norm\.(\w+)")


class Opt(Family):
    weight_renames = (
        (r"^model\.", ""),  # some sizes were published without it
        (r"^lm_head\.", "decoder.lm_head."),
        (r"^decoder\.final_layer_norm\.", "decoder.norm."),
        (r"\.out_proj\.", ".o_proj."),
        (r"\.fc1\.", ".mlp.up_proj."),
        (r"\.fc2\.", ".mlp.down_proj."),
    )

    def decoder_spec(self) -> DecoderSpec:
        config = self.config
        if not config.layer_norm_elementwise_affine:
            raise LoadError("OPT with `layer_norm_elementwise_affine` off is not supported")
        if config.do_layer_norm_before and config._remove_final_layer_norm:
            raise LoadError("OPT with `_remove_final_layer_norm` is not supported")
        width = config.word_embed_proj_dim
        return DecoderSpec(
            vocab_size=config.vocab_size,
            max_positions=config.max_position_embeddings,
            num_layers=config.num_hidden_layers,
            hidden_size=config.hidden_size,
            mlp_size=config.ffn_dim,
            num_heads=config.num_attention_heads,
            num_kv_heads=config.num_attention_heads,
            head_size=config.hidden_size // config.num_attention_heads,
            embedding_size=None if width == config.hidden_size else width,
            rotary=Rotary(()),
            learned_positions=True,
            norm_style=NormStyle(1e-5, centred=True),
            norms_after_residual=not config.do_layer_norm_before,
            activation=activation_named(config.activation_function),
            gated_mlp=False,
            tied_head=config.tie_word_embeddings,
            qkv_bias=config.enable_bias,
            output_bias=config.enable_bias,
            mlp_bias=config.enable_bias,
        )

    def convert_weight(self, name: str, weight: Tensor) -> Iterable[tuple[str, Tensor]]:
        if name == "decoder.embed_positions.weight":
            return [(name, weight[_POSITION_OFFSET:])]
        if match := _LAYER_NORM.fullmatch(name):
            name = f"decoder.{self._norm_path(int(match[1]), match[2] == 'final')}.{match[3]}"
        return [(name, weight)]

    def _norm_path(self, layer: int, is_of_mlp: bool) -> str:
        """Return our path for a norm of `layer`. A norm after the MLP belongs to the module that follows."""
        if is_of_mlp == self.config.do_layer_norm_before:
            return f"layers.{layer}.post_attention_layernorm"
        following = layer + is_of_mlp
        return "norm" if following == self.config.num_hidden_layers else f"layers.{following}.input_layernorm"
