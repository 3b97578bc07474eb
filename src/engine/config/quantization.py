"""What a checkpoint's `quantization_config`, or the `quantization` setting, says about its weights."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any, Literal, NamedTuple

from despina.engine.config.checkpoint import Checkpoint
from despina.errors import LoadError

Kind = Literal["int4", "int8", "fp4", "fp8"]


class Scheme(NamedTuple):
    """One way in which matrices are quantised."""

    kind: Kind
    group_size: int = 0  # the columns that share a scale; 0 is all
    block_rows: int = 1  # the rows that share a scale; 0 is all
    has_zeros: bool = False  # it is asymmetric
    rounds_inputs: bool = False  # activations may be quantised too

    @property
    def bits(self) -> int:
        return int(self.kind[-1])


AT_LOAD = {
    "fp8": Scheme("fp8", rounds_inputs=True),
    "int8": Scheme("int8"),
    "int4": Scheme("int4", 32, has_zeros=True),
}
HEAD_SCHEME = AT_LOAD["int8"]  # of the LM head, with any of those


def scheme_at_load(scheme: Scheme, path: str, num_layers: int) -> Scheme:
    """Return the scheme of the layer at `path`. The first and last `down_proj` lose the most in 4 bits."""
    is_fragile = re.search(rf"\blayers\.(0|{num_layers - 1})\.mlp\.down_proj$", path)
    return HEAD_SCHEME if is_fragile and scheme is AT_LOAD["int4"] else scheme


@dataclass(frozen=True)
class Quantization:
    method: str | None  # the checkpoint's format; None if it is quantised at load
    schemes: tuple[Scheme, ...]
    ignored: tuple[str, ...] = ()
    zero_offset: int = 0  # GPTQ's first format stores each zero point less one
    offsets_words: bool = False  # GPTQModel subtracts those ones from whole words, with borrows

    def ignores(self, path: str) -> bool:
        """Return whether the module at `path` is listed as unquantised, by name or by pattern."""
        return any(
            re.match(one[3:], path)
            if one.startswith("re:")
            else fnmatchcase(f".{path}.", f"*.{one.strip('.')}.*")
            for one in self.ignored
        )


def _require(is_supported: object, what: str) -> None:
    if not is_supported:
        raise LoadError(f"{what} is not supported")


def _group_scheme(group: dict[str, Any]) -> Scheme:
    weights, inputs = group["weights"], group.get("input_activations") or {}
    kind: Any = {"int": "int", "float": "fp"}.get(weights.get("type", "int"), "other") + str(
        weights["num_bits"]
    )
    _require(kind in ("int4", "int8", "fp4", "fp8"), f"compressed-tensors' {kind}")
    size, strategy = max(weights.get("group_size") or 0, 0), weights.get("strategy")
    rows, columns = weights.get("block_structure") or (int(bool(size) or strategy == "channel"), size)
    rounds_inputs = inputs.get("num_bits") == weights["num_bits"] == 8
    return Scheme(kind, columns, rows, not weights.get("symmetric", True), rounds_inputs)


def _compressed_tensors(config: dict[str, Any]) -> Quantization:
    _require(not config.get("transform_config"), "compressed-tensors' `transform_config`")
    sparsity = (config.get("sparsity_config") or {}).get("format", "dense")
    _require(sparsity == "dense", f"compressed-tensors' {sparsity}")
    groups = (group for group in (config.get("config_groups") or {}).values() if group.get("weights"))
    return Quantization("compressed-tensors", tuple(map(_group_scheme, groups)))


def _fp8(config: dict[str, Any]) -> Quantization:
    rows, columns = config.get("weight_block_size") or (0, 0)
    return Quantization("fp8", (Scheme("fp8", columns, rows, rounds_inputs=True),))


def _awq(config: dict[str, Any]) -> Quantization:
    layout, bits = str(config.get("version") or config.get("format") or "gemm").lower(), config.get("bits", 4)
    _require(
        layout == "gemm" and bits == 4 and config.get("zero_point", True), f"AWQ's {layout} of {bits} bits"
    )
    return Quantization("awq", (Scheme("int4", max(config.get("group_size", 128), 0), has_zeros=True),))


def _gptq(config: dict[str, Any]) -> Quantization:
    layout = config.get("checkpoint_format") or config.get("format") or "gptq"
    _require(layout in ("gptq", "gptq_v2") and not config.get("is_marlin_format"), f"GPTQ's {layout} format")
    dynamic, schemes = config.get("dynamic") or {}, []
    for one in [config, *(config | changes for changes in dynamic.values())]:
        _require(one["bits"] in (4, 8), f"GPTQ of {one['bits']} bits")
        kind: Kind = "int4" if one["bits"] == 4 else "int8"
        schemes.append(Scheme(kind, max(one.get("group_size", -1), 0), has_zeros=not one.get("sym", True)))
    ignored = tuple(f"re:{pattern[2:]}" for pattern in dynamic if pattern.startswith("-:"))
    by_gptqmodel = "gptqmodel" in str((config.get("meta") or {}).get("quantizer"))
    return Quantization("gptq", tuple(schemes), ignored, int(layout == "gptq"), by_gptqmodel)


def _modelopt(config: dict[str, Any]) -> Quantization:
    schemes = {"FP8": Scheme("fp8", 0, 0, rounds_inputs=True), "NVFP4": Scheme("fp4", 16)}
    _require((name := config.get("quant_algo")) in schemes, f"ModelOpt's {name}")
    return Quantization("modelopt", (schemes[str(name)],))


_FORMATS: dict[str, Callable[[dict[str, Any]], Quantization]] = {
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "awq": _awq,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": lambda _: Quantization("mxfp4", (Scheme("fp4", 32),), ("re:(?!.*experts)",)),
}


def _stored_config(checkpoint: Checkpoint) -> dict[str, Any] | None:
    config = {} if checkpoint.is_mistral_format else checkpoint.read_config()
    for owner in (config, config.get("text_config") or {}):
        if own := owner.get("quantization_config") or owner.get("compression_config"):
            return (
                {"quant_method": "modelopt"} | own if isinstance(own, dict) and "quant_algo" in own else own
            )
    beside = checkpoint.read_json("hf_quant_config.json")  # older ModelOpt writes only this
    return beside and beside.get("quantization", {}) | {"quant_method": "modelopt"}


def read_quantization(checkpoint: Checkpoint) -> Quantization | None:
    """Return how the weights are, or are to be, quantised. Raise for a format that we cannot read."""
    name, wanted = checkpoint.name, checkpoint.quantization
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
    lists = ("ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules")
    return replace(found, ignored=(*found.ignored, *(one for key in lists for one in config.get(key) or ())))
