"""Swaps our linear layers into a transformers model, sharded as the model's `tp_plan` says."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from despina.engine.layers.linear import (
    ColumnParallelLinear,
    Linear,
    RowParallelLinear,
    UnpackedLinearMethod,
    VocabParallelEmbedding,
    frozen_parameter,
)
from despina.engine.layers.spec import Shard
from despina.engine.models.transformers.fusers.attention import head_styles
from despina.engine.models.transformers.fusers.ngrams import ngram_tables
from despina.engine.ops.slow_paths import report_slow_path
from despina.engine.quantization.method import copy_share, load_matrices
from despina.engine.quantization.stored_matrix import StoredMatrix


class _GatheringLinear(VocabParallelEmbedding):
    """A layer sharded by outputs, of which every rank then gets all."""

    def join_ranks(self, output: Tensor) -> Tensor:
        rows = super().join_ranks(output.flatten(0, -2))
        return rows.unflatten(0, output.shape[:-1])


class ShardedEmbedding(VocabParallelEmbedding):
    """Stands in for an nn.Embedding, with this rank's share of the tokens."""

    method_type = UnpackedLinearMethod
    active_share = 0.0

    def embed(self, token_ids: Tensor) -> Tensor:
        return super().embed(token_ids.flatten()).unflatten(0, token_ids.shape)

    def forward(self, x: Tensor) -> Tensor:
        return self.embed(x)


class _SplittingLinear(RowParallelLinear):
    """A layer sharded by inputs, of which every rank is given all."""

    def own_inputs(self, x: Tensor) -> Tensor:
        return x[..., self._matrices[""].columns]


_Kind = Callable[..., Linear]  # one of our classes of linear layers
# Our layer for each style in a `tp_plan`. The first three work only as a block of columns and then rows.
_PAIRED = {
    "colwise": ColumnParallelLinear,
    "unit_colwise": ColumnParallelLinear,
    "rowwise": RowParallelLinear,
}
_STANDING_ALONE = {"colwise_gather_output": _GatheringLinear, "rowwise_split_input": _SplittingLinear}
_REPLICATED = ("replicated_with_grad_allreduce", "mla_kv_a_proj")
# For model types that transformers has no `tp_plan` for. OPT's attention cannot work on a share of its heads.
_OWN_PLANS = {"opt": {"model.decoder.layers.*.fc1": "colwise", "model.decoder.layers.*.fc2": "rowwise"}}


def path_of(model: nn.Module, part: nn.Module) -> str:
    """Return the path of `part` in `model`."""
    return next(path for path, module in model.named_modules() if module is part)


def _decoder_modules(model: Any) -> Iterator[tuple[str, Any]]:
    """Yield the language model's modules, with their paths in the whole `model`."""
    decoder = model.get_decoder()
    return decoder.named_modules(prefix=path_of(model, decoder))


def swap_linear(
    model: Any, path: str, kind: _Kind = Linear, shard: Shard = Shard(), device: Any = None
) -> None:
    """Put our layer in place of the nn.Linear, Conv1D or nn.Embedding at `path`, and read its share.

    That goes to `device`, or to the model's. Weights that are loaded and stay whole are not copied.
    """
    module: Any = model.get_submodule(path)
    weight = module.weight.T if isinstance(module, Conv1D) else module.weight
    bias = getattr(module, "bias", None)
    out_size, in_size = weight.shape
    with torch.device("meta"):
        layer = kind(in_size, out_size, bias is not None, shard)
    (share,) = layer.matrices("").values()
    like = weight.new_empty(0, device=device or model.device)
    stored = vars(module).pop("stored", None)
    if stored and stored.is_quantized:
        load_matrices(layer, {"": stored}, like)
    elif stored or shard.num_ranks > 1:
        own_weight: Any = copy_share(stored or StoredMatrix.of(weight), share)
        layer.weight = frozen_parameter(own_weight.to(like))
    else:
        layer.weight = frozen_parameter(weight.contiguous())
    if bias is not None:
        own_bias = F.pad(bias, (0, max(0, share.rows.stop - out_size)))[share.rows].clone()
        # Where the ranks' outputs are summed, only the rank with the first columns adds the bias.
        if share.columns.start:
            own_bias.zero_()
        layer.bias = frozen_parameter(own_bias)
    vars(layer).update(in_features=layer.in_size, out_features=layer.out_size)  # which some models read
    model.set_submodule(path, layer)


