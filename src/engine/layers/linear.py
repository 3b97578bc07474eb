"""Linear layers. A layer's class says how it is sharded, and its LinearMethod how its weights are stored."""

from typing import Any, ClassVar, NamedTuple, cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from despina.engine.layers.spec import Shard
from despina.engine.ops.interface import Ops, Product
from despina.engine.ops.quantized_weight import QuantizedWeight
from despina.engine.ops.slow_paths import report_unquantized

_ALL = slice(None)
_NONE = slice(0)


def empty_parameter(*shape: int, dtype: torch.dtype | None = None) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=dtype), requires_grad=False)


class MatrixShard(NamedTuple):
    """One of the checkpoint's matrices, and the rows and columns of it that this rank holds."""

    shape: tuple[int, int]
    rows: slice  # may pass the matrix's end, and is then padded with zeros
    columns: slice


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
        target[: len(shard)].copy_(shard)  # from a view, so the rest of a mapped file is never read
        target[len(shard) :].zero_()


class LinearMethod:
    """Holds a layer's weights as one dense matrix. Other formats override these four methods."""

    def create_weights(self, layer: "Linear") -> None:
        layer.weight = empty_parameter(layer.out_size, layer.in_size)

    def weight_slots(self, layer: "Linear", matrix: MatrixShard, rows: slice) -> dict[str, WeightSlot]:
        """Map the name of each tensor of `matrix` to its destination, in these `rows` of `layer`."""
        return {"weight": WeightSlot(layer.weight[rows], matrix.shape, (matrix.rows, matrix.columns))}

    def process_weights_after_loading(self, layer: "Linear", ops: Ops, keeps_weight: bool) -> None:
        if ops.pack_linear and (product := ops.pack_linear(layer.weight, layer.bias)):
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

    def process_weights_after_loading(self, layer: "Linear", ops: Ops, keeps_weight: bool) -> None:
        pass

    def apply(self, layer: "Linear", x: Tensor) -> Tensor:
        return self.product(x)


class Linear(nn.Module):
    """A linear layer replicated on every rank. A dict as `out_size` names the matrices that it fuses."""

    weight: Tensor
    method_type: ClassVar = LinearMethod
    active_share = 1.0  # of its weights, which one token is multiplied by

    def __init__(
        self, in_size: int, out_size: int | dict[str, int], bias: bool, shard: Shard = Shard()
    ) -> None:
        super().__init__()
        self.shard, self.method = shard, self.method_type()
        heights = out_size if isinstance(out_size, dict) else {"": out_size}
        self._matrices = {
            name: MatrixShard((height, in_size), self._rows(height, name), self._columns(in_size))
            for name, height in heights.items()
        }
        self.in_size = len(range(in_size)[self._columns(in_size)])  # in_size and out_size are per rank
        self.out_size = sum(matrix.rows.stop - matrix.rows.start for matrix in self._matrices.values())
        self.method.create_weights(self)
        self.bias = empty_parameter(self.out_size) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return self.join_ranks(self.method.apply(self, self.own_inputs(x)))

    def own_inputs(self, x: Tensor) -> Tensor:
        return x

    def join_ranks(self, output: Tensor) -> Tensor:
        return output

    def matrices(self, path: str) -> dict[str, MatrixShard]:
        """Return the checkpoint's matrices that the layer at `path` fuses, by their paths."""
        parent = path.rpartition(".")[0]
        return {f"{parent}.{name}" if name else path: matrix for name, matrix in self._matrices.items()}

    def weight_slots(self, path: str) -> dict[str, WeightSlot]:
        slots: dict[str, WeightSlot] = {}
        rows = slice(0, 0)
        for name, matrix in self.matrices(path).items():
            rows = slice(rows.stop, rows.stop + matrix.rows.stop - matrix.rows.start)
            own = self.method.weight_slots(self, matrix, rows)
            if self.bias is not None:  # where the ranks' outputs are summed, only rank 0 adds the bias
                part = _NONE if matrix.columns.start else matrix.rows
                own["bias"] = WeightSlot(self.bias[rows], matrix.shape[:1], (part,))
            slots |= {f"{name}.{kind}": slot for kind, slot in own.items()}
        return slots

    def _rows(self, height: int, name: str) -> slice:
        return slice(0, height)

    def _columns(self, width: int) -> slice:
        return _ALL


def packed_product(layer: nn.Module) -> Product | None:
    """Return the product that is all of `layer`'s arithmetic, if it has one. A layer with LoRA has none."""
    is_packed = isinstance(layer, Linear) and isinstance(layer.method, PackedLinearMethod)
    return cast(PackedLinearMethod, layer.method).product if is_packed else None


class ColumnParallelLinear(Linear):
    """A linear layer sharded by outputs, in whole units such as heads. Ranks replicate units if too few."""

    def __init__(
        self, in_size: int, out_size: int | dict[str, int], bias: bool, shard: Shard, unit: int = 1
    ) -> None:
        self._unit = unit
        super().__init__(in_size, out_size, bias, shard)

    def _rows(self, height: int, name: str) -> slice:
        units = self.shard.share_of(height // self._unit)
        return slice(units.start * self._unit, units.stop * self._unit)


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
    """Embeddings or an LM head, sharded by token. Shards are padded to one size, to all-gather the logits."""

    def embed(self, token_ids: Tensor) -> Tensor:
        if self.shard.num_ranks == 1:
            return self._look_up(token_ids)
        rows = token_ids - self._matrices[""].rows.start
        x = self._look_up(rows.clamp(0, self.out_size - 1))
        dist.all_reduce(x.masked_fill_(((rows < 0) | (rows >= self.out_size))[:, None], 0))
        return x

    def _look_up(self, rows: Tensor) -> Tensor:
        if hasattr(self, "weight"):
            return F.embedding(rows, self.weight)
        return cast(Any, self.method).product.look_up(rows)  # the CPU's kernels read their packed form

    def join_ranks(self, output: Tensor) -> Tensor:
        if (num_ranks := self.shard.num_ranks) == 1:
            return output
        gathered = output.new_empty((num_ranks * len(output), self.out_size))
        if len(output):
            dist.all_gather_into_tensor(gathered, output)
        joined = gathered.view(num_ranks, *output.shape).transpose(0, 1).flatten(1)
        return joined[:, : self._matrices[""].shape[0]].contiguous()

    def _rows(self, height: int, name: str) -> slice:
        size = -(-height // self.shard.num_ranks)
        return slice(self.shard.rank * size, (self.shard.rank + 1) * size)
