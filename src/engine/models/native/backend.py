"""The back end of our own families, whose models are built from our layers."""

from collections.abc import Sequence
from typing import Any

import torch

from despina.engine.layers.model import Model
from despina.engine.layers.spec import Shard
from despina.engine.models.backend import Backend, LoadOptions, ModelSize, saved_bytes
from despina.engine.models.family import Family
from despina.engine.models.media_family import MediaFamily
from despina.engine.models.native.building import build_model, expected_schemes
from despina.engine.models.native.loader import load_model
from despina.engine.models.native.random_weights import random_model
from despina.engine.ops.reference import REFERENCE_OPS


class NativeBackend(Backend[Family]):
    """Builds the decoder and the tower that a family's specs describe."""

    description = "as a family of ours"

    def load(self, options: LoadOptions) -> Model:
        family = self.family
        shard = options.shard
        ops = options.choose_ops(family.decoder_spec().sharded(shard))
        options.wait_for_device()
        if options.seed is None:
            model = load_model(family, ops, options.device, options.dtype, shard)
        else:
            model = random_model(family, ops, options.device, options.dtype, options.seed, shard)
        model.process_weights_after_loading()
        return model

    def size(self, dtype: torch.dtype, shard: Shard) -> ModelSize:
        spec = self.family.decoder_spec().sharded(shard)
        weight_bytes = self._weight_bytes(dtype, Shard())
        rank_weight_bytes = self._weight_bytes(dtype, shard)
        quantization = self.family.quantization
        if quantization and quantization.method == "gguf":  # its weights take what they take in the file
            stored_bytes = self.family.config.quantization_config["weight_bytes"]
            rank_weight_bytes = rank_weight_bytes * stored_bytes // weight_bytes
            weight_bytes = stored_bytes
        return ModelSize(
            weight_bytes=weight_bytes,
            rank_weight_bytes=rank_weight_bytes,
            layers=spec.attention_layers,
            states=spec.states,
        )

    def prove(self, model: Model, block_size: int, media: Sequence[MediaFamily]) -> None:
        """Do nothing. The tests compare each family with transformers, and the kernels check themselves."""

    def _weight_bytes(self, dtype: torch.dtype, shard: Shard) -> int:
        meta = torch.device("meta")
        model = build_model(self.family, REFERENCE_OPS, meta, dtype, stores_head=False, shard=shard)
        decoder: Any = model.decoder
        quantization = self.family.quantization
        total = sum(parameter.nbytes for parameter in model.parameters())
        for layer, scheme in expected_schemes(model, self.family).items():
            total -= saved_bytes(layer, dtype, scheme)
        if not (quantization and quantization.scheme_at_load):
            return total
        # The head becomes int8. A tied one becomes an int8 copy of the embeddings.
        if decoder.lm_head:
            return total - decoder.lm_head.weight.numel()
        if not model.can_generate:
            return total
        return total + decoder.embed_tokens.weight.numel()
