"""Has transformers build a model and read its weights. The loader calls the result the source."""

import logging
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import nn

from despina.engine.models.backend import LoadOptions
from despina.engine.models.transformers.compat import from_config
from despina.engine.models.transformers.family import HfFamily
from despina.engine.models.transformers.quantized_loading import attach, quantize_at_load, with_stand_ins
from despina.engine.models.transformers.random_weights import fill_at_random
from despina.engine.models.transformers.sharding import path_of
from despina.engine.models.weight_files import WeightFiles, format_names
from despina.errors import LoadError

logger = logging.getLogger(__name__)

_LAYER = re.compile(r".*?\.\d+(?=\.)")  # the start of a weight's name, up to the number of its layer


class Source(NamedTuple):
    """transformers' model, on the CPU."""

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
            # In the checkpoint's own dtype, the weights stay in the mapped file until they are quantised.
            weight_dtype = family.config.dtype
        source = _read(family, weight_dtype, options.device)
    if scheme:
        quantize_at_load(source.model, scheme, options.device, dtype, family.replaced_tower)
    if dtype == torch.float32:
        source.model.float()
    source.model.eval().requires_grad_(requires_grad=False)
    return source


def on_meta(family: HfFamily, dtype: torch.dtype) -> Any:
    """Build the model with no memory for its weights."""
    with torch.device("meta"):
        return from_config(family.model_class, family.config, dtype)


def _random_model(family: HfFamily, options: LoadOptions, seed: int) -> Any:
    weight_dtype = options.precision or options.dtype
    quantization = family.quantization
    if quantization and quantization.schemes and quantization.method:
        model = on_meta(family, weight_dtype)
        fill_at_random(model, quantization, options.device, options.dtype, seed)
        return model
    torch.manual_seed(seed)
    return from_config(family.model_class, family.config, weight_dtype)


def _read(family: HfFamily, dtype: torch.dtype, device: torch.device) -> Source:
    """Load the checkpoint's weights. Quantised ones are unpacked on `device`."""
    files = WeightFiles(family)
    folder: Any = family.checkpoint.weight_files()[0].parent
    codes: dict[str, Any] = {}
    given: dict[str, Any] = {}
    is_stored_quantized = family.quantization and family.quantization.method
    if family.weight_view or is_stored_quantized:  # transformers cannot read such files by itself
        state_dict, codes = with_stand_ins(on_meta(family, dtype), files.weights(device))
        given["state_dict"] = state_dict
        folder = None
    else:
        files.refuse_any_codes()
    model, report = family.model_class.from_pretrained(
        folder,
        config=family.config,
        dtype=dtype,
        output_loading_info=True,
        use_kernels=False,  # left unset, it fails where we have hidden the `kernels` package
        **given,
    )
    for path, module_codes in codes.items():
        attach(model, path, module_codes, dtype)

    name = family.checkpoint.name
    head = path_of(model, model.get_output_embeddings() or model)
    mismatch = f"the weights of {name} do not match its config"
    # transformers has filled the missing weights with random numbers.
    missing = sorted(key for key in report["missing_keys"] if not key.startswith(f"{head}."))
    if missing:
        raise LoadError(f"{mismatch}; missing: {format_names(missing)}")
    left_over = _left_over(model, report["unexpected_keys"], is_quantized=bool(codes))
    if left_over:
        raise LoadError(f"{mismatch}; left over: {format_names(left_over)}")
    has_head = not report["missing_keys"]
    if not has_head:
        logger.warning("%s has no weights for `%s`, so it gives only embeddings", name, head)
    return Source(model, has_head)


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
