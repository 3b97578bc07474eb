"""Reads a checkpoint's `quantization_config`, and refuses what it says that we would not compute."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, get_args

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
        value = config.get(key)
        if not value:
            continue
        what = f"{whose} `{key}`"
        if not isinstance(value, dict | list):
            what += f" of {value}"
        _require(str(value).lower() in values, what)


def _group_size(config: Config, default: int) -> int:
    """Read `group_size`. Where a config has -1 for whole rows, a Scheme has 0."""
    return max(config.get("group_size", default), 0)


def _group_scheme(group: Config) -> Scheme:
    """Read one of compressed-tensors' `config_groups`."""
    weights = group["weights"]
    _refuse_other_values(group, _COMPRESSED_FORMAT, "compressed-tensors'")
    _refuse_other_values(weights, _COMPRESSED_WEIGHTS, "compressed-tensors'")
    number_type = weights.get("type", "int")
    if number_type == "float":
        number_type = "fp"
    bits = weights["num_bits"]
    kind: Any = f"{number_type}{bits}"
    _require(kind in get_args(Kind), f"compressed-tensors' {kind}")

    group_size = max(weights.get("group_size") or 0, 0)
    if weights.get("block_structure"):
        block_rows, group_size = weights["block_structure"]
    elif group_size > 0 or weights.get("strategy") == "channel":
        block_rows = 1
    else:
        block_rows = 0
    inputs = group.get("input_activations") or {}
    return Scheme(
        kind,
        group_size=group_size,
        block_rows=block_rows,
        has_zeros=not weights.get("symmetric", True),
        rounds_inputs=bits == 8 and inputs.get("num_bits") == 8,
    )


def _compressed_tensors(config: Config) -> Quantization:
    _refuse_other_values(config, _COMPRESSED, "compressed-tensors'")
    sparsity = config.get("sparsity_config") or {}
    sparse_format = sparsity.get("format", "dense")
    _require(sparse_format == "dense", f"compressed-tensors' {sparse_format}")
    groups = config.get("config_groups") or {}
    schemes = []
    for group in groups.values():
        if group.get("weights"):  # else it quantises only activations
            schemes.append(_group_scheme(group))
    return Quantization("compressed-tensors", tuple(schemes))


def _fp8(config: Config) -> Quantization:
    _refuse_other_values(config, _FP8, "FP8's")
    rows, columns = config.get("weight_block_size") or (0, 0)
    scheme = Scheme("fp8", group_size=columns, block_rows=rows, rounds_inputs=True)
    return Quantization("fp8", (scheme,))


def _variants(config: Config) -> list[Config]:
    """Return the config, and what each of GPTQModel's `dynamic` rules makes of it."""
    rules = config.get("dynamic") or {}
    return [config] + [config | changes for changes in rules.values()]


def _awq_scheme(config: Config) -> Scheme:
    layout = config.get("version") or config.get("format") or "gemm"
    layout = str(layout).lower()
    bits = config.get("bits", 4)
    _require(layout == "gemm" and bits == 4, f"AWQ's {layout} of {bits} bits")
    has_zeros = config.get("zero_point", True)
    _require(has_zeros, "AWQ without a `zero_point`")
    _refuse_other_values(config, _AWQ, "AWQ's")
    group_size = _group_size(config, default=128)
    return Scheme("int4", group_size, has_zeros=True)


def _awq(config: Config) -> Quantization:
    schemes = map(_awq_scheme, _variants(config))
    return Quantization("awq", tuple(schemes))


def _gptq_scheme(config: Config) -> Scheme:
    _refuse_other_values(config, _GPTQ, "GPTQ's")
    bits = config["bits"]
    _require(bits in (4, 8), f"GPTQ of {bits} bits")
    kind: Kind = "int4" if bits == 4 else "int8"
    is_symmetric = config.get("sym", True)
    group_size = _group_size(config, default=-1)
    return Scheme(kind, group_size, has_zeros=not is_symmetric)


def _gptq(config: Config) -> Quantization:
    schemes = tuple(map(_gptq_scheme, _variants(config)))
    layout = config.get("checkpoint_format") or config.get("format") or "gptq"
    ignored = []
    for pattern in config.get("dynamic") or {}:
        if pattern.startswith("-:"):  # GPTQModel's mark for the modules to skip
            ignored.append("re:" + pattern.removeprefix("-:"))
    meta = config.get("meta") or {}
    return Quantization(
        "gptq",
        schemes,
        ignored=tuple(ignored),
        zero_offset=1 if layout.lower() == "gptq" else 0,
        offsets_words="gptqmodel" in str(meta.get("quantizer")),
    )


