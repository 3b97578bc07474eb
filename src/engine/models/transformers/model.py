"""A loaded model in transformers' code."""

from functools import cached_property
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from despina.engine.layers.linear import Linear
from despina.engine.layers.model import Model
from despina.engine.models.transformers.decoder import HfDecoder


class HfModel(Model):
    """A model whose decoder wraps one of transformers'."""

    decoder: HfDecoder

    def process_weights_after_loading(self) -> None:
        super().process_weights_after_loading()
        # A packed layer has no `weight`, but models ask for its dtype. One that reads it fails the proof.
        for layer in self.modules():
            if isinstance(layer, Linear) and not hasattr(layer, "weight"):
                not_a_number = self.like.new_full((), torch.nan)
                layer.weight = not_a_number.expand(layer.out_size, layer.in_size)

    @property
    def weight_prefixes(self) -> list[str]:
        return [f"{self.decoder.model.base_model_prefix}."]

    def current_weight_name(self, name: str) -> str:
        return rename_source_key(name, self._renamings, [])[0]

    @cached_property
    def _renamings(self) -> list[Any]:
        conversions = get_model_conversion_mapping(self.decoder.model)
        return [change for change in conversions if isinstance(change, WeightRenaming)]
