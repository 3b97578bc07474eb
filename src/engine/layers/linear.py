"""Linear layers. A layer's class says how it is sharded, and its LinearMethod how its weights are stored."""

import math
from typing import Any, ClassVar, NamedTuple, cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from despina.engine.layers.spec import Shard
from despina.engine.ops.interface import Gate, Ops, Product
from despina.engine.ops.quantized_weight import QuantizedWeight
from despina.engine.ops.slow_paths import report_unquantized

_ALL = slice(None)
_NONE = slice(0)


def empty_parameter(*shape: int, dtype: torch.dtype | None = None) -> nn.Parameter:
    """Make a parameter for the loader to fill."""
    return frozen_parameter(torch.empty(shape, dtype=dtype))


def frozen_parameter(tensor: Tensor) -> nn.Parameter:
    """Wrap `tensor` as a parameter that needs no gradient."""
    return nn.Parameter(tensor, requires_grad=False)


class MatrixShard(NamedTuple):
    """One of the checkpoint's matrices, and the rows and columns of it that this rank holds."""

    shape: tuple[int, int]
    rows: slice  # may pass the matrix's end, and is then padded with zeros
    columns: slice

    @property
    def num_rows(self) -> int:
        return self.rows.stop - self.rows.start


class WeightSlot(NamedTuple):
    """The destination of one checkpoint tensor, and the part of that tensor that this rank loads."""

    target: Tensor
    stored_shape: tuple[int, ...]
    part: tuple[slice, ...] = (_ALL,)

    def load(self, stored: Tensor | QuantizedWeight) -> None:
        if isinstance(stored, QuantizedWeight):
            report_unquantized("they are embeddings, routers or others that have no quantised product")
            stored = stored.dequantize(self.target.dtype)
        target = torch.atleast_1d(self.target)
        shard = torch.atleast_1d(stored)[self.part]
        num_rows = len(shard)
        target[:num_rows].copy_(shard)  # from a view, so the rest of a mapped file is never read
        target[num_rows:].zero_()


class LinearMethod:
    """Holds a layer's weights as one dense matrix. Other formats override these methods."""

    def create_weights(self, layer: "Linear") -> None:
        layer.weight = empty_parameter(layer.out_size, layer.in_size)

    def weight_slots(self, layer: "Linear", matrix: MatrixShard, rows: slice) -> dict[str, WeightSlot]:
        """Map the name of each tensor of `matrix` to its destination, in these `rows` of `layer`."""
        part = (matrix.rows, matrix.columns)
        slot = WeightSlot(layer.weight[rows], matrix.shape, part)
        return {"weight": slot}

    def loaded_matrices(self, layer: "Linear") -> list[Tensor | QuantizedWeight]:
        """Return this rank's matrices in the order of their rows, or none if they have been packed."""
        return [layer.weight] if hasattr(layer, "weight") else []

    def process_weights_after_loading(self, layer: "Linear", ops: Ops, keeps_weight: bool) -> None:
        """Pack the matrix, if the ops have a packed form. With `keeps_weight`, the dense one stays too."""
        if ops.pack_linear is None:
            return
        product = ops.pack_linear(layer.weight, layer.bias)
        if product is None:
            return
        layer.method = PackedLinearMethod(product)
        if not keeps_weight:
            del layer.weight

    def apply(self, layer: "Linear", x: Tensor) -> Tensor:
        return F.linear(x, layer.weight, layer.bias)


class UnpackedLinearMethod(LinearMethod):
    """Keeps the matrix in the dtype that it was made in. It is neither packed nor quantised."""

    def process_weights_after_loading(self, layer: "Linear", ops: Ops, keeps_weight: bool) -> None:
        pass


class PackedLinearMethod(LinearMethod):
    """Holds a loaded matrix as a product: packed for the CPU's kernels, or quantised."""

    def __init__(self, product: Product) -> None:
        self.product = product
        self.with_gate: Product | None = None  # the product and the layer's `gate`, as one kernel
        self.look_up: Product | None = getattr(product, "look_up", None)  # gives the matrix's rows by number

    def process_weights_after_loading(self, layer: "Linear", ops: Ops, keeps_weight: bool) -> None:
        pass

    def apply(self, layer: "Linear", x: Tensor) -> Tensor:
        return self.product(x)


