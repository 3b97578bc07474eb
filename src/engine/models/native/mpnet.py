"""MPNet: a RoBERTa without token types, whose attention scores have a learned bias by distance."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from despina.engine.config.recipe import Head
from despina.engine.kv_cache.inputs import LayerCache
from despina.engine.layers.bert import BertDecoder, BertSpec
from despina.engine.layers.linear import empty_parameter
from despina.engine.layers.transformer import StepInputs
from despina.engine.models.native.bert import SHARED_RENAMES, Bert, bert_spec, with_padding_id
from despina.engine.models.weight_files import check_shape
from despina.engine.ops.interface import Ops, OpShapes, RelativeBias
from despina.errors import LoadError

# transformers' code has these three, whatever the config says.
_PADDING_ID = 1
_NUM_BUCKETS = 32
_REACH = 128  # keys that are further from their query share its last bucket

_BIAS_NAME = "decoder.relative_bias"  # a checkpoint has it as [buckets, heads]


def distance_buckets() -> Tensor:
    """Return the bucket of each key, from `_REACH` tokens before its query to as many after it.

    Each side has half of the buckets. Half of those hold one distance each, and the others widen by a factor.
    """
    per_side = _NUM_BUCKETS // 2
    num_exact = per_side // 2
    offsets = torch.arange(-_REACH, _REACH + 1)
    distances = offsets.abs()
    ratios = distances.clamp(min=num_exact) / num_exact
    steps = ratios.log() / math.log(_REACH / num_exact) * (per_side - num_exact)
    far_buckets = (num_exact + steps.long()).clamp(max=per_side - 1)
    buckets = torch.where(distances < num_exact, distances, far_buckets)
    return buckets + per_side * (offsets > 0)


@dataclass(frozen=True, kw_only=True)
class MPNetSpec(BertSpec):
    """The structure of an MPNet."""

    def op_shapes(self, device: torch.device, dtype: torch.dtype, block_size: int) -> OpShapes:
        return replace(super().op_shapes(device, dtype, block_size), has_relative_bias=True)


class MPNetDecoder(BertDecoder):
    """A BERT whose layers all add the same relative bias."""

    def __init__(self, spec: MPNetSpec, ops: Ops) -> None:
        super().__init__(spec, ops)
        # Every rank loads the whole table, and reads the rows of its own heads.
        self.relative_bias = empty_parameter(spec.num_heads, 2 * _REACH + 1, dtype=torch.float32)
        heads = spec.shard.share_of(spec.num_heads)
        self._own_heads = slice(heads.start, heads.stop)

    def forward(self, x: Tensor, inputs: StepInputs, caches: list[LayerCache]) -> Tensor:
        _, batch = inputs.groups[caches[0].group]
        # A text may start in the middle of a page, and then its first key is not the key 0.
        positions = batch.key_starts + inputs.positions
        bias = RelativeBias(self.relative_bias[self._own_heads], positions)
        return super().forward(x, replace(inputs, relative_bias=bias), caches)


class MPNet(Bert):
    """MPNet, as in all-mpnet-base-v2."""

    decoder_class = MPNetDecoder
    weight_renames = (
        *SHARED_RENAMES,
        (r"^encoder\.relative_attention_bias\.weight$", _BIAS_NAME),
        (r"\.attention\.attn\.(q|k|v|o)\.", r".self_attn.\1_proj."),
        (r"\.attention\.LayerNorm\.", ".attention_norm."),
        (r"\.intermediate\.dense\.", ".mlp.up_proj."),
        (r"\.output\.dense\.", ".mlp.down_proj."),
        (r"\.output\.LayerNorm\.", ".mlp_norm."),
    )

    def decoder_spec(self) -> MPNetSpec:
        config = self.config
        num_buckets = config.relative_attention_num_buckets
        if num_buckets != _NUM_BUCKETS:
            raise LoadError(
                f"the config's `relative_attention_num_buckets` is {num_buckets}, but transformers' code for "
                f"this model always has {_NUM_BUCKETS}; that is not supported"
            )
        spec = bert_spec(
            config,
            mlp_size=config.intermediate_size,
            activation=config.hidden_act,
            eps=config.layer_norm_eps,
        )
        return MPNetSpec(**vars(with_padding_id(spec, _PADDING_ID)))

    def sequence_head(self) -> Head:
        return self.first_token_head("classifier.dense", "tanh", "classifier.out_proj")

    def convert_weight(self, name: str, weight: Tensor) -> Iterable[tuple[str, Tensor]]:
        if name != _BIAS_NAME:
            return super().convert_weight(name, weight)
        check_shape(name, weight.shape, (_NUM_BUCKETS, self.config.num_attention_heads))
        return [(name, weight[distance_buckets()].T)]
