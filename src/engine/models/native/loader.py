"""Builds a family's modules on the device, and streams its weights into them one tensor at a time."""

import logging
import re
from collections.abc import Iterable
from dataclasses import replace
from operator import itemgetter
from typing import cast

import torch
from torch import Tensor, nn
from transformers.initialization import no_init_weights

from despina.engine.layers.decoder import Decoder
from despina.engine.layers.experts import ExpertLinear
from despina.engine.layers.linear import (
    Linear,
    PackedLinearMethod,
    UnpackedLinearMethod,
    VocabParallelEmbedding,
    WeightSlot,
)
from despina.engine.layers.model import Model, building_on
from despina.engine.layers.spec import DecoderSpec, Shard
from despina.engine.layers.tower import Encoder, Tower
from despina.engine.models.family import Family
from despina.engine.models.media_family import MediaFamily
from despina.engine.models.weight_files import WeightFiles
from despina.engine.ops.interface import Ops
from despina.engine.ops.quantized_weight import quantize
from despina.engine.ops.slow_paths import report_unquantized
from despina.engine.quantization.method import Matrix, QuantizedMethod, product_of
from despina.engine.quantization.schemes import HEAD_SCHEME, Quantization, Scheme, scheme_at_load
from despina.errors import LoadError

logger = logging.getLogger(__name__)

# Old checkpoints store these, though they follow from the config.
_DERIVED = re.compile(r"\.(inv_freq|cos_cached|sin_cached|position_ids)$")
# Training leaves these beside the model, as TRL does its value head. Neither logits nor embeddings pass them.
_OTHER_HEADS = ("v_head.", "value_head.", "score.", "classifier.", "qa_outputs.", "medusa_head.")
_MTP_LAYERS = ("mtp.", "model.mtp.", "model.mtp_layers.")  # for multi-token prediction
_HEAD = "decoder.lm_head."
_EMBEDDINGS = "decoder.embed_tokens."


def empty_encoder(family: MediaFamily, ops: Ops) -> Encoder:
    with no_init_weights():  # which imports transformers' model code, so text models do without it
        return family.build_encoder(ops)


def build_model(
    family: Family,
    ops: Ops,
    device: torch.device,
    dtype: torch.dtype,
    stores_head: bool,
    shard: Shard = Shard(),
) -> Model:
    """Build the modules, with empty weights. A stored head is used, whatever the config says of tying."""
    spec = family.decoder_spec().sharded(shard)
    assert isinstance(spec, DecoderSpec)
    with building_on(device, dtype):
        encoder = empty_encoder(family, ops) if isinstance(family, MediaFamily) and shard.rank == 0 else None
        decoder = Decoder(replace(spec, tied_head=spec.tied_head and not stores_head), ops)
        model = Model(decoder, encoder, ops, decoder.norm.weight)
        for path, module in list(model.named_modules()):
            if type(module) is nn.Linear:  # in one of transformers' projectors
                linear = Linear(module.in_features, module.out_features, module.bias is not None)
                model.set_submodule(path, linear)
        return model.eval().requires_grad_(False)


def _weight_slots(model: nn.Module) -> dict[str, WeightSlot]:
    """Say where each of the checkpoint's tensors goes. Outside the linear layers, all are replicated."""
    linears = {path: module for path, module in model.named_modules() if isinstance(module, Linear)}
    others = (item for item in model.state_dict().items() if item[0].rpartition(".")[0] not in linears)
    slots = {name: WeightSlot(tensor, tensor.shape) for name, tensor in others}
    return slots | {name: slot for path in linears for name, slot in linears[path].weight_slots(path).items()}


def rename_weight(family: Family, name: str) -> str:
    for pattern, replacement in family.weight_renames:
        name = re.sub(pattern, replacement, name)
    return name


