"""The back end that runs a model in transformers' own code (vLLM's "Transformers backend")."""

from collections.abc import Sequence
from typing import Any

import torch

from despina.engine.kv_cache.spec import AttentionLayer
from despina.engine.layers.model import Model
from despina.engine.layers.spec import Shard
from despina.engine.models.backend import Backend, LoadOptions, ModelSize, weight_bytes
from despina.engine.models.media_family import MediaFamily
from despina.engine.models.transformers.family import HfFamily
from despina.engine.models.transformers.loader import empty_hf_model, load_hf_model
from despina.engine.models.transformers.media import HfVisionFamily
from despina.engine.models.transformers.proof import prove_model
from despina.engine.models.transformers.sharding import is_tied, splits_heads
from despina.engine.models.transformers.trace import state_shapes
from despina.engine.models.transformers.weightless import (
    check_pictures_without_weights,
    check_without_weights,
)
from despina.engine.ops.interface import StateShape


class HfBackend(Backend[HfFamily]):
    """Runs any model that transformers has, with our attention, linear layers and fused ops put into it."""

    description = "in transformers' code, if it passes the proof at load"

    def load(self, options: LoadOptions) -> Model:
        options.wait_for_device()
        model = load_hf_model(self.family, options)
        model.process_weights_after_loading()
        return model

    def size(self, dtype: torch.dtype, shard: Shard) -> ModelSize:
        family = self.family
        layers = family.decoder_spec().sharded(shard).attention_layers  # with the heads of all ranks
        whole = empty_hf_model(family, dtype, Shard())
        check_without_weights(family, whole, shard.num_ranks)
        share = whole
        if shard.num_ranks > 1:
            share = empty_hf_model(family, dtype, shard)
        if splits_heads(whole, shard.num_ranks):
            layers = [_with_own_kv_heads(layer, shard) for layer in layers]
        states: tuple[StateShape, ...] = ()
        if family.is_recurrent:
            states = state_shapes(whole)
        return ModelSize(
            weight_bytes=self._weight_bytes(whole, dtype, is_tied(whole)),
            rank_weight_bytes=self._weight_bytes(share, dtype, is_tied(whole)),
            layers=layers,
            states=states,
        )

    def check_media(self, media: Sequence[MediaFamily]) -> None:
        for part in media:
            if isinstance(part, HfVisionFamily):
                check_pictures_without_weights(part)

    def prove(self, model: Model, block_size: int, media: Sequence[MediaFamily]) -> None:
        prove_model(model, self.family, block_size, media)

    def _weight_bytes(self, model: Any, dtype: torch.dtype, has_tied_head: bool) -> int:
        quantization = self.family.quantization
        total = weight_bytes(model, model.get_decoder(), dtype, quantization)
        head = model.get_output_embeddings()
        if has_tied_head and not is_tied(model):  # its share is a view of the whole embeddings
            total -= head.weight.nbytes
        if not (quantization and quantization.scheme_at_load and head):
            return total
        # The head becomes int8. A tied one becomes an int8 copy of the embeddings.
        if has_tied_head:
            return total + head.weight.numel()
        return total - head.weight.numel()


def _with_own_kv_heads(layer: AttentionLayer, shard: Shard) -> AttentionLayer:
    own_heads = shard.share_of(layer.spec.num_kv_heads)
    spec = layer.spec._replace(num_kv_heads=len(own_heads))
    return layer._replace(spec=spec)