def _modelopt_scheme(config: Config) -> Scheme:
    """Read the `quant_algo` of a whole checkpoint, or of one of its layers."""
    block_size = config.get("group_size") or 128
    schemes = {
        "FP8": Scheme("fp8", block_rows=0, rounds_inputs=True),
        "FP8_PER_CHANNEL_PER_TOKEN": Scheme("fp8", rounds_inputs=True),
        "FP8_PB_WO": Scheme("fp8", group_size=block_size, block_rows=block_size),
        "MXFP8": Scheme("fp8", group_size=32, rounds_inputs=True),
        "NVFP4": Scheme("fp4", group_size=16),
        "W4A16_NVFP4": Scheme("fp4", group_size=16),
    }
    name = str(config.get("quant_algo"))
    _require(name.upper() in schemes, f"ModelOpt's {name}")
    _refuse_other_values(config, _MODELOPT, "ModelOpt's")
    return schemes[name.upper()]


def _modelopt(config: Config) -> Quantization:
    if config.get("quant_algo") != "MIXED_PRECISION":
        return Quantization("modelopt", (_modelopt_scheme(config),))
    schemes = []
    by_block = {}
    for path, layer_config in config["quantized_layers"].items():
        scheme = _modelopt_scheme(layer_config)
        if scheme not in schemes:
            schemes.append(scheme)
        if not path.startswith("mtp."):
            by_block[block_of(path)] = scheme
    return Quantization("modelopt", tuple(schemes), by_block=by_block)


def _mxfp4(config: Config) -> Quantization:
    scheme = Scheme("fp4", group_size=32)
    all_but_experts = "re:(?!.*experts)"
    return Quantization("mxfp4", (scheme,), ignored=(all_but_experts,))


def _gguf(config: Config) -> Quantization:
    return Quantization("gguf", schemes=())  # each matrix has a type of its own


_FORMATS: dict[str, Callable[[Config], Quantization]] = {
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "awq": _awq,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
    "gguf": _gguf,
}


def _stored_config(checkpoint: Checkpoint) -> Config | None:
    config = {} if checkpoint.is_mistral_format else checkpoint.read_config()
    text_config = config.get("text_config") or {}
    for owner in (config, text_config):
        stored = owner.get("quantization_config") or owner.get("compression_config")
        if isinstance(stored, dict) and "quant_algo" in stored:
            return {"quant_method": "modelopt"} | stored
        if stored:
            return stored
    beside = checkpoint.read_json("hf_quant_config.json")  # older ModelOpt writes only this
    if not beside:
        return None
    return beside.get("quantization", {}) | {"quant_method": "modelopt"}


def _at_load(checkpoint: Checkpoint) -> Quantization | None:
    """Return what the setting `quantization` asks of a checkpoint that is not quantised."""
    wanted = checkpoint.quantization
    if not wanted or wanted == "gguf":  # a GGUF file may hold plain numbers
        return None
    if wanted not in AT_LOAD:
        name = checkpoint.name
        raise LoadError(f"`quantization` is {wanted}, but {name} is not quantised; try fp8, int8 or int4")
    return Quantization(method=None, schemes=(AT_LOAD[wanted],))


def read_quantization(checkpoint: Checkpoint) -> Quantization | None:
    """Return how the weights are, or are to be, quantised. Raise for a format that we cannot read."""
    name = checkpoint.name
    wanted = checkpoint.quantization
    config = _stored_config(checkpoint)
    if not config:
        return _at_load(checkpoint)
    if not isinstance(config, dict):
        raise LoadError(f"the `quantization_config` of {name} is malformed: it is not an object")
    method = str(config.get("quant_method")).lower()
    if method == "gguf" and not checkpoint.gguf:
        raise LoadError(f"the config of {name} says that it is in GGUF; name the GGUF file as the model")
    try:
        _require(method in _FORMATS, f"{method}, unlike {', '.join(_FORMATS)},")
        found = _FORMATS[method](config)
    except LoadError as error:
        raise LoadError(f"{name} is quantised, and {error}") from error
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise LoadError(f"the `quantization_config` of {name} is malformed: {error!r}") from error
    # vLLM's names may add a kernel to the format, as `gptq_marlin` does.
    if wanted and wanted.partition("_")[0] != method:
        raise LoadError(
            f"`quantization` is {wanted}, but {name} is in the format {method}; leave the setting out"
        )
    ignored = list(found.ignored)
    for key in _IGNORE_LISTS:
        ignored += config.get(key) or []
    return replace(found, ignored=tuple(ignored))
