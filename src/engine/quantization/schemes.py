"""The ways in which a model's weights are quantised, in a checkpoint or at load."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

Kind = Literal["int4", "int8", "fp4", "fp8"]


class Scheme(NamedTuple):
    """One way in which matrices are quantised."""

    kind: Kind
    group_size: int = 0  # the columns that share a scale; 0 is all
    block_rows: int = 1  # the rows that share a scale; 0 is all
    has_zeros: bool = False  # it is asymmetric
    rounds_inputs: bool = False  # activations may be quantised too

    @property
    def bits(self) -> int:
        return int(self.kind[-1])


AT_LOAD = {
    "fp8": Scheme("fp8", rounds_inputs=True),
    "int8": Scheme("int8"),
    "int4": Scheme("int4", 32, has_zeros=True),
}
HEAD_SCHEME = AT_LOAD["int8"]  # of the LM head, with any of those


def scheme_at_load(scheme: Scheme, path: str, num_layers: int) -> Scheme:
    """Return the scheme of the layer at `path`. The first and last `down_proj` lose the most in 4 bits."""
    is_fragile = re.search(rf"\blayers\.(0|{num_layers - 1})\.mlp\.down_proj$", path)
    return HEAD_SCHEME if is_fragile and scheme is AT_LOAD["int4"] else scheme


def block_of(path: str) -> str | None:
    """Name the block of a decoder layer, such as `3.mlp.experts`, that holds the module at `path`.

    The name is the same in a checkpoint and in our modules, whose prefixes and fused matrices differ.
    """
    found = re.search(r"\blayers\.(\d+\.\w+(?:\.experts\b)?)", path)
    return found[1] if found else None


@dataclass(frozen=True)
class Quantization:
    method: str | None  # the checkpoint's format; None if it is quantised at load
    schemes: tuple[Scheme, ...]
    ignored: tuple[str, ...] = ()
    zero_offset: int = 0  # GPTQ's first format stores each zero point less one
    offsets_words: bool = False  # GPTQModel subtracts those ones from whole words, with borrows
    # With mixed precision, the scheme of each block that is quantised.
    by_block: Mapping[str | None, Scheme] = field(default_factory=dict)

    def expected_scheme(self, path: str) -> Scheme | None:
        """Say how the layer at `path` is quantised. Estimates and random weights have only this."""
        if not self.schemes or self.ignores(path):
            return None
        return self.by_block.get(block_of(path)) if self.by_block else self.schemes[0]

    def ignores(self, path: str) -> bool:
        """Return whether the module at `path` is listed as unquantised, by name or by pattern."""
        return any(
            re.match(one[3:], path)
            if one.startswith("re:")
            else fnmatchcase(f".{path}.", f"*.{one.strip('.')}.*")
            for one in self.ignored
        )
