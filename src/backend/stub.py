"""Setup and checks for the Python interpreter that Triton embeds, its "stub"."""

import contextlib
import locale
import logging
import os
import sys
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils
from packaging.version import Version

from despina.errors import LoadError


def use_utf8() -> None:
    """Set a UTF-8 locale. The stub always starts in ASCII, in which parts of torch fail to import."""
    with contextlib.suppress(locale.Error):
        locale.setlocale(locale.LC_CTYPE, "C.UTF-8")


class _TritonHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        message = f"[despina] {self.format(record)}"
        if record.levelno >= logging.ERROR:
            pb_utils.Logger.log_error(message)
        elif record.levelno >= logging.WARNING:
            pb_utils.Logger.log_warn(message)
        else:
            pb_utils.Logger.log_info(message)


def forward_logs() -> None:
    """Send Despina's log lines to Triton's log."""
    logger = logging.getLogger("despina")
    if not logger.handlers:
        logger.addHandler(_TritonHandler())
        logger.setLevel(logging.INFO)
        logger.propagate = False


def check_numpy() -> None:
    """Raise LoadError if a stub built for NumPy 1 runs under NumPy 2: it would abort at the first request.

    Such a stub starts and reports ready. Trying a tensor could abort too, so search the stub's executable:
    a pybind11 that supports only NumPy 1 names that version's module in full.
    """
    if Version(np.__version__).major < 2:
        return
    program = Path("/proc/self/exe").read_bytes()
    if b"numpy.core.multiarray" in program and b"numpy._core" not in program:
        raise LoadError(
            "this Triton's Python backend was built for NumPy 1, and cannot work with "
            f"NumPy {np.__version__}. Install NumPy 1: {sys.executable} -m pip install 'numpy<2'"
        )


def may_unload_models() -> bool:
    """Return False if our parent is a tritonserver that is not in explicit model control mode.

    Triton 2.51 does not refuse `unload_model` there, but crashes the stub. A program that embeds Triton has
    flags of its own, so it counts as willing.
    """
    program, *flags = Path(f"/proc/{os.getppid()}/cmdline").read_bytes().split(b"\0")
    if not program.endswith(b"tritonserver"):
        return True
    values = [flag.rpartition(b"=")[2].lower() for flag in flags]
    return b"explicit" in values
