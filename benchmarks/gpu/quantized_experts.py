"""Time whole steps of a model whose experts are published quantised: Qwen3.5, gpt-oss or Gemma 4.

Their codes are drawn on the device, so the host never holds them.
"""

from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.gpu.limits import decode_seconds, first_token_seconds, start_core
from benchmarks.gpu.report import Report
from benchmarks.gpu.shapes import write_checkpoint
from benchmarks.gpu.timing import measure_ceilings
from despina.engine.config.checkpoint import Checkpoint
from despina.engine.config.settings import Settings
from despina.engine.models.registry import load_family
from despina.engine.models.transformers.family import HfFamily
from despina.engine.models.transformers.random_weights import quantized_shapes


class Served(NamedTuple):
    title: str
    checkpoint: str  # its name in `shapes.py`
    overrides: dict[str, object]  # of its config
    tiny_overrides: dict[str, object]  # which make the tiny model's widths whole groups
    bytes_per_code: float  # as published, with its share of the scales
    pool_bytes: int  # of KV and states, for 64 streams


def _fp8_by_block(side: int) -> dict[str, object]:
    return {
        "quant_method": "fp8",
        "weight_block_size": [side, side],
        "modules_to_not_convert": ["in_proj_a", "in_proj_b"],  # which have fewer rows than a block
    }


MODELS = {
    "qwen3_5": Served(
        title="Qwen3.5-35B-A3B in FP8",
        checkpoint="qwen3_5_moe",
        overrides={"quantization_config": _fp8_by_block(128)},
        tiny_overrides={
            "quantization_config": _fp8_by_block(16),
            "text_config": {"moe_intermediate_size": 32},
        },
        bytes_per_code=1 + 4 / 128**2,
        pool_bytes=16 << 30,  # a stream's recurrent state takes 66 MiB, and it may hold two
    ),
    "gpt_oss": Served(
        title="gpt-oss-120b in MXFP4",
        checkpoint="gpt_oss",
        overrides={"quantization_config": {"quant_method": "mxfp4"}},
        tiny_overrides={"hidden_size": 64, "intermediate_size": 64},
        bytes_per_code=1 / 2 + 1 / 32,
        pool_bytes=3 << 30,
    ),
    "gemma4": Served(
        title="Gemma 4 26B-A4B in NVFP4",
        checkpoint="gemma4",
        overrides={
            "quantization_config": {
                "quant_method": "modelopt",
                "quant_algo": "NVFP4",
                "ignore": ["self_attn", "mlp", "router"],  # which leaves the experts
            }
        },
        tiny_overrides={},
        bytes_per_code=1 / 2 + 1 / 16,
        pool_bytes=8 << 30,
    ),
}


def settings_of(served: Served, scratch: Path, is_tiny: bool) -> Settings:
    return Settings(
        model=str(write_checkpoint(served.checkpoint, scratch, is_tiny)),
        load_format="dummy",
        hf_overrides=served.overrides | served.tiny_overrides if is_tiny else served.overrides,
        limit_mm_per_prompt={"image": 0, "video": 0},
        max_model_len=1024 if is_tiny else 8192,
        max_num_seqs=64,
        kv_cache_memory_bytes=16 << 20 if is_tiny else served.pool_bytes,
    )


def in_transformers_code(settings: Settings) -> HfFamily:
    """Return the family whose modules are named as in the checkpoint, so that its weights can be counted."""
    return load_family(replace(Checkpoint.open(settings), model_impl="transformers"))


def step_bytes(family: HfFamily, bytes_per_code: float) -> float:
    """Count the bytes of weights that one stream's step reads: its own experts, and all else but the tower.

    The weights that are not quantised count as 16 bits.
    """
    with torch.device("meta"):
        model = family.model_class._from_config(deepcopy(family.config))
    quantized = quantized_shapes(model, family.quantization)
    in_step = {*model.get_decoder().modules(), model.get_output_embeddings()} - {model.get_input_embeddings()}
    config = family.config.get_text_config(decoder=True)
    top_k = getattr(config, "top_k_experts", None) or config.num_experts_per_tok
    total = 0.0
    for path, module in model.named_modules():
        if module not in in_step:
            continue
        for name, weight in module.named_parameters(recurse=False):
            count = top_k * weight[0].numel() if path.endswith(".experts") else weight.numel()
            is_coded = path in quantized and "bias" not in name
            total += count * (bytes_per_code if is_coded else 2)
    return total


def run(report: Report, scratch: Path) -> None:
    served = MODELS[report.part]
    num_tokens = 16 if report.is_tiny else 256
    length = 64 if report.is_tiny else 4096
    ceilings = measure_ceilings(report)
    torch.cuda.empty_cache()  # gpt-oss needs nearly all of 80 GB
    settings = settings_of(served, scratch, report.is_tiny)
    num_bytes = step_bytes(in_transformers_code(settings), served.bytes_per_code)
    core = start_core(settings)
    with report.attempt(name := f"{served.title}, one stream"):
        seconds = decode_seconds(core, [32], num_tokens)
        report.figure(name, 100 * num_bytes / seconds / ceilings.bandwidth, "% of bandwidth", at_least=60)
        report.figure(f"{name}, speed", 1 / seconds, "tok/s")
    with report.attempt(name := f"{served.title}, 64 streams"):
        report.figure(name, 64 / decode_seconds(core, [32] * 64, num_tokens), "tok/s")
    with report.attempt(name := f"{served.title}, prefill of 4k"):
        report.figure(name, 1000 * first_token_seconds(core, [], length, 5), "ms")
