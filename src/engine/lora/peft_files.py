"""Reads a LoRA adapter from a folder that PEFT wrote."""

import hashlib
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from despina.engine.lora.layers import LoRAWeights
from despina.engine.lora.peft_config import AdapterConfig, read_config
from despina.engine.lora.peft_names import AdapterNames
from despina.engine.models.weight_files import read_pickled_tensors
from despina.engine.request import AdapterIdentity
from despina.errors import LoadError, describe

_PREFIX = "base_model.model."
_MATRIX_A = re.compile(r"(.+)\.(lora_A\.weight|lora_embedding_A)")
_WRAPPER = re.compile(r"\.(base_layer|original_module|modules_to_save(\.default)?)(?=\.)")


@dataclass
class Adapter:
    """What an adapter changes, under our names. The first three are by layer, and the next two by tensor."""

    pairs: dict[str, LoRAWeights] = field(default_factory=dict)
    embedding_pairs: dict[str, LoRAWeights] = field(default_factory=dict)  # A has a column for each token
    added_biases: dict[str, Tensor] = field(default_factory=dict)  # scaled
    tensors: dict[str, Tensor] = field(default_factory=dict)  # each takes the place of the checkpoint's
    # Those that PEFT writes over the base model's, so that a tied layer gets them too.
    base_tensors: dict[str, Tensor] = field(default_factory=dict)
    left_over: list[str] = field(default_factory=list)  # the stored names that the model has no place for


def _weights_file(folder: Path) -> Path:
    paths = (folder / "adapter_model.safetensors", folder / "adapter_model.bin")
    path = next(filter(Path.is_file, paths), None)
    if path is None:
        raise LoadError(f"{folder} has neither adapter_model.safetensors nor adapter_model.bin")
    return path


def _read_tensors(folder: Path) -> dict[str, Tensor]:
    path = _weights_file(folder)
    try:
        is_pickle = path.suffix == ".bin"
        stored = read_pickled_tensors(path) if is_pickle else load_file(path)
        # Copies, so that nothing keeps the file mapped.
        tensors = {}
        for stored_name, tensor in stored.items():
            name = stored_name.removeprefix(_PREFIX)
            tensors[name] = tensor.detach().clone()
    except Exception as error:  # a broken pickle can raise any kind
        raise LoadError(f"cannot read {path.name} in {folder}: {describe(error)}") from error
    return tensors


def _add(own: dict[str, Any], new: dict[str, Any]) -> None:
    twice = own.keys() & new.keys()
    if twice:
        raise LoadError(f"it has weights for {min(twice)} under two names")
    own |= new


def _converted_pair(names: AdapterNames, module: str, pair: LoRAWeights) -> dict[str, LoRAWeights] | None:
    """Do to the rows of B, or to the columns of A, what the family does to those of the layer's matrix."""
    b_parts = names.convert_matrix(module, pair.b)
    if b_parts is None:
        return None
    changes_only_rows = all(b.shape[1] == pair.rank for b in b_parts.values())
    if changes_only_rows:
        return {name: LoRAWeights(pair.a, b) for name, b in b_parts.items()}
    a_parts = names.convert_matrix(module, pair.a) or {}
    return {name: LoRAWeights(a, pair.b) for name, a in a_parts.items()}


def _check_pair(module: str, pair: LoRAWeights, config: AdapterConfig) -> None:
    expected_rank = config.rank(module)
    if not 0 < pair.rank == pair.b.shape[1] == expected_rank:
        raise LoadError(f"its matrices for {module} do not have the rank that `r` or `rank_pattern` gives")
    if not pair.is_finite():
        raise LoadError(f"its matrices for {module} hold NaN or infinity")


def _take_pair(
    adapter: Adapter,
    stored: dict[str, Tensor],
    match: re.Match[str],
    config: AdapterConfig,
    names: AdapterNames,
) -> None:
    """Move the matrix A that `match` names from `stored` to `adapter`, with its B and the bias of that."""
    name_of_a = match[0]
    module, ending = match.groups()
    name_of_b = f"{module}.{ending.replace('_A', '_B')}"
    if name_of_b not in stored:
        raise LoadError(f"it has {name_of_a}, but not {name_of_b}")
    key = config.key_against(module)
    if key:
        raise LoadError(f"it has matrices for {module}, which its `{key}` leaves out")
    # A convolution's matrices have more axes, and are flattened as its weight is.
    a = stored.pop(name_of_a).float().flatten(1)
    b = stored.pop(name_of_b).float().flatten(1)
    _check_pair(module, LoRAWeights(a, b), config)

    scale = config.scale(module)
    scaled_pair = LoRAWeights(a, b * scale)
    pairs = _converted_pair(names, module, scaled_pair)
    if pairs is None:
        adapter.left_over.append(name_of_a)
    elif "embedding" in ending:
        _add(adapter.embedding_pairs, pairs)
    else:
        _add(adapter.pairs, pairs)

    bias = stored.pop(f"{module}.lora_B.bias", None)
    if bias is not None:
        column = bias.float()[:, None] * scale
        columns = names.convert_matrix(module, column) or {}
        for name, part in columns.items():
            adapter.added_biases[name] = part[:, 0]


def _take_tensors(
    adapter: Adapter,
    stored: dict[str, Tensor],
    config: AdapterConfig,
    names: AdapterNames,
) -> None:
    """Give `adapter` the whole tensors, which are all that is left in `stored`."""
    # PEFT may store a trained copy twice. It reads the shorter name, so that comes last.
    for name in sorted(stored, key=len, reverse=True):
        unwrapped_name = _WRAPPER.sub("", name)
        parts = names.convert(unwrapped_name, stored[name])
        if parts is None:
            adapter.left_over.append(name)
        elif config.has_copy_of(name) and ".original_module." not in name:
            adapter.tensors |= parts
        else:
            adapter.base_tensors |= parts
    adapter.tensors = adapter.base_tensors | adapter.tensors


def read_adapter(folder: Path, names: AdapterNames) -> Adapter:
    """Read the adapter in `folder`, and give its tensors our `names`."""
    config = read_config(folder)
    stored = _read_tensors(folder)
    if not stored:
        raise LoadError("it holds no weights")
    adapter = Adapter()
    try:
        for name in list(stored):
            match = _MATRIX_A.fullmatch(name)
            if match:
                _take_pair(adapter, stored, match, config, names)
        _take_tensors(adapter, stored, config, names)
    except (RuntimeError, IndexError, ValueError) as error:  # as when a family splits a tensor
        raise LoadError(f"its tensors do not have this model's shape: {describe(error)}") from error
    return adapter


def read_identity(name: str, folder: Path) -> AdapterIdentity:
    """Return the identity of the adapter in `folder`, which `read_adapter` has accepted.

    The name is a part of it, since a router knows a block under only one name.
    """
    digest = hashlib.sha256(name.encode(errors="surrogatepass"))
    for path in (folder / "adapter_config.json", _weights_file(folder)):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return AdapterIdentity(name, digest.digest())
