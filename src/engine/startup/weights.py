"""Chooses a model's dtype and ops, and has its back end load it and prove it right."""

from collections.abc import Callable
from dataclasses import replace

import torch

from despina.engine.config.settings import Settings
from despina.engine.layers.model import Model
from despina.engine.layers.spec import ModelSpec
from despina.engine.layers.tower import BLOCK_SIZE
from despina.engine.models.backend import LoadOptions
from despina.engine.models.family import Family
from despina.engine.models.media_family import MediaFamily, served_media
from despina.engine.models.registry import load_backend
from despina.engine.models.weight_files import WeightFiles
from despina.engine.ops.interface import Ops, OpShapes
from despina.engine.ops.quantized_weight import FP8
from despina.engine.ops.selection import select_ops
from despina.engine.pooling.checkpoint_recipe import read_recipe
from despina.engine.pooling.head_weights import load_pooler
from despina.engine.startup.device import choose_dtype, split_dtype


def load_weights(
    family: Family,
    settings: Settings,
    device: torch.device,
    spec: ModelSpec,
    wait_for_device: Callable[[], None] = lambda: None,
) -> Model:
    """Load the share of `family`'s model that `spec` describes."""
    chosen = choose_dtype(
        settings.dtype,
        stored=family.config.dtype,
        device=device,
        overflows_float16=spec.overflows_float16,
        is_encoder=not spec.has_kv_cache,
    )
    dtype, precision = split_dtype(chosen, device)
    kv_dtype = None if settings.kv_cache_dtype == "auto" else FP8
    seed = None
    if settings.load_format == "dummy":
        seed = settings.seed or 0

    def choose_ops(spec: ModelSpec) -> Ops:
        """Choose ops that serve the decoder and the tower. A back end may know more than the config says."""
        decoder_shapes = spec.op_shapes(device, dtype, settings.block_size)
        decoder_shapes = replace(decoder_shapes, precision=precision, kv_dtype=kv_dtype)
        shapes = _for_each_kind_of_attention(decoder_shapes, spec)
        tower = None
        if isinstance(family, MediaFamily) and spec.shard.rank == 0:  # the other ranks have no encoder
            tower = family.tower_spec()
        if tower:
            tower_shapes = tower.op_shapes(device, dtype, BLOCK_SIZE)
            shapes.append(replace(tower_shapes, precision=precision))
        return select_ops(*shapes)

    options = LoadOptions(
        device=device,
        dtype=dtype,
        precision=precision,
        shard=spec.shard,
        seed=seed,
        choose_ops=choose_ops,
        wait_for_device=wait_for_device,
    )
    backend = load_backend(family)
    recipe = read_recipe(family, settings)
    model = backend.load(options)
    model.can_generate &= family.generates
    model.pooler = load_pooler(family, recipe, device, seed)
    backend.prove(model, settings.block_size, served_media(family, settings))
    return model


def _for_each_kind_of_attention(shapes: OpShapes, spec: ModelSpec) -> list[OpShapes]:
    """Vary `shapes` by the layers' heads. Only the first keeps the other ops, which need just one check."""
    fitted = [spec.fit_shapes(shapes, layer) for layer in spec.attention_layers]
    first, *others = dict.fromkeys(fitted)
    all_shapes = [first]
    for other in others:
        attention_only = replace(other, router=None, gate=None, states=())
        all_shapes.append(attention_only)
    return all_shapes


def use_fp8_cache(model: Model, family: Family, has_random_weights: bool) -> None:
    """Have `model` keep its keys and values in FP8, scaled as its checkpoint says."""
    model.kv_dtype = FP8
    scales = {} if has_random_weights else WeightFiles(family).kv_scales()
    model.decoder.set_kv_scales(scales)
