"""Those checks of a load that need no weights, so that `despina plan` refuses what the load would."""

import logging
from typing import Any

import torch

from despina.engine.layers.experts import FusedExperts
from despina.engine.models.transformers.encoder import HfEncoder
from despina.engine.models.transformers.family import HfFamily
from despina.engine.models.transformers.loader import check_window
from despina.engine.models.transformers.media import HfVisionFamily
from despina.engine.models.transformers.sharding import sharding_plan
from despina.engine.models.transformers.source import on_meta
from despina.engine.models.transformers.trace import state_shapes, trace_model
from despina.errors import LoadError, describe

logger = logging.getLogger(__name__)

_SCANNING_TYPES = {"linear_attention", "mamba", "hybrid"}  # of the layers that do more than convolve


def check_without_weights(family: HfFamily, model: Any, num_ranks: int) -> None:
    """Trace `model`, which is on the meta device, and raise if its shapes and masks rule it out."""
    config = model.config.get_text_config(decoder=True)
    spec = family.decoder_spec()
    try:
        _check_ranks(model, num_ranks)
        _check_states(model, config)
        check_window(config, spec, trace_model(model, token_id=0))
    except LoadError as error:
        raise family.refusal(describe(error)) from error
    except Exception as error:
        logger.debug("The model reads its tensors' values, so only a load can tell: %s", describe(error))


def check_pictures_without_weights(family: HfVisionFamily) -> None:
    """Raise if a prompt with images gives the language model more than the engine follows."""
    sample = family.sample_prompt().inputs
    inputs = {name: torch.from_numpy(array) for name, array in sample.items()}
    try:
        arguments = family.rules.arguments(inputs)
    except Exception as error:
        logger.debug("The model needs its pixels, so only a load can tell: %s", describe(error))
        return
    if arguments.get("inputs_embeds") is None:  # as some models have it when they get no pixels
        return
    try:
        HfEncoder(on_meta(family, torch.float32), family).check_arguments(arguments, inputs)
    except ValueError as error:
        remedy = "to serve only text, set `limit_mm_per_prompt` to 0 for `image`"
        raise family.refusal(f"{error}; {remedy}") from error


def _check_ranks(model: Any, num_ranks: int) -> None:
    has_experts = any(isinstance(module, FusedExperts) for module in model.modules())
    if num_ranks > 1 and not (has_experts or sharding_plan(model, num_ranks)):
        raise LoadError("its `tp_plan` has no layer that we can shard; set `tensor_parallel_size` to 1")


def _check_states(model: Any, config: Any) -> None:
    """Refuse recurrent layers that call none of our scans. A load finds them by the values that they mix."""
    if _SCANNING_TYPES.isdisjoint(getattr(config, "layer_types", None) or ()):
        return
    if all(state.kind == "conv" for state in state_shapes(model)):
        raise LoadError("it mixes tokens outside attention, in a kind of recurrent layer that we lack")
