"""A loaded model, as either back end gives it to the runner."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any, Protocol
from weakref import WeakSet

import torch
from torch import Tensor, nn

from despina.engine.config.recipe import last_token_recipe
from despina.engine.layers.decoder import PagedDecoder
from despina.engine.layers.experts import FusedExperts
from despina.engine.layers.linear import Linear
from despina.engine.layers.pooler import Pooler
from despina.engine.layers.tower import Encoder
from despina.engine.ops.interface import Ops


class Proof(Protocol):
    """A check that a `ModelRunner` gives the logits that its model should. The runner must be idle."""

    def has_room(self, runner: Any) -> bool:
        """Say whether the context and the KV pool of `runner` can hold the check's requests."""

    def check(self, runner: Any) -> None:
        """Raise a LoadError if the logits are wrong. `runner` is idle again afterwards."""


class Model(nn.Module):
    """A decoder, perhaps an encoder of media, and the ops that they run on."""

    def __init__(self, decoder: PagedDecoder, encoder: Encoder | None, ops: Ops, like: Tensor) -> None:
        super().__init__()
        self.like = like.detach()  # any tensor on the model's device and of its dtype
        self.decoder = decoder
        self.encoder = encoder
        self.ops = ops
        self.shard = decoder.spec.shard
        self.can_generate = True  # not without a head; the model then gives only embeddings
        recipe = last_token_recipe(decoder.spec.embedding_size or decoder.spec.hidden_size)
        self.pooler = Pooler(recipe.heads, steps={})  # start-up replaces it by the checkpoint's own
        self.precision = ops.precision or like.dtype  # the `dtype` that the user sees
        self.is_quantized = False
        self.is_batch_invariant = False  # a request gets the same bits in any batch; start-up finds out
        self.kv_dtype = self.precision
        self.proof: Proof | None = None  # if its back end wants the graphs checked
        self._packed: WeakSet[nn.Module] = WeakSet()

    @property
    def weight_prefixes(self) -> list[str]:
        """The prefixes, beside the usual ones, that an adapter's names for the weights may lack."""
        return []

    def current_weight_name(self, name: str) -> str:
        """Return the model's name for a weight that an older version of transformers called `name`."""
        return name

    @property
    def num_decoder_weights(self) -> int:
        """Count the weights in the decoder's linear layers, packed or not."""
        return sum(layer.in_size * layer.out_size for layer in self._decoder_linears())

    @cached_property
    def flops_per_token(self) -> int:
        """Estimate the FLOPs that one token costs this rank's decoder."""
        active_weights = 0.0
        for layer in self._decoder_linears():
            active_weights += layer.in_size * layer.out_size * layer.active_share
        return int(2 * active_weights)

    def _decoder_linears(self) -> list[Linear]:
        return [module for module in self.decoder.modules() if isinstance(module, Linear)]

    def process_weights_after_loading(self) -> None:
        """Let each layer repack its weights into the form that its kernel reads."""
        self.pack(self)

    def pack(self, module: nn.Module) -> None:
        """Repack the layers in `module`, unless that has been done. All its weights must have been loaded."""
        if module in self._packed:
            return
        self._packed.add(module)
        for child in module.children():
            self.pack(child)
        if isinstance(module, FusedExperts):
            module.pack(self.like)
            # Its kernel may have given way to the reference.
            if self.ops.capturable and module.ops and not module.ops.capturable:
                self.ops = replace(self.ops, capturable=False)
        elif isinstance(module, Linear):
            # Embeddings are looked up in their plain weight. Only the CPU's kernels can read a packed one.
            keeps_weight = self.decoder.is_looked_up(module) and not self.ops.record
            if keeps_weight and self.decoder.lm_head and hasattr(module, "weight"):
                return  # they are not the head too, so nothing multiplies by them
            module.method.process_weights_after_loading(module, self.ops, keeps_weight=keeps_weight)

    @property
    def device(self) -> torch.device:
        return self.like.device

    @property
    def dtype(self) -> torch.dtype:
        return self.like.dtype


@contextmanager
def building_on(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """Make new modules' weights on `device` and in `dtype`."""
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        with device:
            yield
    finally:
        torch.set_default_dtype(previous)
