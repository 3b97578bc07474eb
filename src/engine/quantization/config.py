"""Reads a checkpoint's `quantization_config`, and refuses what it says that we would not compute."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from despina.engine.config.checkpoint import Checkpoint
from despina.engine.ops.quantized_weight import Kind, Scheme
from despina.engine.quantization.schemes import AT_LOAD, Quantization, block_of
from despina.errors import LoadError

Config = dict[str, Any]
# Keys that change what a format's library computes, with the values for which we compute the same.
# Each may also be unset.
Allowed = dict[str, tuple[object, ...]]

_GPTQMODEL: Allowed = {
    "rotation": (),
    "adapter": (),
    "pack_dtype": ("int32", "torch.int32"),
    "method": ("gptq", "awq", "fp8"),
}
_GPTQ: Allowed = _GPTQMODEL | {
    "format": ("gptq", "gptq_v2"),
    "checkpoint_format": ("gptq", "gptq_v2"),
    "is_marlin_format": (),
    "data_type": ("int",),  # AutoRound's
}
_AWQ: Allowed = _GPTQMODEL | {"format": ("gemm",), "checkpoint_format": ("gemm",)}
_FP8: Allowed = _GPTQMODEL | {
    "fmt": ("e4m3", "float8_e4m3fn"),
    "format": ("e4m3", "float8_e4m3fn"),
    "expert_dtype": ("fp8",),
    "quant_algo": ("fp8",),
    "weight_scale_semantics": (),  # GPTQModel divides by `weight_scale_inv`, where all others multiply
}
_COMPRESSED_FORMAT: Allowed = {
    "format": (
        "dense",
        "mixed-precision",
        "int-quantized",
        "float-quantized",
        "naive-quantized",
        "pack-quantized",
        "nvfp4-pack-quantized",
        "mxfp4-pack-quantized",
        "mxfp8-quantized",
    )
}
_COMPRESSED: Allowed = _COMPRESSED_FORMAT | {"transform_config": (), "moe_sparsity_config": ()}
_COMPRESSED_WEIGHTS: Allowed = {
    "strategy": ("tensor", "channel", "group", "tensor_group", "block"),
    "dynamic": (),
    "sub_block_structure": (),
    "scale_block_structure": (),
}
_MODELOPT: Allowed = {"pre_quant_scale": (), "has_zero_point": (), "lora_rank": ()}
_IGNORE_LISTS = ("ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules")


def _require(is_supported: object, what: str) -> None:
    if not is_supported:
        raise LoadError(f"{what} is not supported")


def _refuse_other_values(config: Config, allowed: Allowed, whose: str) -> None:
    for key, values in allowed.items():
        if value := config.get(key):
            shown = "" if isinstance(value, dict | list) else f" of {value}"
            _require(str(value).lower() in values, f"{whose} `{key}`{shown}")


def _group_scheme(group: Config) -> Scheme:
    weights = group["weights"]
    _refuse_other_values(group, _COMPRESSED_FORMAT, "compressed-tensors'")
    _refuse_other_values(weights, _COMPRESSED_WEIGHTS, "compressed-tensors'")
    number_type = weights.get("type", "int")
    kind: Any = f"{'fp' if number_type == 'float' else number_type}{weights['num_bits']}"
    _require(kind in ("int4", "int8", "fp4", "fp8"), f"compressed-tensors' {kind}")
    group_size = max(weights.get("group_size") or 0, 0)
    is_by_row = group_size > 0 or weights.get("strategy") == "channel"
    rows, columns = weights.get("block_structure") or (int(is_by_row), group_size)
    inputs = group.get("input_activations") or {}
    rounds_inputs = inputs.get("num_bits") == weights["num_bits"] == 8
    return Scheme(kind, columns, rows, not weights.get("symmetric", True), rounds_inputs)


def _compressed_tensors(config: Config) -> Quantization:
    _refuse_other_values(config, _COMPRESSED, "compressed-tensors'")
    sparsity = (config.get("sparsity_config") or {}).get("format", "dense")
    _require(sparsity == "dense", f"compressed-tensors' {sparsity}")
    groups = (group for group in (config.get("config_groups") or {}).values() if group.get("weights"))
    return Quantization("compressed-tensors", tuple(map(_group_scheme, groups)))


def _fp8(config: Config) -> Quantization:
    _refuse_other_values(config, _FP8, "FP8's")
    rows, columns = config.get("weight_block_size") or (0, 0)
    return Quantization("fp8", (Scheme("fp8", columns, rows, rounds_inputs=True),))


def _with_overrides(config: Config) -> list[Config]:
    """Return the config, and what each of GPTQModel's `dynamic` rules makes of it."""
    return [config, *(config | changes for changes in (config.get("dynamic") or {}).values())]


