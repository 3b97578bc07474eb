"""Builds a family's modules, with empty weights, and makes them ready for the form that the weights take."""

from dataclasses import replace
from typing import cast

import torch
from torch import nn
from transformers.initialization import no_init_weights

from despina.engine.layers.decoder import Decoder
from despina.engine.layers.experts import ExpertLinear
from despina.engine.layers.linear import Linear, UnpackedLinearMethod, VocabParallelEmbedding
from despina.engine.layers.model import Model, building_on
from despina.engine.layers.spec import DecoderSpec, Shard
from despina.engine.layers.tower import Encoder
from despina.engine.models.family import Family
from despina.engine.models.media_family import MediaFamily
from despina.engine.ops.interface import Ops
from despina.engine.ops.quantized_weight import MIN_GROUP, Scheme
from despina.engine.quantization.at_load import ModelParts, choose_schemes
from despina.engine.quantization.method import QuantizedMethod


def empty_encoder(family: MediaFamily, ops: Ops) -> Encoder:
    """Build the family's encoder, without drawing weights for its modules from transformers."""
    # This imports transformers' model code, so a text model is built without it.
    with no_init_weights():
        return family.build_encoder(ops)


def _replace_torch_linears(model: Model) -> None:
    """Put our linear layers into the projectors that are transformers' modules."""
    for path, module in list(model.named_modules()):
        if type(module) is nn.Linear:
            has_bias = module.bias is not None
            linear = Linear(module.in_features, module.out_features, has_bias)
            model.set_submodule(path, linear)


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
    if stores_head:
        spec = replace(spec, tied_head=False)
    with building_on(device, dtype):
        encoder = None
        if isinstance(family, MediaFamily) and shard.rank == 0:
            encoder = empty_encoder(family, ops)
        decoder = family.decoder_class(spec, ops)
        model = Model(decoder, encoder, ops, decoder.norm.weight)
        model.can_generate = family.generates
        _replace_torch_linears(model)
        return model.eval().requires_grad_(requires_grad=False)


def _linear_layers(owner: nn.Module) -> list[Linear]:
    return [module for module in owner.modules() if isinstance(module, Linear)]


def tower_layers(owner: nn.Module) -> list[Linear]:
    """Return the linear layers of all the towers in `owner`."""
    layers = []
    for module in owner.modules():
        if isinstance(module, Encoder):
            for stack in module.layer_stacks():
                layers += _linear_layers(stack)
    return layers


def _projections(decoder: Decoder) -> dict[str, Linear]:
    """Return the linear layers that may be quantised, but for the experts, by their paths."""
    return {path: layer for path, layer in decoder.lora_targets().items() if layer.is_quantizable}


def _experts(decoder: Decoder) -> dict[str, Linear]:
    return {path: layer for path, layer in decoder.named_modules() if isinstance(layer, ExpertLinear)}


def expected_schemes(model: Model, family: Family) -> dict[Linear, Scheme]:
    """Say how the config quantises each of the decoder's layers. It serves where no weights are read.

    A layer that fuses several matrices goes by its first.
    """
    if not family.quantization:
        return {}
    decoder = cast(Decoder, model.decoder)
    schemes = {}
    for path, layer in (_projections(decoder) | _experts(decoder)).items():
        matrix_path, matrix = next(iter(layer.matrices(path).items()))
        scheme = family.quantization.expected_scheme(family.stored_path(matrix_path))
        _, width = matrix.shape
        if scheme and width % (scheme.group_size or MIN_GROUP) == 0:
            schemes[layer] = scheme
    return schemes


def _schemes_at_load(model: Model, family: Family) -> dict[nn.Module, Scheme]:
    """Return the scheme of each layer whose matrices come in 16 bits, and are to be quantised."""
    quantization = family.quantization
    if not quantization or not quantization.scheme_at_load:
        return {}
    decoder = cast(Decoder, model.decoder)
    parts = ModelParts(
        num_layers=len(decoder.layers),
        decoder=_projections(decoder),
        experts=list(_experts(decoder).values()),
        head=decoder.head if family.generates else decoder.lm_head,
        towers=tower_layers(model),
    )
    return choose_schemes(parts, quantization.scheme_at_load, model.device)


def _can_pack_early(layer: Linear) -> bool:
    """A bias may come later, experts are packed together, and a head may turn out to be tied."""
    return layer.bias is None and not isinstance(layer, ExpertLinear | VocabParallelEmbedding)


def build_model_to_fill(
    family: Family,
    ops: Ops,
    device: torch.device,
    dtype: torch.dtype,
    shard: Shard,
    *,
    stores_head: bool,
    is_random: bool,
) -> Model:
    """Build the model that a load fills.

    If it is quantised, or runs on the CPU's kernels, its layers never hold a dense matrix of the model's
    dtype. They collect their matrices as those are stored, through a QuantizedMethod.
    """
    quantization = family.quantization
    has_cpu_kernels = ops.record is not None
    if not quantization and (is_random or not has_cpu_kernels):
        return build_model(family, ops, device, dtype, stores_head, shard)

    # On the host, an empty tensor takes no memory until it is written.
    host = torch.device("cpu")
    model = build_model(family, ops, host, dtype, stores_head, shard)
    model.like = model.like.to(device)
    model.is_quantized = quantization is not None
    schemes = _schemes_at_load(model, family)
    coded = expected_schemes(model, family) if is_random else {}
    for layer in _linear_layers(model):
        is_table = model.decoder.is_looked_up(layer)
        if isinstance(layer.method, UnpackedLinearMethod):
            continue
        if is_table and not (has_cpu_kernels or family.checkpoint.gguf):  # it stays a plain matrix
            continue
        if is_random and layer not in schemes and layer not in coded:
            continue
        scheme = schemes.get(layer)
        method = QuantizedMethod(model.like, scheme, stays_narrow=has_cpu_kernels)
        method.install(layer, is_table)
        if has_cpu_kernels and _can_pack_early(layer):
            method.pack_early(layer, ops)
    return model.to(device)