def format_names(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def _converted(family: Family, name: str, weight: Matrix) -> Iterable[tuple[str, Matrix]]:
    """Apply `family.convert_weight`. For codes, see what it does to a matrix of row numbers."""
    if isinstance(weight, Tensor):
        return family.convert_weight(name, weight)
    numbers = torch.arange(1, weight.shape[0] + 1, device=weight.codes.device)[:, None].expand(weight.shape)
    parts = list(family.convert_weight(name, numbers))
    if not all(part.shape[1:] == weight.shape[1:] and part[:, 0].all() for _, part in parts):  # as by padding
        report_unquantized("the family pads or reshapes them as they load", name)
        return family.convert_weight(name, weight.dequantize(torch.float32))
    return [
        (own, weight if part is numbers else weight.map_rows(itemgetter(part[:, 0] - 1)))
        for own, part in parts
    ]


def fill_weights(
    model: Model | nn.ModuleDict,
    family: Family,
    weights: Iterable[tuple[str, Matrix]],
    head_as_embeddings: bool = False,
) -> None:
    """Load `weights` into `model`. Raise unless they fill each parameter exactly once, with none extra."""
    slots = _weight_slots(model)
    left_over = []
    lacks_encoder = isinstance(model, Model) and model.shard.rank > 0
    for stored_name, weight in weights:
        renamed = rename_weight(family, stored_name)
        if head_as_embeddings:
            renamed = renamed.replace(_HEAD, _EMBEDDINGS)
        if _DERIVED.search(stored_name) or (lacks_encoder and renamed.startswith("encoder.")):
            continue
        for name, tensor in _converted(family, renamed, weight):
            if (slot := slots.pop(name, None)) is None:
                is_idle = family.quantization and name.endswith(".bias") and not cast(Tensor, tensor).any()
                left_over += [] if is_idle else [stored_name]  # GPTQ gives every layer a bias
            elif tensor.shape != slot.stored_shape:
                shapes = f"{list(tensor.shape)}, but the config implies {list(slot.stored_shape)}"
                raise LoadError(f"the weight {stored_name} has the shape {shapes}")
            else:
                slot.load(tensor)
    faults = {"missing": list(slots), "left over": left_over}
    if found := "; ".join(f"{fault}: {format_names(names)}" for fault, names in faults.items() if names):
        raise LoadError(f"the weights of {family.checkpoint.name} do not match its config; {found}")


def _model_to_fill(
    family: Family,
    ops: Ops,
    device: torch.device,
    dtype: torch.dtype,
    stores_head: bool,
    shard: Shard,
    is_random: bool,
) -> Model:
    """Build the model. If it is quantised, or for the CPU's kernels, layers collect their matrices."""
    quantization = family.quantization
    has_cpu_kernels = ops.record is not None
    if not quantization and (is_random or not has_cpu_kernels):
        return build_model(family, ops, device, dtype, stores_head, shard)
    # The host backs no page of an empty tensor.
    model = build_model(family, ops, torch.device("cpu"), dtype, stores_head, shard)
    model.like = model.like.to(device)
    model.is_quantized = quantization is not None
    schemes = _schemes(model, quantization, is_random) if quantization else {}
    for layer in (one for one in model.modules() if isinstance(one, Linear)):
        is_table = model.decoder.is_looked_up(layer)
        stays = isinstance(layer.method, UnpackedLinearMethod) or (is_table and not has_cpu_kernels)
        if not stays and (layer in schemes or not is_random):
            (method := QuantizedMethod(model.like, schemes.get(layer), has_cpu_kernels)).install(
                layer, is_table
            )
            # A bias may come later, experts are packed together, and a head may turn out to be tied.
            waits = layer.bias is not None or isinstance(layer, ExpertLinear | VocabParallelEmbedding)
            if has_cpu_kernels and not waits:
                method.pack_early(layer, ops)
    return model.to(device)


def _schemes(model: Model, quantization: Quantization, is_random: bool) -> dict[object, Scheme]:
    """Choose how each layer is quantised as it loads."""
    if not quantization.schemes or (quantization.method and not is_random):
        return {}
    decoder = cast(Decoder, model.decoder)
    scheme = quantization.schemes[0]
    experts = (layer for layer in model.modules() if isinstance(layer, ExpertLinear))
    schemes: dict[object, Scheme] = dict.fromkeys(experts, scheme)
    for path, layer in decoder.lora_targets().items():
        schemes[layer] = scheme_at_load(scheme, path, len(decoder.layers))
    if not quantization.method:
        schemes[decoder.lm_head or decoder.embed_tokens] = HEAD_SCHEME
        if model.ops.record and scheme.kind != "fp8":  # a CPU multiplies integers faster
            towers = (one for one in model.modules() if isinstance(one, Tower))
            schemes |= {layer: HEAD_SCHEME for tower in towers for layer in tower.modules()}
    return schemes


def _quantize_tied_head(model: Model, family: Family) -> None:
    """Give a tied head codes of its own, where the embeddings stay in 16 bits."""
    decoder = cast(Decoder, model.decoder)
    table = decoder.embed_tokens
    is_due = family.quantization and not family.quantization.method
    if is_due and not decoder.lm_head and hasattr(table, "weight"):
        codes = quantize(table.weight, HEAD_SCHEME)
        table.method = PackedLinearMethod(product_of(model.ops, codes, None, model.like))


def _loaded(layer: Linear) -> Matrix:
    return (
        next(iter(layer.method.parts.values())) if isinstance(layer.method, QuantizedMethod) else layer.weight
    )


def load_model(
    family: Family, ops: Ops, device: torch.device, dtype: torch.dtype, shard: Shard = Shard()
) -> Model:
    files = WeightFiles(family)
    # A base model is saved without the prefix that it has inside the model with a head.
    has_prefix = family.checkpoint.is_mistral_format or any(name.startswith("model.") for name in files.names)

    def full(name: str) -> str:
        return name if has_prefix or name.startswith("lm_head.") else f"model.{name}"

    def stores(part: str) -> bool:
        return any(rename_weight(family, full(name)).startswith(part) for name in files.names)

    # Of two tied weights, safetensors' `save_model` keeps the one whose name sorts first, which is the head.
    head_as_embeddings = cast(DecoderSpec, family.decoder_spec()).tied_head and not stores(_EMBEDDINGS)
    stores_head = stores(_HEAD) and not head_as_embeddings
    model = _model_to_fill(family, ops, device, dtype, stores_head, shard, is_random=False)
    decoder = cast(Decoder, model.decoder)
    if decoder.lm_head and not stores_head:
        decoder.lm_head = None
        model.can_generate = False
        logger.warning("%s has no weights for its head, so it gives only embeddings", family.checkpoint.name)
    skipped = _OTHER_HEADS + _MTP_LAYERS
    weights = ((full(name), weight) for name, weight in files.weights(device) if not name.startswith(skipped))
    fill_weights(model, family, weights, head_as_embeddings)
    head = decoder.lm_head and _loaded(decoder.lm_head)
    table = _loaded(decoder.embed_tokens)
    if isinstance(head, Tensor) and isinstance(table, Tensor) and torch.equal(head, table):
        decoder.lm_head = None  # a tied head that was stored all the same
    _quantize_tied_head(model, family)
    return model


def random_model(
    family: Family, ops: Ops, device: torch.device, dtype: torch.dtype, seed: int, shard: Shard = Shard()
) -> Model:
    model = _model_to_fill(family, ops, device, dtype, False, shard, is_random=True)
    generator = torch.Generator(device).manual_seed(seed)
    for name, parameter in model.named_parameters():
        is_scale = parameter.dim() == 1 and name.endswith("weight")
        parameter.normal_(1.0 if is_scale else 0.0, 0.02, generator=generator)
    for slot in _weight_slots(model).values() if model.is_quantized else ():
        if not isinstance(slot, WeightSlot):
            slot.load(model.like.new_empty(slot.stored_shape).normal_(0, 0.02, generator=generator))
    _quantize_tied_head(model, family)
    return model
