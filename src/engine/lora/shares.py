"""Cuts this rank's share of an adapter, for one layer at a time."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from despina.engine.layers.linear import Linear, frozen_parameter
from despina.engine.lora.layers import LinearChange, LoRAWeights
from despina.engine.lora.peft_files import Adapter
from despina.engine.lora.targets import Shape, own_tensors


def _rows_of(matrix: Tensor, rows: slice) -> Tensor:
    """Return these `rows` of `matrix`, with zeros for those past its end."""
    part = matrix[rows]
    num_missing = rows.stop - rows.start - len(part)
    if not num_missing:
        return part
    return F.pad(part, (0, 0, 0, num_missing))


def is_changed(linear: Linear, path: str, adapter: Adapter) -> bool:
    """Return whether `adapter` has anything for one of the matrices that `linear` fuses."""
    for name in linear.matrices(path):
        if name in adapter.pairs:
            return True
        if f"{name}.weight" in adapter.tensors or f"{name}.bias" in adapter.tensors:
            return True
    return False


def linear_change(linear: Linear, path: str, adapter: Adapter) -> LinearChange:
    """Return what `adapter` does to this rank's share of `linear`.

    A fused layer has several of the checkpoint's matrices. Their As are stacked, and their Bs become the
    blocks on the diagonal of one B.
    """
    a_parts = []
    b_parts = []
    replaced = []
    added_bias = torch.zeros(linear.out_size)
    start = 0
    for name, share in linear.matrices(path).items():
        rows = share.rows
        columns = share.columns
        outputs = slice(start, start + share.num_rows)
        start = outputs.stop

        # LoRA's two matrices.
        pair = adapter.pairs.get(name)
        if pair is None:
            out_size, in_size = share.shape
            pair = LoRAWeights.empty(in_size, out_size)
        a_parts.append(pair.a[:, columns])
        b_parts.append(_rows_of(pair.b, rows))

        # A whole matrix in place of the base model's.
        matrix = adapter.tensors.get(f"{name}.weight")
        if matrix is not None:
            own_part = _rows_of(matrix, rows)[:, columns]
            replaced.append((outputs, own_part.contiguous()))

        # Biases. Where the ranks' outputs are summed, only rank 0 adds them.
        if columns.start:
            continue
        new_bias = adapter.tensors.get(f"{name}.bias")
        if new_bias is not None and linear.bias is not None:
            old_bias = linear.bias[outputs].float().cpu()
            added_bias[outputs] += new_bias[rows].float() - old_bias
        lora_bias = adapter.added_biases.get(name)
        if lora_bias is not None:
            column = _rows_of(lora_bias[:, None], rows)
            added_bias[outputs] += column[:, 0]
    a = torch.cat(a_parts)
    b = torch.block_diag(*b_parts)
    return LinearChange(LoRAWeights(a, b), replaced, added_bias)


def embedding_pair(table: Any, path: str, adapter: Adapter, shape: Shape) -> LoRAWeights:
    """Return `adapter`'s matrices for the embeddings `table`. Every rank takes them whole."""
    pair = adapter.embedding_pairs.get(path)
    if pair is None:
        vocab_size, hidden_size = shape
        pair = LoRAWeights.empty(vocab_size, hidden_size)
    scale = getattr(table, "embed_scale", 1)  # transformers' table may scale its output
    return LoRAWeights(pair.a, pair.b * float(scale))


def new_tensors(module: nn.Module, path: str, adapter: Adapter) -> dict[str, Tensor]:
    """Return `adapter`'s tensors for `module` itself, by attribute, each of the kind that it replaces."""
    tensors = {}
    for name, old in own_tensors(module).items():
        stored = adapter.tensors.get(f"{path}.{name}")
        if stored is None:
            continue
        new = stored.to(old)
        if isinstance(old, nn.Parameter):
            new = frozen_parameter(new)
        tensors[name] = new
    return tensors
