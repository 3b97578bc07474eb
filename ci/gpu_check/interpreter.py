"""Let triton 3.6's interpreter run with NumPy 2.5."""

from typing import Any


def mend_interpreter() -> None:
    """Convert a kernel's scalars to integers with `item`.

    The interpreter keeps a scalar as an array of shape [1], and calls `int` on it for a loop's bounds.
    NumPy 2.5 refuses that. triton 3.8 no longer does it.
    """
    import triton
    from triton.runtime import interpreter

    if not triton.__version__.startswith("3.6."):
        return
    patch_tensor = interpreter._patch_lang_tensor

    def patch_with_item(tensor: type, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_with_item
