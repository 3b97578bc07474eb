"""Time Qwen2.5-VL-7B's vision tower on one 1080p image, from the host's pixels to the embeddings."""

import io
import os
from dataclasses import replace
from pathlib import Path

import torch
import transformers as hf
from PIL import Image

from benchmarks.gpu.report import Report
from benchmarks.gpu.shapes import photos, write_checkpoint
from benchmarks.gpu.timing import measure_ceilings, median_seconds
from despina.engine.config.checkpoint import Checkpoint
from despina.engine.config.settings import Settings
from despina.engine.executor.core import EngineCore
from despina.engine.frontend.prompt_builders import prompt_builder
from despina.engine.inputs.raw_input import RawInput
from despina.engine.inputs.sampling_params import SamplingParams
from despina.engine.models.registry import load_family
from despina.engine.request import MediaItem
from despina.engine.startup.engine_core import load_engine_core
from despina.engine.system.lifetime import freeze_gc


def tower_operations(config: hf.PretrainedConfig, rows: int, columns: int) -> int:
    """Count the operations of the tower's matrix products and attention, for this grid of patches."""
    width, num_patches, num_merged = config.hidden_size, rows * columns, config.spatial_merge_size**2
    patch_weights = config.in_channels * config.temporal_patch_size * config.patch_size**2 * width
    layer_weights = 4 * width**2 + 3 * width * config.intermediate_size
    merger_weights = num_merged * width * (num_merged * width + config.out_hidden_size)
    products = num_patches * (patch_weights + config.depth * layer_weights)
    products += num_patches // num_merged * merger_weights

    side = config.window_size // config.patch_size
    down, across = (length // side * side**2 + (length % side) ** 2 for length in (rows, columns))
    num_full = len(config.fullatt_block_indexes)
    pairs = num_full * num_patches**2 + (config.depth - num_full) * down * across
    return 2 * products + 4 * pairs * width


def image_operations(folder: Path, file: bytes, item: MediaItem) -> int:
    """Count the tower's operations for `file` as transformers sizes it, which `item` must agree with."""
    config = hf.AutoConfig.from_pretrained(folder).vision_config
    processed = hf.AutoProcessor.from_pretrained(folder).image_processor(Image.open(io.BytesIO(file)))
    _, rows, columns = map(int, processed["image_grid_thw"][0])
    if rows * columns != len(item.positions) * config.spatial_merge_size**2:
        raise ValueError(f"the image has {len(item.positions)} tokens, for {rows} x {columns} patches")
    return tower_operations(config, rows, columns)


@torch.inference_mode()
def _encode_anew(core: EngineCore, item: MediaItem) -> None:
    item, failures = replace(item, key=os.urandom(len(item.key))), {}
    embeddings = core.runner.encoder_cache.fetch([(0, item)], failures)
    if failures:
        raise failures[0]
    if len(embeddings[item.key]) != len(item.positions):
        raise ValueError(f"{len(embeddings[item.key])} embeddings came for {len(item.positions)} tokens")


def run(report: Report, scratch: Path) -> None:
    is_tiny = report.is_tiny
    ceilings, folder = measure_ceilings(report), write_checkpoint("qwen2_5_vl", scratch, is_tiny)
    settings = Settings(
        model=str(folder),
        load_format="dummy",
        max_num_seqs=1,
        max_model_len=None if is_tiny else 8192,  # a shorter context would scale the image down
        num_gpu_blocks_override=512,
    )
    family, (file,) = load_family(Checkpoint.open(settings)), photos(1, is_tiny)
    core = load_engine_core(family, settings, "auto")
    raw_input = RawInput("What is this?", [file])
    (part,) = prompt_builder(family, settings).build(raw_input, SamplingParams(), core.context_length)
    (item,) = part.prompt.all_media
    operations = image_operations(folder, file, item)
    freeze_gc()  # as the engine process does
    seconds, name = median_seconds(lambda: _encode_anew(core, item)), "Qwen2.5-VL-7B's tower, one 1080p image"
    report.figure(name, 100 * operations / seconds / ceilings.matrix_rate, "% of matrix rate", at_least=50)
    report.figure(f"{name}, time", 1000 * seconds, "ms")
