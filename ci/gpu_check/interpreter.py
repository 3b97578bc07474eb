"""Adjusts Triton's interpreter, which runs the GPU kernels on a CPU: faster, and fit for NumPy 2.5."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cache
from typing import Any


def _reuse_fields(kind: Any, key_of: Callable[..., Hashable], own: tuple[str, ...] = ()) -> None:
    """Run the constructor of `kind` once for each key. The first arguments, named `own`, are not shared."""
    construct, known = kind.__init__, dict[Hashable, dict[str, Any]]()

    def __init__(self: Any, *arguments: Any) -> None:
        if (key := key_of(*arguments)) not in known:
            construct(self, *arguments)
            known[key] = {name: value for name, value in vars(self).items() if name not in own}
        vars(self).update(known[key])
        vars(self).update(zip(own, arguments, strict=False))

    kind.__init__ = __init__


@cache
def adjust_interpreter() -> None:
    import triton
    from triton.runtime import interpreter

    # It computes an overflow check for each integer operation, and then drops it, as `debug` is off.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)

    # It patches triton.language again for each call inside a kernel. Once for each module is enough.
    launch, patch_lang, patched = interpreter.GridExecutor.__call__, interpreter._patch_lang, set()

    def launch_anew(*arguments: Any, **options: Any) -> None:
        patched.clear()
        launch(*arguments, **options)

    def patch_lang_once(function: Any) -> Any:
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch_lang(function)

    interpreter.GridExecutor.__call__, interpreter._patch_lang = launch_anew, patch_lang_once

    # It spends much of its time in building the same types and shapes again.
    core, np_dtype_of, np_dtypes = triton.language.core, interpreter._get_np_dtype, dict[str, Any]()
    _reuse_fields(core.block_type, lambda one, shape: (one.name, *[getattr(n, "value", n) for n in shape]))
    _reuse_fields(core.tensor, lambda _, kind: kind.name, own=("handle",))

    def known_np_dtype(kind: Any) -> Any:
        if kind.name not in np_dtypes:
            np_dtypes[kind.name] = np_dtype_of(kind)
        return np_dtypes[kind.name]

    interpreter._get_np_dtype = known_np_dtype

    if triton.__version__.startswith("3.6."):
        # It calls `int` on an array of shape [1] for a loop's bounds, which NumPy 2.5 refuses.
        patch_tensor = interpreter._patch_lang_tensor

        def patch_with_item(tensor: type, scope: Any) -> None:
            patch_tensor(tensor, scope)
            scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

        interpreter._patch_lang_tensor = patch_with_item
