"""Says whether a loaded model gives a request the same bits in any batch."""

import logging

from despina.engine.layers.decoder import Decoder
from despina.engine.layers.linear import Linear, LinearMethod
from despina.engine.layers.model import Model
from despina.engine.ops.slow_paths import current_record

logger = logging.getLogger(__name__)

_MAX_RANKS = 2  # a sum of two numbers has no order


def _unpacked_layer(model: Model) -> str | None:
    """Return the path of a layer that PyTorch multiplies by, since the kernels could not pack it."""
    for path, module in model.named_modules():
        if isinstance(module, Linear) and type(module.method) is LinearMethod:
            return path
    return None


def batch_dependence(model: Model) -> str | None:
    """Say why the rounding of `model`'s results may depend on a step's other rows. Return None if it cannot.

    Call this during the load, since it reads which kernels have failed their checks.
    """
    if model.device.type != "cpu":
        return "a GPU's kernels divide their sums by the size of the batch"
    if not model.ops.is_batch_invariant:
        return "PyTorch's ops run in place of the CPU's kernels"
    if current_record().failed_checks:
        return "a kernel for quantised weights has failed its check"
    if not isinstance(model.decoder, Decoder):
        return "the model runs in transformers' code"
    if model.shard.num_ranks > _MAX_RANKS:
        return f"more than {_MAX_RANKS} ranks add up their results in an order that depends on the batch"
    unpacked = _unpacked_layer(model)
    if unpacked:
        return f"PyTorch multiplies by {unpacked}, whose width is odd"
    return None


def settle_batch_invariance(model: Model) -> None:
    """Set `model.is_batch_invariant`, and log why if it is false."""
    cause = batch_dependence(model)
    model.is_batch_invariant = cause is None
    if cause:
        logger.info("A request's rounding may depend on its batch, since %s", cause)
