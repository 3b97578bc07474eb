"""Runs a model's own code on its whole matrices for the proof, though no rank has room for all of them.

A stored matrix is read when the pass reaches it, and dropped after its product. The ranks take turns at
that, and tell each other the results. So together they read the model at most once, and of the experts only
those that the proof's tokens choose.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from despina.engine.layers.spec import Shard
from despina.engine.models.transformers.compat import is_llama4_experts, replacing_forward, set_experts
from despina.engine.models.transformers.fusers.experts import ExpertsForm
from despina.engine.models.transformers.stored_experts import one_experts_matrices


@contextmanager
def taking_turns(
    model: nn.Module, sharded: Collection[str], experts: Mapping[str, ExpertsForm], shard: Shard
) -> Iterator[None]:
    """Have one rank compute each linear layer at the `sharded` paths, and each of the `experts`."""
    num_weights = [0] * shard.num_ranks  # that each rank has been given to read
    with ExitStack() as stack:
        for path in sharded:
            layer = model.get_submodule(path)
            if isinstance(layer, nn.Linear):
                rank = num_weights.index(min(num_weights))
                num_weights[rank] += layer.weight.numel()
                forward = partial(_on_one_rank, layer.forward, layer.out_features, rank, shard)
                stack.enter_context(replacing_forward(layer, forward))
        for path, form in experts.items():
            module = model.get_submodule(path)
            if is_llama4_experts(module):
                forward = partial(_run_llama4_experts, module, form, shard)
            else:
                set_experts(module, "eager")
                forward = partial(_run_experts, module, form, shard)
            stack.enter_context(replacing_forward(module, forward))
        yield


def _sum_of_ranks(part: Tensor, shard: Shard) -> Tensor:
    if shard.num_ranks == 1:
        return part
    total = part.to("cpu", torch.float32).contiguous()
    dist.all_reduce(total)  # on Gloo, which notices a rank that has failed; NCCL would wait
    return total.to(part)


def _on_one_rank(
    forward: Callable[[Tensor], Tensor], size: int, rank: int, shard: Shard, x: Tensor
) -> Tensor:
    output = forward(x) if rank == shard.rank else x.new_zeros(*x.shape[:-1], size)
    return _sum_of_ranks(output, shard)


def _is_own(expert: int, module: Any, shard: Shard) -> bool:
    """With expert parallelism, a rank's turns are at the experts that it holds anyway."""
    rank = expert * shard.num_ranks // len(module.down_proj)
    return min(rank, shard.num_ranks - 1) == shard.rank


@contextmanager
def _holding(module: Any, form: ExpertsForm, expert: int, like: Tensor, count: int) -> Iterator[None]:
    """Give `module` stacks of `count` experts, which all are views of this one `expert`."""
    names = ("gate_up_proj" if form.gate.gated else "up_proj", "down_proj")
    stand_ins = {name: getattr(module, name) for name in names}
    has_weights = expert < len(module.down_proj)  # the model's code knows what a further one does
    if has_weights:
        stacks = {name: like.new_empty(1, *stack.shape[1:]) for name, stack in stand_ins.items()}
        for name, matrix in one_experts_matrices(stacks, form).items():
            matrix.copy_(module.stored[f"{expert}.{name}"].values(like.dtype))
        vars(module).update({name: stack.expand(count, -1, -1) for name, stack in stacks.items()})
    try:
        yield
    finally:
        vars(module).update(stand_ins)


def _run_experts(
    module: Any, form: ExpertsForm, shard: Shard, x: Tensor, ids: Tensor, scores: Tensor
) -> Tensor:
    """Call the module's own `forward` once for each chosen expert, with only that expert's tokens."""
    output = torch.zeros_like(x, dtype=torch.float32)
    for expert in ids.unique().tolist():
        if not _is_own(expert, module, shard):
            continue
        tokens, choices = (ids == expert).nonzero(as_tuple=True)
        own_ids = ids[tokens, choices, None]
        own_scores = scores[tokens, choices, None]
        with _holding(module, form, expert, x, count=len(module.down_proj)):
            rows = type(module).forward(module, x[tokens], own_ids, own_scores)
        output.index_add_(0, tokens, rows.float())
    return _sum_of_ranks(output, shard).to(x.dtype)


def _run_llama4_experts(module: Any, form: ExpertsForm, shard: Shard, x: Tensor) -> Tensor:
    """Llama 4 gives each expert a row for every token. The rows of tokens that pass it by are zeros."""
    by_expert = x.unflatten(0, (len(module.down_proj), -1))
    output = torch.zeros_like(by_expert)
    for expert, rows in enumerate(by_expert):
        if _is_own(expert, module, shard) and rows.any():
            with _holding(module, form, expert, x, count=1):
                output[expert] = type(module).forward(module, rows)
    return _sum_of_ranks(output.flatten(0, 1), shard)
