"""Run parts of the GPU check, on random weights. ci/gpu.sh starts a process of this for each."""

import argparse
import gc
import importlib
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.gpu.report import Report
from despina.engine.system.lifetime import freeze_gc

_PARTS = ("serve", "attention", "limits", "tower", "stall", "experts", "quantized", "speculation", "products")
_MODULES = {name: name for name in _PARTS}
_MODULES["latent"] = "attention_kinds"
_MODULES["hybrid"] = "hybrid"
_MODULES["offload"] = "offload"
_MODULES["gguf"] = "gguf_types"
_MODULES["retrieval"] = "retrieval"
_MODULES |= dict.fromkeys(("qwen3_5", "gpt_oss", "gemma4"), "quantized_experts")
_MODULES |= dict.fromkeys(("llama", "paligemma", "pixtral", "fuyu", "mllama"), "against_generate")


def run_part(part: str, is_tiny: bool) -> Report:
    report = Report(part, is_tiny)
    with tempfile.TemporaryDirectory() as scratch, report.attempt(part):
        gc.disable()
        module = importlib.import_module(f"benchmarks.gpu.{_MODULES[part]}")
        freeze_gc()  # as the engine process does
        module.run(report, Path(scratch))
    return report


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=_MODULES)
    parser.add_argument(
        "--tiny", action="store_true", help="tiny models and few requests; the figures mean nothing"
    )
    arguments = parser.parse_args()
    os.environ["DESPINA_OPS"] = "kernels"  # a fallback must fail, not be measured
    reports = [run_part(part, arguments.tiny) for part in arguments.parts]
    return int(any(report.has_failed for report in reports))


if __name__ == "__main__":
    sys.exit(main())
