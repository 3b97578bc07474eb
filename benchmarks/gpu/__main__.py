"""The GPU targets, on random weights of real shapes. ci/gpu.sh runs this, one part a process."""

import argparse
import os
import tempfile
from pathlib import Path

import torch

from benchmarks.gpu import against_generate, limits
from benchmarks.gpu.shapes import REAL, write_checkpoint


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=["limits", *REAL])
    parser.add_argument(
        "--tiny", action="store_true", help="tiny models and few requests; the figures mean nothing"
    )
    arguments = parser.parse_args()
    if torch.cuda.is_available():
        os.environ["DESPINA_OPS"] = "kernels"  # a fallback must fail, not be measured
    for part in arguments.parts:
        with tempfile.TemporaryDirectory() as scratch:
            folder = write_checkpoint("llama" if part == "limits" else part, Path(scratch), arguments.tiny)
            if part == "limits":
                print(torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU")
                limits.measure(folder, arguments.tiny)
            else:
                against_generate.measure(part, folder, arguments.tiny)


if __name__ == "__main__":
    main()
