"""The changes that a runner takes while it serves. They are plain data, and go to every rank."""

import msgspec
import numpy as np


class AddAdapter(msgspec.Struct, tag=True):
    """Add a LoRA adapter, under a `number` that has never been used."""

    number: int
    name: str
    folder: str  # for messages only
    files: dict[str, np.ndarray]  # the bytes of each, by name


class RemoveAdapter(msgspec.Struct, tag=True):
    """Free a LoRA adapter that no request uses."""

    number: int


Command = AddAdapter | RemoveAdapter
