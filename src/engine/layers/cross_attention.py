"""Cross-attention from the text to an encoder's output, whose KV is computed once and kept in the KV pool."""

from torch import Tensor, nn

from despina.engine.kv_cache.inputs import LayerCache
from despina.engine.layers.linear import ColumnParallelLinear, RowParallelLinear, empty_parameter
from despina.engine.layers.spec import DecoderSpec
from despina.engine.layers.transformer import DecoderLayer, LayerKV, Mlp, Norm, StepInputs
from despina.engine.ops.interface import Ops, PagedKV
from despina.engine.ops.reference import store


def _projection_to_heads(spec: DecoderSpec, sizes: int | dict[str, int]) -> ColumnParallelLinear:
    return ColumnParallelLinear(spec.hidden_size, sizes, spec.qkv_bias, spec.shard, spec.head_size)


class CrossAttention(nn.Module):
    """Attention whose keys and values come from the encoder. `store` writes them, once for each request."""

    def __init__(self, spec: DecoderSpec, ops: Ops, qk_norm: bool) -> None:
        super().__init__()
        self.spec = spec
        self.ops = ops
        query_size = spec.num_heads * spec.head_size
        kv_size = spec.num_kv_heads * spec.head_size
        kv_sizes = {"k_proj": kv_size, "v_proj": kv_size}
        self.q_proj = _projection_to_heads(spec, query_size)
        self.kv_proj = _projection_to_heads(spec, kv_sizes)
        self.o_proj = RowParallelLinear(query_size, spec.hidden_size, spec.output_bias, spec.shard)
        self.q_norm = Norm(spec.head_size, spec, ops) if qk_norm else None
        self.k_norm = Norm(spec.head_size, spec, ops) if qk_norm else None

    def store(self, features: Tensor, slots: Tensor, cache: PagedKV) -> None:
        """Project the encoder's `features` to keys and values, and write those to `slots`."""
        heads = self.kv_proj(features).view(len(features), -1, self.spec.head_size)
        keys, values = heads.chunk(2, dim=1)
        if self.k_norm:
            keys, _ = self.k_norm(keys)
        store(keys, values, slots, cache)

    def forward(self, x: Tensor, inputs: StepInputs, cache: LayerCache) -> Tensor:
        head_size = self.spec.head_size
        queries = self.q_proj(x).view(len(x), -1, head_size)
        if self.q_norm:
            queries, _ = self.q_norm(queries)
        batch = inputs.groups[cache.group].batch
        scale = head_size**-0.5
        soft_cap = None
        attended = self.ops.attend(queries, cache.pages, batch, scale, soft_cap)
        return self.o_proj(attended.flatten(1))


class GatedCrossLayer(nn.Module):
    """A layer with gated cross-attention in place of self-attention. A no-op for requests without media."""

    def __init__(self, spec: DecoderSpec, ops: Ops) -> None:
        super().__init__()
        self.input_layernorm = Norm(spec.hidden_size, spec, ops)
        self.cross_attn = CrossAttention(spec, ops, qk_norm=True)
        self.cross_attn_attn_gate = empty_parameter(1)
        self.post_attention_layernorm = Norm(spec.hidden_size, spec, ops)
        self.mlp = Mlp(spec, ops)
        self.cross_attn_mlp_gate = empty_parameter(1)

    def forward(
        self, x: Tensor, residual: Tensor | None, cos_sin: Tensor, inputs: StepInputs, kv: LayerKV
    ) -> tuple[Tensor, Tensor | None]:
        if not kv.cross or kv.cross.group not in inputs.groups:
            return x, residual
        x, residual = self.input_layernorm(x, residual)
        x = self.cross_attn(x, inputs, kv.cross) * self.cross_attn_attn_gate.tanh()
        x, residual = self.post_attention_layernorm(x, residual)
        x = self.mlp(x) * self.cross_attn_mlp_gate.tanh()
        runs_mlp = inputs.group_arrays[kv.cross.group].runs_mlp
        x.masked_fill_(runs_mlp[:, None] == 0, 0)
        return x, residual


class EncoderDecoderLayer(DecoderLayer):
    """A decoder layer that runs self-attention, cross-attention, then the MLP."""

    def __init__(self, spec: DecoderSpec, ops: Ops, index: int) -> None:
        super().__init__(spec, ops, index)
        self.cross_attn_layernorm = Norm(spec.hidden_size, spec, ops)
        self.cross_attn = CrossAttention(spec, ops, qk_norm=False)

    def forward(  # type: ignore[override]
        self, x: Tensor, residual: Tensor | None, cos_sin: Tensor, inputs: StepInputs, kv: LayerKV
    ) -> tuple[Tensor, Tensor | None]:
        x, residual = self.input_layernorm(x, residual)
        x = self.self_attn(x, cos_sin, inputs, kv.text)
        if kv.cross and kv.cross.group in inputs.groups:
            x, residual = self.cross_attn_layernorm(x, residual)
            x = self.cross_attn(x, inputs, kv.cross)
        x, residual = self.post_attention_layernorm(x, residual)
        return self.mlp(x), residual
