"""What a runner needs of LoRA. Start-up hands it a `LoRAManager`, which fulfils these protocols."""

from collections.abc import Container, Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from despina.engine.request import AdapterIdentity


class EncoderVariant(Protocol):
    """One adapter's changes to the media encoder."""

    def applied(self) -> AbstractContextManager[None]:
        """Return a context in which the encoder has these changes."""


class Adapters(Protocol):
    """A model's adapters. Each has a number, and 0 stands for the base model."""

    num_slots: int  # for the adapters that can share a step
    changes_embeddings: bool
    changes_head: bool
    identities: dict[int, AdapterIdentity]  # by number. It follows `add` and `remove`

    @property
    def variants(self) -> Mapping[int, EncoderVariant]:
        """The adapters that change the encoder, by number. The mapping follows `add` and `remove`."""

    def activate(self, in_use: set[int]) -> None:
        """Get the adapters `in_use` ready for the next steps."""

    def selected(
        self, adapters: Tensor, present: Container[int] | None = None
    ) -> AbstractContextManager[None]:
        """Return a context in which each row of a call to the decoder gets its entry of `adapters`.

        `present` has the numbers among `adapters`, if the host knows them.
        """

    def prepare(self, name: str, shown_folder: str, files: Mapping[str, np.ndarray]) -> Any:
        """Read an adapter for `add`. This changes nothing, so steps may run meanwhile."""

    def add(self, number: int, adapter: Any) -> None:
        """Serve a prepared `adapter` under `number`."""

    def remove(self, number: int) -> None:
        """Free an adapter that no request uses."""
