"""The ways in which a model's weights are quantised, in a checkpoint or at load."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from despina.engine.ops.quantized_weight import Scheme

# By the value of the setting `quantization`.
AT_LOAD = {
    "fp8": Scheme("fp8", rounds_inputs=True),
    "int8": Scheme("int8"),
    "int4": Scheme("int4", group_size=32, has_zeros=True),
}
HEAD_SCHEME = AT_LOAD["int8"]  # of the LM head, with any of those


def block_of(path: str) -> str | None:
    """Name the block of a decoder layer, such as `3.mlp.experts`, that holds the module at `path`.

    The name is the same in a checkpoint and in our modules, whose prefixes and fused matrices differ.
    """
    found = re.search(r"\blayers\.(\d+\.\w+(?:\.experts\b)?)", path)
    return found[1] if found else None


def _matches(pattern: str, path: str) -> bool:
    """Match `path` against a regular expression that starts with `re:`, or else a part of it by name."""
    if pattern.startswith("re:"):
        return bool(re.match(pattern.removeprefix("re:"), path))
    return fnmatchcase(f".{path}.", f"*.{pattern.strip('.')}.*")


@dataclass(frozen=True)
class Quantization:
    """How a whole model is quantised, by its `quantization_config` or by the setting `quantization`."""

    method: str | None  # the checkpoint's format; None if it is quantised at load
    schemes: tuple[Scheme, ...]
    ignored: tuple[str, ...] = ()
    zero_offset: int = 0  # GPTQ's first format stores each zero point less one
    offsets_words: bool = False  # GPTQModel subtracts those ones from whole words, with borrows
    # With mixed precision, the scheme of each block that is quantised.
    by_block: Mapping[str | None, Scheme] = field(default_factory=dict)

    @property
    def scheme_at_load(self) -> Scheme | None:
        """The scheme that the user has asked for, or None if the checkpoint is already quantised."""
        return None if self.method else self.schemes[0]

    def expected_scheme(self, path: str) -> Scheme | None:
        """Say how the config quantises the layer at `path`. It serves where no weights are read."""
        if not self.schemes or self.ignores(path):
            return None
        if self.by_block:
            return self.by_block.get(block_of(path))
        return self.schemes[0]

    def ignores(self, path: str) -> bool:
        """Return whether the module at `path` is listed as unquantised, by name or by pattern."""
        return any(_matches(pattern, path) for pattern in self.ignored)
