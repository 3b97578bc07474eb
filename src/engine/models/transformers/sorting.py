"""Sorts a checkpoint's tensors into those that transformers loads, and the matrices that stay in the files.

A matrix stays if transformers would only rename it, or join it with other experts'. It is then given a
stand-in. Whatever else it converts, it loads by itself, so its conversions hold for every model.
"""

import re
from collections import Counter, defaultdict
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from despina.engine.models.transformers.compat import Conversion, Joining, WeightNames
from despina.engine.models.transformers.fusers.experts import fusable_experts
from despina.engine.models.transformers.fusers.ngrams import ngram_tables
from despina.engine.models.transformers.stored_experts import Piece, expert_shapes, plain_experts
from despina.engine.models.transformers.stored_weights import Stored, matrix_names, stand_in
from despina.engine.models.weight_files import WeightFiles, check_shape
from despina.engine.ops.slow_paths import report_unquantized
from despina.engine.quantization.stored_matrix import StoredMatrix
from despina.errors import LoadError

_EXPERT = re.compile(r"(?P<experts>.*\.experts)\.(?P<index>\d+)\.(?P<projection>\w+)\.weight")
_TABLE_PART = re.compile(r"\.ngram_embedding\.shard_(\d+)\.weight$")  # transformers joins their rows
_MIXTRAL_PROJECTIONS = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}


class SortedWeights(NamedTuple):
    """A checkpoint's weights, of which next to none have been read."""

    state_dict: dict[str, Tensor]  # for transformers
    stored: dict[str, Stored]  # by the path of their module


def sort_weights(meta_model: Any, files: WeightFiles, device: torch.device) -> SortedWeights:
    """Sort the tensors of `files` for a model like `meta_model`. Codes will be unpacked on `device`."""
    sorter = _Sorter(meta_model, files)
    for name, weight in files.stored(device):
        if isinstance(weight, Tensor):
            sorter.add_plain(name, weight)
        else:
            sorter.add_quantized(name, weight)
    for name, weight in files.named_like_kv_scales().items():
        if sorter.is_used(name):
            sorter.add_plain(name, weight)
    return sorter.finish()


