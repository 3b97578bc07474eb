"""Deep-stack features in transformers' code: further rows of an image, which later layers add to its tokens.

The models add them through a boolean index, which waits for the device and so cannot be in a graph. A step
has zeros for its text in their place, and adds them to all its rows.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from despina.engine.models.transformers.language_model_call import Arguments

_AFTER_LAYERS = "deepstack_visual_embeds"  # a list, as in Qwen3-VL
_BEFORE_LAYERS = "deepstack_features"  # a dict by the layer's index, as in Granite Vision
_TOKEN_MASKS = ("visual_pos_masks", "vision_mask")
DEEPSTACK_ARGUMENTS = (_AFTER_LAYERS, _BEFORE_LAYERS, *_TOKEN_MASKS)


def deepstack_layers(config: Any) -> list[int]:
    """Return the indices of the layers whose input gets features. The one past the last is the final norm."""
    layer_map = getattr(config, "deepstack_layer_map", None)
    if layer_map:
        layers = {layer for _, layer in layer_map}
        return sorted(layers.union(getattr(config, "spatial_target_layers", None) or ()))
    tower = getattr(config, "vision_config", None)
    num_features = len(getattr(tower, "deepstack_visual_indexes", None) or ())
    return list(range(1, num_features + 1))


def deepstack_features(arguments: Arguments, layers: Sequence[int], is_media: Tensor) -> list[Tensor]:
    """Return what the language model's `arguments` add to the media tokens at each of `layers`."""
    by_layer = dict(arguments.get(_BEFORE_LAYERS) or {})
    by_layer.update(enumerate(arguments.get(_AFTER_LAYERS) or (), start=1))
    if not by_layer:
        return []
    if sorted(by_layer) != list(layers):
        raise ValueError(f"its deep-stack features go to the layers {sorted(by_layer)}, unlike in its config")
    for name in _TOKEN_MASKS:
        mask = arguments.get(name)
        if mask is not None and not torch.equal(mask.view(len(is_media), -1)[:, 0], is_media):
            raise ValueError("its deep-stack features go to other tokens than its placeholders")
    return [by_layer[layer] for layer in layers]


@contextmanager
def adding_features(model: Any, features: Sequence[Tensor]) -> Iterator[None]:
    """Have `model`'s next run add `features`, each [tokens, hidden], to the inputs of their layers."""
    with ExitStack() as hooks:
        if features:
            language_model = model.get_decoder()
            layers = language_model.layers
            for index, rows in zip(deepstack_layers(model.config), features, strict=True):
                if index > len(layers):  # the model drops these too
                    break
                module = layers[index] if index < len(layers) else language_model.norm
                hooks.enter_context(module.register_forward_pre_hook(partial(_add, rows)))
        yield


def _add(rows: Tensor, module: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    hidden_states, *others = arguments
    return (hidden_states + rows, *others)
