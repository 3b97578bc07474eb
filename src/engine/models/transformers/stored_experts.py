"""Finds each expert's matrices in a plain checkpoint, by how transformers would have joined them."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from despina.engine.models.transformers.compat import Conversion, Joining
from despina.engine.models.transformers.fusers.experts import ExpertsForm, expert_matrices
from despina.engine.models.transformers.stored_weights import StoredExperts, matrix_names
from despina.engine.quantization.stored_matrix import StoredMatrix


class Piece(NamedTuple):
    """A checkpoint's tensor that belongs to a module of experts."""

    name: str
    shape: torch.Size
    conversion: Conversion


MapTensor = Callable[[str], Tensor]  # by its name in the checkpoint
_View = Callable[[int], Tensor]  # maps one matrix of the expert with this number


def one_experts_matrices(
    stacks: Mapping[str, Tensor], form: ExpertsForm, expert: int = 0
) -> dict[str, Tensor]:
    """View an expert's matrices, by names such as `gate_proj`, in `stacks` with a module's layout."""
    own = {name: stack[expert : expert + 1] for name, stack in stacks.items()}
    matrices = expert_matrices(SimpleNamespace(**own), form)
    return {name.removeprefix("0."): matrix for name, matrix in matrices.items()}


def expert_shapes(module: Any, form: ExpertsForm) -> dict[str, torch.Size]:
    """Return the shape of each of `module`'s matrices, by names such as `0.gate_proj`."""
    first = one_experts_matrices(_stacks_of(module), form)
    shapes = {}
    for expert in range(len(module.down_proj)):
        for name, matrix in first.items():
            shapes[f"{expert}.{name}"] = matrix.shape
    return shapes


def plain_experts(
    module: Any, form: ExpertsForm, pieces: Sequence[Piece], map_tensor: MapTensor
) -> StoredExperts | None:
    """Return the matrices in `pieces`, or None if only transformers can make `module`'s weights of them."""
    stacks = _stacks_of(module)
    views: dict[str, _View] = {}
    for stack_name, stack in stacks.items():
        own = [piece for piece in pieces if piece.conversion.target.endswith(f".{stack_name}")]
        names = ["gate_proj", "up_proj"] if stack_name == "gate_up_proj" else [stack_name]
        if len(own) == 1 and _fills(own[0], stack):
            map_stacks = partial(_with_mapped, stacks, stack_name, own[0], map_tensor)
            for name in names:
                views[name] = partial(_in_a_stack, map_stacks, form, name)
            continue
        if form.is_interleaved or form.is_transposed:
            return None
        num_experts, height, width = stack.shape
        shape = torch.Size([num_experts, height // len(names), width])
        for part, name in enumerate(names):
            view = _joined([piece for piece in own if piece.conversion.part == part], shape, map_tensor)
            if view is None or any(piece.conversion.part >= len(names) for piece in own):
                return None
            views[name] = view

    stored = {}
    for full_name, shape in expert_shapes(module, form).items():
        expert, _, name = full_name.partition(".")
        stored[full_name] = StoredMatrix(shape, partial(_read_part, views[name], int(expert)))
    return stored


def _stacks_of(module: Any) -> dict[str, Tensor]:
    return {name: getattr(module, name) for name in matrix_names(module)}


def _read_part(view: _View, expert: int, rows: slice, columns: slice) -> Tensor:
    return view(expert)[rows, columns]


def _is_turned(piece: Piece, stack: Tensor) -> bool:
    return piece.conversion.joining is Joining.TURNED_TO_FIT and piece.shape != stack.shape


def _fills(piece: Piece, stack: Tensor) -> bool:
    """Return whether `piece` is all of `stack`."""
    if _is_turned(piece, stack):
        return piece.shape == stack.mT.shape
    return (
        piece.conversion.joining in (Joining.AS_IT_IS, Joining.TURNED_TO_FIT) and piece.shape == stack.shape
    )


def _with_mapped(
    empty: Mapping[str, Tensor], name: str, piece: Piece, map_tensor: MapTensor
) -> dict[str, Tensor]:
    """Return a module's `empty` stacks, with `piece` in place of the one that is called `name`."""
    stack = map_tensor(piece.name)
    return {**empty, name: stack.mT if _is_turned(piece, empty[name]) else stack}


def _in_a_stack(
    map_stacks: Callable[[], dict[str, Tensor]], form: ExpertsForm, name: str, expert: int
) -> Tensor:
    return one_experts_matrices(map_stacks(), form, expert)[name]


def _joined(pieces: Sequence[Piece], shape: torch.Size, map_tensor: MapTensor) -> _View | None:
    """Find one projection [experts, rows, columns] in a stack of its own, or in a tensor for each expert."""
    layouts = [(piece.conversion.joining, piece.shape) for piece in pieces]
    if layouts == [(Joining.STACKS_BY_ROWS, shape)]:
        return lambda expert: map_tensor(pieces[0].name)[expert]
    if layouts != [(Joining.ONE_BY_ONE, shape[1:])] * shape[0]:
        return None
    names = {_last_number(piece.name): piece.name for piece in pieces}
    if names.keys() != set(range(shape[0])):
        return None
    return lambda expert: map_tensor(names[expert])


def _last_number(name: str) -> int:
    numbers = [int(word) for word in name.split(".") if word.isdigit()]
    return numbers[-1] if numbers else -1