class _Sorter:
    def __init__(self, meta_model: Any, files: WeightFiles) -> None:
        self._files = files
        self._dtype = meta_model.dtype
        self._prefix = meta_model.base_model_prefix
        self._modules = dict(meta_model.named_modules())
        self._tensors = meta_model.state_dict()
        self._names = WeightNames(meta_model)
        self._tables = {meta_model.get_input_embeddings(), *ngram_tables(meta_model)}
        self._forms = fusable_experts(meta_model)
        self._num_owners = Counter(
            weight for _, weight in meta_model.named_parameters(remove_duplicate=False)
        )
        self._pieces: defaultdict[str, list[Piece]] = defaultdict(list)  # of plain experts, by their path
        self._codes: defaultdict[str, dict[str, StoredMatrix]] = defaultdict(dict)  # of quantised ones
        # The parts of each n-gram table, by its name and their numbers.
        self._table_parts: defaultdict[str, dict[int, StoredMatrix]] = defaultdict(dict)
        self._sorted = SortedWeights({}, {})

    def is_used(self, name: str) -> bool:
        return self._conversion(name).target in self._tensors

    def add_plain(self, name: str, weight: Tensor) -> None:
        conversion = self._conversion(name)
        path, _, kind = conversion.target.rpartition(".")
        matrix = StoredMatrix(weight.shape, partial(_read_part, self._files, name))
        table_part = _TABLE_PART.search(name)
        if conversion.joining is Joining.AS_IT_IS and conversion.target in self._tensors:
            check_shape(name, weight.shape, self._tensors[conversion.target].shape)
        if table_part and self._modules.get(path) in self._tables:
            self._table_parts[conversion.target][int(table_part[1])] = matrix
        elif path in self._forms and kind in matrix_names(self._modules[path]):
            self._pieces[path].append(Piece(name, weight.shape, conversion))
        elif conversion.joining is Joining.AS_IT_IS and self._can_wait(conversion.target, weight.shape):
            self._leave(name, path, matrix)
        else:
            self._sorted.state_dict[name] = weight

    def add_quantized(self, name: str, weight: StoredMatrix) -> None:
        expert = _EXPERT.fullmatch(name)
        in_module = f"{expert['experts']}.down_proj" if expert else name  # all a layer's experts have one
        path = self._names.renamed(in_module, self._prefix, self._tensors).rpartition(".")[0]
        module = self._modules.get(path)
        is_only_renamed = self._conversion(name).joining is Joining.AS_IT_IS
        if expert and path in self._forms:
            projection = _MIXTRAL_PROJECTIONS.get(expert["projection"], expert["projection"])
            self._codes[path][f"{expert['index']}.{projection}"] = weight
        elif is_only_renamed and type(module) is nn.Linear and module.weight.shape == weight.shape:
            self._leave(f"{path}.weight", path, weight)
        elif self.is_used(name):
            report_unquantized("transformers does not load them into a plain linear layer", name)
            self._sorted.state_dict[name] = weight.values(self._dtype).cpu()
        else:  # transformers only reports its name
            self._sorted.state_dict[name] = stand_in(weight.shape, self._dtype)

    def finish(self) -> SortedWeights:
        for name, parts in self._table_parts.items():
            table = StoredMatrix.stacked([parts[number] for number in sorted(parts)])
            if not self._can_wait(name, table.shape):
                raise LoadError(f"the parts of {name} do not make up the shape that the config gives it")
            self._leave(name, name.rpartition(".")[0], table)
        for path, codes in self._codes.items():
            self._check_quantized_experts(path, codes)
            self._leave_experts(path, codes)
        for path, pieces in self._pieces.items():
            _check_pieces(pieces, self._tensors)
            stored = plain_experts(self._modules[path], self._forms[path], pieces, self._files.map)
            if stored and self._takes_stand_ins(path):
                self._leave_experts(path, stored)
            else:
                self._sorted.state_dict.update({piece.name: self._files.map(piece.name) for piece in pieces})
        return self._sorted

    def _conversion(self, name: str) -> Conversion:
        return self._names.conversion(name, self._prefix, self._tensors)

    def _can_wait(self, name: str, shape: torch.Size) -> bool:
        """Return whether the model's tensor `name` is a plain layer's matrix of `shape`, tied to no other."""
        path, _, kind = name.rpartition(".")
        module = self._modules.get(path)
        is_plain = type(module) is nn.Linear or (module in self._tables and type(module) is nn.Embedding)
        if module is None or not is_plain or kind != "weight":
            return False
        return module.weight.shape == shape and self._num_owners[module.weight] == 1

    def _takes_stand_ins(self, path: str) -> bool:
        """Return whether transformers leaves a tensor alone that is named as these experts' weights are."""
        for name in matrix_names(self._modules[path]):
            conversion = self._conversion(f"{path}.{name}")
            is_unchanged = conversion.joining in (Joining.AS_IT_IS, Joining.TURNED_TO_FIT)
            if conversion.target != f"{path}.{name}" or not is_unchanged:
                return False
        return True

    def _check_quantized_experts(self, path: str, codes: dict[str, StoredMatrix]) -> None:
        if path in self._pieces:
            name = self._pieces[path][0].name
            raise LoadError(
                f"{name} is not quantised, unlike other experts of its layer, which is not supported"
            )
        for name, shape in expert_shapes(self._modules[path], self._forms[path]).items():
            if name not in codes or codes[name].shape != shape:
                raise LoadError(
                    f"the quantised matrix {path}.{name} is missing, or is not of the shape {list(shape)}"
                )

    def _leave(self, name: str, path: str, matrix: StoredMatrix) -> None:
        self._sorted.stored[path] = matrix
        self._sorted.state_dict[name] = stand_in(matrix.shape, self._modules[path].weight.dtype)

    def _leave_experts(self, path: str, stored: Stored) -> None:
        self._sorted.stored[path] = stored
        for name in matrix_names(self._modules[path]):
            stack = self._tensors[f"{path}.{name}"]
            self._sorted.state_dict[f"{path}.{name}"] = stand_in(stack.shape, stack.dtype)


def _check_pieces(pieces: list[Piece], stacks: dict[str, Tensor]) -> None:
    """Refuse experts that are stored one by one, unless all of them are there and have one shape."""
    by_projection = defaultdict(list)
    for piece in pieces:
        if piece.conversion.joining is Joining.ONE_BY_ONE:
            by_projection[piece.conversion].append(piece)
    for first, *others in by_projection.values():
        count = 1 + len(others)
        num_experts = len(stacks[first.conversion.target])
        if count != num_experts:
            raise LoadError(
                f"the config has {num_experts} experts, but {count} weights are like {first.name}"
            )
        for piece in others:
            if piece.shape != first.shape:
                raise LoadError(f"the weights {first.name} and {piece.name} differ in shape")


def _read_part(files: WeightFiles, name: str, rows: slice, columns: slice) -> Tensor:
    return files.map(name)[rows, columns]
