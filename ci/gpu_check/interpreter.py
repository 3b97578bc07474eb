"""Adjusts Triton's interpreter, which runs the GPU kernels on a CPU: faster, and fit for NumPy 2.5."""

from dataclasses import replace
from functools import cache
from typing import Any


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

    if triton.__version__.startswith("3.6."):
        # It calls `int` on an array of shape [1] for a loop's bounds, which NumPy 2.5 refuses.
        patch_tensor = interpreter._patch_lang_tensor

        def patch_with_item(tensor: type, scope: Any) -> None:
            patch_tensor(tensor, scope)
            scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

        interpreter._patch_lang_tensor = patch_with_item