def _awq(config: Config) -> Quantization:
    schemes = []
    for one in _with_overrides(config):
        layout = str(one.get("version") or one.get("format") or "gemm").lower()
        bits = one.get("bits", 4)
        _require(layout == "gemm" and bits == 4, f"AWQ's {layout} of {bits} bits")
        _require(one.get("zero_point", True), "AWQ without a `zero_point`")
        _refuse_other_values(one, _AWQ, "AWQ's")
        schemes.append(Scheme("int4", max(one.get("group_size", 128), 0), has_zeros=True))
    return Quantization("awq", tuple(schemes))


def _gptq(config: Config) -> Quantization:
    schemes = []
    for one in _with_overrides(config):
        _refuse_other_values(one, _GPTQ, "GPTQ's")
        _require(one["bits"] in (4, 8), f"GPTQ of {one['bits']} bits")
        kind: Kind = "int4" if one["bits"] == 4 else "int8"
        schemes.append(Scheme(kind, max(one.get("group_size", -1), 0), has_zeros=not one.get("sym", True)))
    layout = config.get("checkpoint_format") or config.get("format") or "gptq"
    rules = config.get("dynamic") or {}
    return Quantization(
        "gptq",
        tuple(schemes),
        ignored=tuple(f"re:{pattern[2:]}" for pattern in rules if pattern.startswith("-:")),
        zero_offset=int(layout.lower() == "gptq"),
        offsets_words="gptqmodel" in str((config.get("meta") or {}).get("quantizer")),
    )


def _modelopt_scheme(config: Config) -> Scheme:
    """Read the `quant_algo` of a whole checkpoint, or of one of its layers."""
    block_size = config.get("group_size") or 128
    schemes = {
        "FP8": Scheme("fp8", 0, 0, rounds_inputs=True),
        "FP8_PER_CHANNEL_PER_TOKEN": Scheme("fp8", rounds_inputs=True),
        "FP8_PB_WO": Scheme("fp8", block_size, block_size),
        "MXFP8": Scheme("fp8", 32, rounds_inputs=True),
        "NVFP4": Scheme("fp4", 16),
        "W4A16_NVFP4": Scheme("fp4", 16),
    }
    name = str(config.get("quant_algo"))
    _require(name.upper() in schemes, f"ModelOpt's {name}")
    _refuse_other_values(config, _MODELOPT, "ModelOpt's")
    return schemes[name.upper()]


def _modelopt(config: Config) -> Quantization:
    if config.get("quant_algo") != "MIXED_PRECISION":
        return Quantization("modelopt", (_modelopt_scheme(config),))
    layers = {path: _modelopt_scheme(one) for path, one in config["quantized_layers"].items()}
    by_block = {block_of(path): scheme for path, scheme in layers.items() if not path.startswith("mtp.")}
    return Quantization("modelopt", tuple(dict.fromkeys(layers.values())), by_block=by_block)


def _mxfp4(config: Config) -> Quantization:
    return Quantization("mxfp4", (Scheme("fp4", 32),), ignored=("re:(?!.*experts)",))


_FORMATS: dict[str, Callable[[Config], Quantization]] = {
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "awq": _awq,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
}


def _stored_config(checkpoint: Checkpoint) -> Config | None:
    config = {} if checkpoint.is_mistral_format else checkpoint.read_config()
    for owner in (config, config.get("text_config") or {}):
        if own := owner.get("quantization_config") or owner.get("compression_config"):
            is_by_modelopt = isinstance(own, dict) and "quant_algo" in own
            return {"quant_method": "modelopt"} | own if is_by_modelopt else own
    beside = checkpoint.read_json("hf_quant_config.json")  # older ModelOpt writes only this
    return beside and beside.get("quantization", {}) | {"quant_method": "modelopt"}


def read_quantization(checkpoint: Checkpoint) -> Quantization | None:
    """Return how the weights are, or are to be, quantised. Raise for a format that we cannot read."""
    name = checkpoint.name
    wanted = checkpoint.quantization
    if not isinstance(config := _stored_config(checkpoint) or {}, dict):
        raise LoadError(f"the `quantization_config` of {name} is malformed: it is not an object")
    if not config:
        if wanted and wanted not in AT_LOAD:
            raise LoadError(f"`quantization` is {wanted}, but {name} is not quantised; try fp8, int8 or int4")
        return Quantization(None, (AT_LOAD[wanted],)) if wanted else None
    method = str(config.get("quant_method")).lower()
    try:
        _require(method in _FORMATS, f"{method}, unlike {', '.join(_FORMATS)},")
        found = _FORMATS[method](config)
    except LoadError as error:
        raise LoadError(f"{name} is quantised, and {error}") from error
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise LoadError(f"the `quantization_config` of {name} is malformed: {error!r}") from error
    if wanted and wanted.partition("_")[0] != method:
        raise LoadError(
            f"`quantization` is {wanted}, but {name} is in the format {method}; leave the setting out"
        )
    listed = (one for key in _IGNORE_LISTS for one in config.get(key) or ())
    return replace(found, ignored=(*found.ignored, *listed))
