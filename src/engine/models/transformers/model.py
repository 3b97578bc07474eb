"""A loaded model in transformers' code."""

from functools import cached_property

import torch

from despina.engine.layers.linear import Linear, UnpackedLinearMethod
from despina.engine.layers.model import Model
from despina.engine.models.transformers.compat import WeightNames
from despina.engine.models.transformers.decoder import HfDecoder
from despina.engine.models.transformers.fusers.attention import make_up_projections_dense


def stand_in_for_packed_weights(owner: torch.nn.Module, like: torch.Tensor) -> None:
    """Give each packed layer a `weight`, since models ask for its dtype. One that reads it gets NaN."""
    for layer in owner.modules():
        if isinstance(layer, Linear) and not hasattr(layer, "weight"):
            not_a_number = like.new_full((), torch.nan)
            layer.weight = not_a_number.expand(layer.out_size, layer.in_size)


def _leave_wider_layers_unpacked(owner: torch.nn.Module, like: torch.Tensor) -> None:
    """Leave their weights to the layers that stay in float32, since a model casts their inputs to match."""
    for layer in owner.modules():
        if isinstance(layer, Linear) and hasattr(layer, "weight"):
            is_wider = layer.weight.dtype.itemsize > like.dtype.itemsize
            if is_wider:
                layer.method = UnpackedLinearMethod()


class HfModel(Model):
    """A model whose decoder wraps one of transformers'."""

    decoder: HfDecoder

    def process_weights_after_loading(self) -> None:
        make_up_projections_dense(self.decoder, self.like)
        _leave_wider_layers_unpacked(self, self.like)
        super().process_weights_after_loading()
        stand_in_for_packed_weights(self, self.like)

    @property
    def weight_prefixes(self) -> list[str]:
        return [f"{self.decoder.model.base_model_prefix}."]

    def current_weight_name(self, name: str) -> str:
        return self._weight_names.renamed(name)

    @cached_property
    def _weight_names(self) -> WeightNames:
        return WeightNames(self.decoder.model)