class Linear(nn.Module):
    """A linear layer that every rank has whole. Subclasses shard it, by overriding `_rows` or `_columns`.

    A layer may fuse several of the checkpoint's matrices, as `qkv_proj` does. Then `out_size` is given as a
    dict, with the height of each by its name. The attributes `in_size` and `out_size` are this rank's.
    """

    weight: Tensor
    method_type: ClassVar = LinearMethod
    is_quantizable = True  # at load
    active_share = 1.0  # of its weights, which one token is multiplied by
    gate: Gate | None = None  # that an MLP applies to its results

    def __init__(
        self,
        in_size: int,
        out_size: int | dict[str, int],
        bias: bool,
        shard: Shard = Shard(),
    ) -> None:
        super().__init__()
        self.shard = shard
        self.method = self.method_type()
        heights = out_size if isinstance(out_size, dict) else {"": out_size}
        columns = self._columns(in_size)
        self._matrices: dict[str, MatrixShard] = {}
        for name, height in heights.items():
            rows = self._rows(height, name)
            shape = (height, in_size)
            self._matrices[name] = MatrixShard(shape, rows, columns)
        self.in_size = len(range(in_size)[columns])
        self.out_size = sum(matrix.num_rows for matrix in self._matrices.values())
        self.method.create_weights(self)
        self.bias = empty_parameter(self.out_size) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        output = self.method.apply(self, self.own_inputs(x))
        return self.join_ranks(output)

    def own_inputs(self, x: Tensor) -> Tensor:
        """Return the part of `x` that this rank multiplies."""
        return x

    def join_ranks(self, output: Tensor) -> Tensor:
        """Turn this rank's `output` into the layer's."""
        return output

    def matrices(self, path: str) -> dict[str, MatrixShard]:
        """Return the checkpoint's matrices that the layer at `path` fuses, by their paths."""
        parent = path.rpartition(".")[0]
        by_path = {}
        for name, matrix in self._matrices.items():
            matrix_path = f"{parent}.{name}" if name else path
            by_path[matrix_path] = matrix
        return by_path

    def weight_slots(self, path: str) -> dict[str, WeightSlot]:
        """Return the destination of each checkpoint tensor of the layer at `path`, by the tensor's name."""
        slots = {}
        start = 0
        for name, matrix in self.matrices(path).items():
            rows = slice(start, start + matrix.num_rows)
            start = rows.stop
            by_kind = self.method.weight_slots(self, matrix, rows)
            for kind, slot in by_kind.items():
                slots[f"{name}.{kind}"] = slot
            if self.bias is not None:
                # Where the ranks' outputs are summed, only rank 0 adds the bias.
                part = _NONE if matrix.columns.start else matrix.rows
                stored_shape = matrix.shape[:1]
                target = self.bias[rows]
                slots[f"{name}.bias"] = WeightSlot(target, stored_shape, (part,))
        return slots

    def _rows(self, height: int, name: str) -> slice:
        """Return this rank's rows of the matrix `name`."""
        return slice(0, height)

    def _columns(self, width: int) -> slice:
        """Return this rank's columns of each matrix."""
        return _ALL


def packed_product(layer: nn.Module) -> Product | None:
    """Return the product that is all of `layer`'s arithmetic, if it has one. A layer with LoRA has none."""
    if isinstance(layer, Linear) and isinstance(layer.method, PackedLinearMethod):
        return layer.method.product
    return None


def product_with_gate(layer: nn.Module) -> Product | None:
    """Return the kernel that does both the product of `layer` and its `gate`, if it has one."""
    if isinstance(layer, Linear) and isinstance(layer.method, PackedLinearMethod):
        return layer.method.with_gate
    return None


class ColumnParallelLinear(Linear):
    """A linear layer sharded by outputs, in whole units such as heads.

    If there are fewer units than ranks, several ranks hold each.
    """

    def __init__(
        self,
        in_size: int,
        out_size: int | dict[str, int],
        bias: bool,
        shard: Shard,
        unit: int = 1,
    ) -> None:
        self._unit = unit
        super().__init__(in_size, out_size, bias, shard)

    def _rows(self, height: int, name: str) -> slice:
        units = self.shard.share_of(height // self._unit)
        start = units.start * self._unit
        end = units.stop * self._unit
        return slice(start, end)


class RowParallelLinear(Linear):
    """A linear layer sharded by inputs. An all-reduce sums the ranks' results."""

    def join_ranks(self, output: Tensor) -> Tensor:
        if self.shard.num_ranks > 1:
            dist.all_reduce(output)
        return output

    def _columns(self, width: int) -> slice:
        share = self.shard.share_of(width)
        return slice(share.start, share.stop)


class VocabParallelEmbedding(Linear):
    """Embeddings or an LM head, sharded by token.

    The shards are padded to one size, so that an all-gather can join the logits.
    """

    def embed(self, token_ids: Tensor) -> Tensor:
        if self.shard.num_ranks == 1:
            return self._look_up(token_ids)
        # Each rank gives zeros for the tokens that it does not hold, and the sum has them all.
        rows = token_ids - self._matrices[""].rows.start
        is_elsewhere = (rows < 0) | (rows >= self.out_size)
        rows = rows.clamp(0, self.out_size - 1)
        x = self._look_up(rows)
        x.masked_fill_(is_elsewhere[:, None], 0)
        dist.all_reduce(x)
        return x

    def _look_up(self, rows: Tensor) -> Tensor:
        if hasattr(self, "weight"):
            return F.embedding(rows, self.weight)
        return cast(Any, self.method).look_up(rows)  # the kernels read their packed form

    def join_ranks(self, output: Tensor) -> Tensor:
        num_ranks = self.shard.num_ranks
        if num_ranks == 1:
            return output
        num_tokens = len(output)
        gathered = output.new_empty((num_ranks * num_tokens, self.out_size))
        if num_tokens:
            dist.all_gather_into_tensor(gathered, output)
        by_rank = gathered.view(num_ranks, *output.shape)
        padded = by_rank.transpose(0, 1).flatten(1)
        vocab_size = self._matrices[""].shape[0]
        return padded[:, :vocab_size].contiguous()

    def _rows(self, height: int, name: str) -> slice:
        size = math.ceil(height / self.shard.num_ranks)
        start = self.shard.rank * size
        return slice(start, start + size)
