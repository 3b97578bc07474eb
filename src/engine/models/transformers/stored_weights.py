"""Lets a module of transformers leave its matrices in the checkpoint, until a rank reads its share of them.

Such a module has them as `stored`: one StoredMatrix, or for experts a dict by names such as `0.gate_proj`.
Its own weights are stand-ins that take no memory.
"""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

from despina.engine.layers.linear import frozen_parameter
from despina.engine.models.transformers.compat import replace_forward, restore_forward
from despina.engine.models.transformers.fusers.experts import ExpertsForm, expert_matrices
from despina.engine.models.transformers.waits import ignoring_waits
from despina.engine.quantization.stored_matrix import StoredMatrix

StoredExperts = Mapping[str, StoredMatrix]
Stored = StoredMatrix | StoredExperts


def stand_in(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """Make a weight that takes no memory. A model that computes with it fails the proof."""
    return torch.full((), torch.nan, dtype=dtype).expand(shape)


def matrix_names(module: nn.Module) -> list[str]:
    """Name the parameters of `module` that are not biases."""
    return [name for name, _ in module.named_parameters(recurse=False) if "bias" not in name]


def attach(module: Any, stored: Stored, dtype: torch.dtype) -> None:
    """Give `module` its `stored` matrices. Its weights become stand-ins, which `to` passes over."""
    module.stored = stored
    for name in matrix_names(module):
        weight = module._parameters.pop(name)
        module.__dict__[name] = stand_in(weight.shape, dtype)
    if isinstance(module, nn.Linear):
        replace_forward(module, partial(_multiply, module))
    elif isinstance(module, nn.Embedding):
        replace_forward(module, partial(_look_up, module))


def keep_on_host(module: Any, form: ExpertsForm | None = None) -> None:
    """Treat weights that transformers has loaded as stored ones. Experts have a `form`."""
    if hasattr(module, "stored"):
        return
    if form is None:
        attach(module, StoredMatrix.of(module.weight.data), module.weight.dtype)
        return
    matrices = expert_matrices(module, form)
    stored = {name: StoredMatrix.of(matrix.data) for name, matrix in matrices.items()}
    attach(module, stored, module.down_proj.dtype)


def set_final_dtypes(model: nn.Module, dtype: torch.dtype) -> None:
    """Convert all of `model` if it runs in float32. A quantised layer always works in the model's `dtype`.

    A stand-in has the dtype that its layer will have.
    """
    is_float32 = dtype == torch.float32
    if is_float32:
        model.float()
    for module in model.modules():
        stored = getattr(module, "stored", None)
        if isinstance(stored, StoredMatrix) and (is_float32 or stored.is_quantized):
            module.__dict__["weight"] = stand_in(stored.shape, dtype)


def read_whole_layers(model: nn.Module, sharded: Collection[str], device: torch.device) -> None:
    """Read each stored matrix to `device`, but for experts and the layers at the `sharded` paths."""
    modules: list[Any] = []
    for path, module in model.named_modules():
        if isinstance(getattr(module, "stored", None), StoredMatrix) and path not in sharded:
            modules.append(module)
    for module in tqdm(modules, "Loading whole layers", unit="layer", mininterval=1):
        matrix = module.stored.read()
        if not isinstance(matrix, Tensor):
            module.stored = StoredMatrix.of(matrix.to(device))
            continue
        dtype = module.__dict__.pop("weight").dtype
        module.weight = frozen_parameter(matrix.to(device, dtype))
        del module.stored
        restore_forward(module)


def _multiply(module: Any, x: Tensor) -> Tensor:
    """Multiply by the whole matrix, and drop it again. Our layer replaces `module` before the first step."""
    with ignoring_waits():
        weight = module.stored.values(x.dtype).to(x.device)
    return F.linear(x, weight, module.bias)


def _look_up(table: Any, token_ids: Tensor) -> Tensor:
    """Read only the rows of `token_ids`. Our layer replaces `table` before the first step."""
    dtype = table.weight.dtype
    rows = [table.stored.values(dtype, slice(row, row + 1)) for row in token_ids.flatten().tolist()]
    return torch.cat(rows).unflatten(0, token_ids.shape).to(token_ids.device)
