"""Has transformers build a model, whose large matrices stay unread. The loader calls that the source."""

import logging
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import nn

from despina.engine.models.backend import LoadOptions
from despina.engine.models.transformers.compat import from_config
from despina.engine.models.transformers.family import HfFamily
from despina.engine.models.transformers.quantizing import quantize_at_load
from despina.engine.models.transformers.random_weights import fill_at_random
from despina.engine.models.transformers.sharding import path_of
from despina.engine.models.transformers.sorting import sort_weights
from despina.engine.models.transformers.stored_weights import Stored, attach, matrix_names, set_final_dtypes
from despina.engine.models.weight_files import WeightFiles, format_names
from despina.engine.quantization.stored_matrix import StoredMatrix
from despina.errors import LoadError

logger = logging.getLogger(__name__)

_LAYER = re.compile(r".*?\.\d+(?=\.)")  # the start of a weight's name, up to the number of its layer


class Source(NamedTuple):
    """transformers' model, on the CPU. Most of its matrices are stored ones."""

    model: Any
    has_head: bool = True  # without one, it gives only embeddings


def load_source(family: HfFamily, options: LoadOptions) -> Source:
    """Read the model or make a random one, and quantise it if the settings ask for that."""
    dtype = options.dtype
    weight_dtype = options.precision or dtype
    quantization = family.quantization
    scheme = quantization.scheme_at_load if quantization else None
    if options.seed is not None:
        source = Source(_random_model(family, options, options.seed))
    else:
        if scheme and dtype == torch.float32 and family.config.dtype:
            # The codes are rounded from the checkpoint's own values, which need no copy.
            weight_dtype = family.config.dtype
        source = _read(family, weight_dtype, options.device)
    if scheme:
        is_encoder = not family.decoder_spec().has_kv_cache
        quantize_at_load(source.model, scheme, options.device, family.replaced_tower, is_encoder)
    set_final_dtypes(source.model, dtype)
    source.model.eval().requires_grad_(requires_grad=False)
    return source


def on_meta(family: HfFamily, dtype: torch.dtype) -> Any:
    """Build the model with no memory for its weights."""
    with torch.device("meta"):
        return from_config(family.model_class, family.config, dtype)


def _random_model(family: HfFamily, options: LoadOptions, seed: int) -> Any:
    weight_dtype = options.precision or options.dtype
    if family.quantization or options.shard.num_ranks > 1:  # it may not fit whole
        model = on_meta(family, weight_dtype)
        fill_at_random(model, family.quantization, options.device, seed)
        return model
    torch.manual_seed(seed)
    return from_config(family.model_class, family.config, weight_dtype)


def _read(family: HfFamily, dtype: torch.dtype, device: torch.device) -> Source:
    """Open the checkpoint. Quantised weights will be unpacked on `device`."""
    weights = sort_weights(on_meta(family, dtype), WeightFiles(family), device)
    model, report = family.model_class.from_pretrained(
        None,
        config=family.config,
        dtype=dtype,
        state_dict=weights.state_dict,
        output_loading_info=True,
        use_kernels=False,  # left unset, it fails where we have hidden the `kernels` package
    )
    for path, stored in weights.stored.items():
        _attach_as_loaded(model.get_submodule(path), stored)

    is_quantized = bool(family.quantization and family.quantization.method)
    name = family.checkpoint.name
    head = path_of(model, model.get_output_embeddings() or model)
    mismatch = f"the weights of {name} do not match its config"
    # transformers has filled the missing weights with random numbers.
    absent = [key for key in report["missing_keys"] if not key.startswith(family.optional_weights)]
    missing = sorted(key for key in absent if not key.startswith(f"{head}."))
    if missing:
        raise LoadError(f"{mismatch}; missing: {format_names(missing)}")
    left_over = _left_over(model, report["unexpected_keys"], is_quantized)
    if left_over:
        raise LoadError(f"{mismatch}; left over: {format_names(left_over)}")
    has_head = not absent
    if not has_head and family.generates:
        logger.warning("%s has no weights for `%s`, so it gives only embeddings", name, head)
    return Source(model, has_head)


def _attach_as_loaded(module: nn.Module, stored: Stored) -> None:
    """Have `stored` read in the dtype that transformers has chosen for the module's weights."""
    dtype = module.get_parameter(matrix_names(module)[0]).dtype
    if isinstance(stored, StoredMatrix):
        attach(module, stored.in_dtype(dtype), dtype)
    else:
        attach(module, {name: matrix.in_dtype(dtype) for name, matrix in stored.items()}, dtype)


def _left_over(model: Any, unexpected: Iterable[str], is_quantized: bool) -> list[str]:
    """Return the `unexpected` weights that a layer was trained with, and would run without.

    Those outside the layers are other heads or further layers, such as MTP's. Old checkpoints store masks
    under the name `bias`, and GPTQ gives every linear layer a bias of zeros.
    """
    # A base model's weights are reported without the prefix that it has inside the model with a head.
    modules = dict(model.base_model.named_modules())
    modules.update(model.named_modules())

    def is_needed(name: str) -> bool:
        layer = _LAYER.match(name)
        if not layer or layer.group() not in modules:
            return False
        owner, _, kind = name.rpartition(".")
        if kind == "bias":
            return isinstance(modules.get(owner), nn.Linear) and not is_quantized
        return kind == "weight"

    return sorted(filter(is_needed, unexpected))