def vocabulary_plan(model: Any, num_ranks: int, runs_own_tower: bool) -> dict[str, _Kind]:
    """Return the kinds of the head and all embeddings, where they are plain layers that can be sharded.

    A model that `runs_own_tower` looks tokens up as it encodes media, which rank 0 does alone.
    """
    if num_ranks == 1:
        return {}
    table = model.get_input_embeddings()
    head = model.get_output_embeddings()
    num_places = Counter(module for _, module in model.named_modules(remove_duplicate=False))
    plan: dict[str, _Kind] = {}
    is_plain_table = type(table) is nn.Embedding and table.max_norm is None and num_places[table] == 1
    if is_plain_table and not runs_own_tower:
        plan[path_of(model, table)] = ShardedEmbedding
    if type(head) is nn.Linear and num_places[head] == 1:
        # A padded share is no view of whole embeddings, so it would take further memory.
        needs_a_copy = is_tied(model) and not plan and head.out_features % num_ranks
        if not needs_a_copy:
            plan[path_of(model, head)] = _GatheringLinear
    for ngram_table in ngram_tables(model):
        plan[path_of(model, ngram_table)] = ShardedEmbedding
    return plan


def is_tied(model: Any) -> bool:
    """Return whether the head's weight is the embeddings'."""
    head = model.get_output_embeddings()
    return getattr(head, "weight", None) is model.get_input_embeddings().weight


def tie_sharded_head(model: Any) -> None:
    """Have a tied head that has been sharded use the embeddings' memory again, unless it is quantised."""
    head = model.get_output_embeddings()
    table = model.get_input_embeddings()
    if not isinstance(head, _GatheringLinear) or not hasattr(head, "weight"):
        return
    if isinstance(table, ShardedEmbedding):
        head.weight = table.weight
    else:
        (share,) = head.matrices("").values()
        head.weight = frozen_parameter(table.weight[share.rows])


def sharding_plan(model: Any, num_ranks: int) -> dict[str, _Kind]:
    """Return the kind of each layer to shard. A block with anything that we cannot shard stays whole."""
    if num_ranks == 1:
        return {}
    plan: dict[str, _Kind] = {}
    # The layers that work only in pairs, by the path of their block. None marks one that we cannot shard.
    blocks: defaultdict[str, dict[str, Any]] = defaultdict(dict)
    for path, module, style in _planned_modules(model):
        is_linear = type(module) is nn.Linear
        if style in _STANDING_ALONE:
            if is_linear and module.out_features % num_ranks == 0:
                plan[path] = _STANDING_ALONE[style]
        elif style not in _REPLICATED:
            block_path = path.rpartition(".")[0]
            blocks[block_path][path] = _PAIRED.get(style) if is_linear else None
    for block_path, kinds in blocks.items():
        block = model.get_submodule(block_path)
        is_paired = set(kinds.values()) == {ColumnParallelLinear, RowParallelLinear}
        own_weights = list(block.parameters(recurse=False))  # such as attention's sinks
        if is_paired and not own_weights:
            plan |= kinds
            plan |= _by_kv_head(block, block_path, kinds)
    return plan


def _planned_modules(model: Any) -> Iterator[tuple[str, Any, str]]:
    """Yield the path, the module and the style of each part of the language model that the plan names."""
    tp_plan = model.tp_plan or _OWN_PLANS.get(model.config.model_type, {})
    styles = {}
    for key, style in tp_plan.items():
        with_any_number = re.escape(key).replace(r"\*", r"\d+")
        styles[re.compile(with_any_number)] = style
    by_head = head_styles(model)
    for path, module in _decoder_modules(model):
        if module in by_head:
            yield path, module, by_head[module]
            continue
        for pattern, style in styles.items():
            if pattern.fullmatch(path):
                yield path, module, style
                break


def _by_kv_head(attention: Any, path: str, sharded: Collection[str]) -> dict[str, _Kind]:
    """Cut keys and values by whole heads, so that ranks replicate them if there are too few."""
    if f"{path}.k_proj" not in sharded or not hasattr(attention, "head_dim"):
        return {}
    num_heads = attention.k_proj.out_features // attention.head_dim
    kinds: dict[str, _Kind] = {}
    for name in ("k_proj", "v_proj"):
        if f"{path}.{name}" in sharded:
            head_size = getattr(attention, name).out_features // num_heads
            kinds[f"{path}.{name}"] = partial(ColumnParallelLinear, unit=head_size)
    return kinds


def report_whole_blocks(model: Any, sharded: Collection[str]) -> None:
    """Report the language model's blocks of linear layers of which none is among the `sharded` paths."""
    for path, block in _decoder_modules(model):
        layers = []
        for name, layer in block.named_children():
            is_router = name.endswith(("gate", "router"))
            if isinstance(layer, nn.Linear | Conv1D) and not is_router:
                layers.append(f"{path}.{name}")
        if len(layers) > 1 and not any(layer in sharded for layer in layers):
            effect = f"`{type(block).__name__}` is not sharded, so each rank holds and computes all of it"
            cause = "the `tp_plan` does not cut it by columns and rows, or it has weights such as sinks"
            report_slow_path(effect, cause, example=path)


def splits_heads(model: Any, num_ranks: int) -> bool:
    """Return whether each rank computes only its own heads, and so keeps only their KV."""
    for path, kind in sharding_plan(model, num_ranks).items():
        if kind is ColumnParallelLinear and path.endswith((".q_proj", ".q_b_proj")):
            return True
    return False
