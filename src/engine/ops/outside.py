"""The order in which other libraries' kernels are tried, and the environment variable that changes it.

The order is fixed. A race at load would let timing noise change a model's outputs between restarts.
"""

import os
from collections.abc import Iterable
from typing import TypeVar

from despina.engine.ops.interface import OutsideExperts, OutsideProduct
from despina.errors import LoadError

VARIABLE = "DESPINA_OUTSIDE_KERNELS"
DEFAULT_ORDER = ("scaled_mm", "scaled_grouped_mm")

Kernel = TypeVar("Kernel", OutsideProduct, OutsideExperts)


def allowed_names() -> tuple[str, ...]:
    """Return the names of the outside kernels that may be used, with the first choice first."""
    value = os.environ.get(VARIABLE, "auto")
    if value == "auto":
        return DEFAULT_ORDER
    if value == "none":
        return ()
    names = tuple(name.strip() for name in value.split(","))
    are_known = set(names).issubset(DEFAULT_ORDER)
    has_repeats = len(set(names)) < len(names)
    if not are_known or has_repeats:
        raise LoadError(
            f"{VARIABLE} is {value!r}; it must be auto, none, "
            f"or some of these names, each once and with commas between them: {', '.join(DEFAULT_ORDER)}"
        )
    return names


def in_order(kernels: Iterable[Kernel]) -> list[Kernel]:
    """Return those of `kernels` that may be used, with the first choice first."""
    by_name = {kernel.name: kernel for kernel in kernels}
    return [by_name[name] for name in allowed_names() if name in by_name]
