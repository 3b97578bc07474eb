"""What a transformers model calls during a step: our paged attention, our RoPE and our recurrent ops."""

from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

from despina.engine.kv_cache.inputs import LayerCache, StepCache
from despina.engine.kv_cache.spec import AttentionLayer
from despina.engine.layers.transformer import StepInputs, scaled
from despina.engine.models.transformers.compat import Temperature, current_run
from despina.engine.models.transformers.fusers.rotary import as_cos_sin
from despina.engine.models.transformers.trace import Trace
from despina.engine.ops.interface import Ops, PagedState

PAGED_ATTENTION = "despina"  # it has no mask function, so transformers builds no mask
_UNSCALED = (1.0, 1.0)  # the scales of keys and values


class _PendingRotation(NamedTuple):
    """Queries and keys that the model takes to be rotated. The next attention call rotates them."""

    queries: Tensor
    keys: Tensor
    cos_sin: Tensor


class PagedStep:
    """The state of a model's running step. The attention calls come in the order that the trace has seen."""

    # These are set from `begin` to `end`.
    inputs: StepInputs
    caches: list[LayerCache]
    states: Iterator[PagedState]  # those that the step has not used yet
    no_rotation: Tensor
    dtype: torch.dtype

    def __init__(self, ops: Ops, trace: Trace, temperatures: dict[nn.Module, Temperature]) -> None:
        self.ops = ops
        self.layers = trace.layers
        self.temperatures = temperatures
        self.num_calls = 0
        self.kv_scales: dict[int | None, tuple[float, float]] = {}  # by the model's number for the layer
        self.layer_numbers: dict[int, int | None] = {}  # that number, for each attention call
        self._rotary_size = trace.rotary_size  # 0 if the model's own code rotates
        self._pending: _PendingRotation | None = None
        self._memo: dict[Hashable, Any] = {}

    def begin(self, embeddings: Tensor, inputs: StepInputs, caches: list[LayerCache]) -> None:
        self.inputs = inputs
        self.caches = caches
        self.num_calls = 0
        self.states = iter(inputs.states)
        num_tokens = len(embeddings)
        self.no_rotation = embeddings.new_empty((num_tokens, 0), dtype=torch.float32)
        self.dtype = embeddings.dtype

    def end(self) -> None:
        """Let go of the KV pool, so that a profile run's is freed."""
        del self.inputs, self.caches, self.states
        self._memo.clear()

    def once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """Return what `make` gave at this step's first call with `key`."""
        if key not in self._memo:
            self._memo[key] = make()
        return self._memo[key]

    def next_cache(self, layer: AttentionLayer, layer_number: int | None) -> StepCache:
        """Return the cache of the model's next `layer`. `layer_number` is the model's, which names scales."""
        call = self.num_calls
        self.num_calls += 1
        pages, group, index_pages = self.caches[call]
        slots, batch = self.inputs.groups[group]
        # An FP8 cache holds scaled numbers, with the scales of the layer that has written them.
        self.layer_numbers[call] = layer_number
        writing_call = call if layer.shares is None else layer.shares
        scales = self.kv_scales.get(self.layer_numbers[writing_call], _UNSCALED)
        return StepCache(pages, slots, batch, self.inputs.group_arrays[group], scales, index_pages)

    def rotate(self, theirs: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Stand in for `apply_rotary_pos_emb`. Where it can, it leaves the work to the next attention."""
        if not self._rotary_size:
            return theirs(*arguments, **options)
        queries, keys, cos, sin = arguments
        cos_sin = self.once((cos, sin), partial(as_cos_sin, cos, sin, self._rotary_size))
        self._pending = _PendingRotation(queries, keys, cos_sin)
        return queries, keys

    def rotation_of(self, query: Tensor, key: Tensor) -> Tensor:
        """Return the cos_sin that `rotate` has left for these."""
        pending = self._pending
        if pending is None:
            return self.no_rotation
        self._pending = None
        if pending.queries is not query or pending.keys is not key:
            raise RuntimeError("the model changed its queries or keys after RoPE, unlike in its trace")
        return pending.cos_sin

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
        batch = self.inputs.state_batch
        assert batch is not None
        state = next(self.states)
        return self.ops.convolve(x, weight, bias, silu, state, batch)

    def scan(
        self, queries: Tensor, keys: Tensor, values: Tensor, log_decays: Tensor, rates: Tensor, is_delta: bool
    ) -> Tensor:
        batch = self.inputs.state_batch
        assert batch is not None
        state = next(self.states)
        return self.ops.scan(queries, keys, values, log_decays, rates, is_delta, state, batch)


def _paged_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *_: object, **options: Any
) -> tuple[Tensor, None]:
    """Store the step's keys and values, and attend. All three inputs are [1, heads, tokens, size]."""
    step: PagedStep = current_run.get()
    layer = step.layers[step.num_calls]
    spec = layer.spec
    cache = step.next_cache(layer, getattr(module, "layer_idx", None))
    key_scale, value_scale = cache.scales

    cos_sin = step.rotation_of(query, key)
    if module in step.temperatures:
        temperature = step.temperatures[module]
        query = _with_temperature(query, step.inputs.positions, temperature)
    queries = _as_rows(query.to(step.dtype), spec.head_size)
    if layer.shares is None:
        key = scaled(key, 1 / key_scale)
        value = scaled(value, 1 / value_scale)
        keys = _as_rows(key.to(step.dtype), spec.head_size)
        values = _as_rows(value.to(step.dtype), spec.head_size)
        queries = step.ops.rotate_and_store(queries, keys, values, cos_sin, cache.slots, cache.pages)

    query_size = query.shape[3]
    value_size = value.shape[3]
    models_scale = options.get("scaling") or query_size**-0.5
    scale = models_scale * key_scale
    soft_cap = options.get("softcap")
    sinks = options.get("s_aux")
    if sinks is not None:
        sinks = sinks.float()
    queries = queries.contiguous()
    output = step.ops.attend(queries, cache.pages, cache.batch, scale, soft_cap, sinks)
    output = scaled(output, value_scale)
    without_padding = output[None, :, :, :value_size]
    return without_padding.to(query.dtype).contiguous(), None


AttentionInterface.register(PAGED_ATTENTION, _paged_attention)


def _with_temperature(query: Tensor, positions: Tensor, temperature: Temperature) -> Tensor:
    """Scale each query as Llama 4 does at its position."""
    num_rises = torch.floor((positions.float() + 1) / temperature.floor_scale)
    factors = num_rises.log1p() * temperature.attn_scale + 1
    return (query * factors[:, None]).to(query.dtype)


def _as_rows(heads: Tensor, size: int) -> Tensor:
    """Turn [1, heads, tokens, any] into the ops' [tokens, heads, size], padded with zeros."""
    rows = heads[0].transpose(0, 1)
    num_missing = size - rows.shape[2]
    if num_missing > 0:
        return F.pad(rows, (0, num_missing)).contiguous()
    has_dense_rows = rows.stride()[1:] == (size, 1)
    return rows if has_dense_rows else rows.contiguous()
