"""Loads a model of one of our families: builds it, and streams its weights in one tensor at a time."""

import logging
from collections.abc import Iterable
from typing import cast

import torch
from torch import Tensor, nn

from despina.engine.layers.decoder import Decoder
from despina.engine.layers.linear import Linear, PackedLinearMethod
from despina.engine.layers.model import Model, building_on
from despina.engine.layers.spec import DecoderSpec, Shard
from despina.engine.layers.tower import Encoder
from despina.engine.models.family import Family
from despina.engine.models.media_family import MediaFamily
from despina.engine.models.native.building import build_model_to_fill, empty_encoder, tower_layers
from despina.engine.models.native.filling import EMBEDDINGS_PREFIX, HEAD_PREFIX, fill_weights, rename_weight
from despina.engine.models.weight_files import WeightFiles
from despina.engine.ops.interface import Ops
from despina.engine.quantization.at_load import ModelParts, choose_schemes, on_device
from despina.engine.quantization.formats import Weights
from despina.engine.quantization.method import QuantizedMethod, product_of
from despina.engine.quantization.rounding import quantize
from despina.engine.quantization.schemes import HEAD_SCHEME
from despina.engine.quantization.stored_matrix import Matrix, StoredMatrix

logger = logging.getLogger(__name__)

# Training leaves these beside the model, as TRL does its value head. Neither logits nor embeddings pass them.
_OTHER_HEADS = ("v_head.", "value_head.", "score.", "classifier.", "qa_outputs.", "medusa_head.")
_MTP_LAYERS = ("mtp.", "model.mtp.", "model.mtp_layers.")  # for multi-token prediction


class _StoredWeights:
    """A checkpoint's weights, under the names that they have in a model with a head.

    A base model is saved without the prefix `model.`, so that is put back.
    """

    def __init__(self, family: Family) -> None:
        self._family = family
        self._files = WeightFiles(family)
        has_prefix = any(name.startswith("model.") for name in self._files.names)
        self._is_base_model = not has_prefix and not family.checkpoint.is_mistral_format

    def _full_name(self, name: str) -> str:
        if self._is_base_model and not name.startswith("lm_head."):
            return f"model.{name}"
        return name

    def has(self, prefix: str) -> bool:
        """Return whether our name for any weight starts with `prefix`."""
        for name in self._files.names:
            renamed = rename_weight(self._family, self._full_name(name))
            if renamed.startswith(prefix):
                return True
        return False

    def read(self, device: torch.device) -> Weights:
        """Yield the model's weights. Those of its pooling heads are loaded apart."""
        skipped = _OTHER_HEADS + _MTP_LAYERS + self._family.own_recipe().weight_prefixes()
        for name, weight in self._files.stored(device):
            if not name.startswith(skipped):
                yield self._full_name(name), weight


def _loaded_matrix(layer: Linear) -> Matrix | None:
    """Return none for a layer that has been packed already."""
    if isinstance(layer.method, QuantizedMethod):
        return next(iter(layer.method.parts.values()))
    return getattr(layer, "weight", None)


def _head_equals_embeddings(decoder: Decoder) -> bool:
    if decoder.lm_head is None:
        return False
    head = _loaded_matrix(decoder.lm_head)
    table = _loaded_matrix(decoder.embed_tokens)
    if isinstance(head, Tensor) and isinstance(table, Tensor):
        return torch.equal(head, table)
    return False


def quantize_tied_head(model: Model, family: Family) -> None:
    """Give a tied head codes of its own, where the embeddings stay in 16 bits."""
    if not family.quantization or not family.quantization.scheme_at_load or not model.can_generate:
        return
    decoder = cast(Decoder, model.decoder)
    table = decoder.embed_tokens
    if decoder.lm_head is None and hasattr(table, "weight"):
        codes = quantize(table.weight, on_device(HEAD_SCHEME, model.device))
        product = product_of(model.ops, codes, None, model.like)
        table.method = PackedLinearMethod(product)


def load_model(
    family: Family,
    ops: Ops,
    device: torch.device,
    dtype: torch.dtype,
    shard: Shard = Shard(),
) -> Model:
    """Load this rank's share of the checkpoint. One that has no head gives only embeddings."""
    stored = _StoredWeights(family)
    spec = cast(DecoderSpec, family.decoder_spec())
    # Of two tied weights, safetensors' `save_model` keeps the one whose name sorts first, which is the head.
    head_as_embeddings = spec.tied_head and not stored.has(EMBEDDINGS_PREFIX)
    stores_head = stored.has(HEAD_PREFIX) and not head_as_embeddings

    model = build_model_to_fill(family, ops, device, dtype, shard, stores_head=stores_head, is_random=False)
    decoder = cast(Decoder, model.decoder)
    if decoder.lm_head and not stores_head:
        decoder.lm_head = None
        model.can_generate = False
        if family.generates:
            name = family.checkpoint.name
            logger.warning("%s has no weights for its head, so it gives only embeddings", name)

    fill_weights(model, family, stored.read(device), head_as_embeddings)
    if _head_equals_embeddings(decoder):  # a tied head that was stored all the same
        decoder.lm_head = None
    quantize_tied_head(model, family)
    return model


def load_encoder(
    family: MediaFamily,
    ops: Ops,
    like: Tensor,
    weights: Iterable[tuple[str, Tensor | StoredMatrix]],
) -> Encoder:
    """Load only the family's encoder, for a model whose decoder runs in transformers' code.

    `like` has the model's device and dtype.
    """
    with building_on(like.device, like.dtype):
        encoder = empty_encoder(family, ops).requires_grad_(requires_grad=False)
    if family.quantization and family.quantization.scheme_at_load:
        parts = ModelParts(towers=tower_layers(encoder))
        schemes = choose_schemes(parts, family.quantization.scheme_at_load, like.device)
        for layer, scheme in schemes.items():
            method = QuantizedMethod(like, scheme)
            method.install(cast(Linear, layer))
    # This gives its weights the names that they have in a Model.
    holder = nn.ModuleDict({"encoder": encoder})
    fill_weights(holder, family, weights)
    return encoder
