"""The library beside transformers' `generate`: the same requests, from text and files to tokens."""

import gc
import io
import time
from pathlib import Path

import torch
import transformers as hf
from PIL import Image

from benchmarks.gpu.report import Report
from benchmarks.gpu.shapes import write_checkpoint
from benchmarks.gpu.timing import DEVICE, DTYPE, HAS_GPU
from despina import Engine
from despina.bench.workload import Job, Workload

_MARKERS = {"paligemma": "<image>", "pixtral": "[IMG]", "fuyu": "", "mllama": "<|image|>"}


def jobs_for(name: str, is_tiny: bool) -> list[Job]:
    """Three more than are timed, as a warm-up. One letter is one token for the small tokenizers."""
    if name == "llama":
        lengths = (4, 16) if is_tiny else (100, 1024)
        jobs = Workload(lengths, lengths).jobs(3 + (4 if is_tiny else 256))
    else:
        outputs, side = ((4, 4), 64) if is_tiny else ((128, 128), 512)
        jobs = Workload((16, 16), outputs, "image", image_size=(side, side)).jobs(3 + (2 if is_tiny else 64))
    spelt = ("".join("qxzjkv"[sum(word.encode()) % 6] for word in job.text.split()) for job in jobs)
    return [
        Job(_MARKERS.get(name, "") + text, job.max_tokens, job.media, job.file)
        for text, job in zip(spelt, jobs, strict=True)
    ]


def despina_seconds(folder: Path, jobs: list[Job]) -> float:
    with Engine(
        folder, own_process=HAS_GPU, load_format="dummy", dtype=str(DTYPE).removeprefix("torch.")
    ) as engine:
        for batch in (jobs[:3], jobs[3:]):
            start = time.perf_counter()
            streams = [
                engine.stream(
                    job.text,
                    images=[job.file] if job.media else [],
                    max_tokens=job.max_tokens,
                    ignore_eos=True,
                )
                for job in batch
            ]
            assert [len(stream.result().token_ids) for stream in streams] == [job.max_tokens for job in batch]
        return time.perf_counter() - start


def _generate(model: hf.PreTrainedModel, processor: object, jobs: list[Job]) -> None:
    images = {"images": [[Image.open(io.BytesIO(job.file))] for job in jobs]} if jobs[0].media else {}
    inputs = processor(text=[job.text for job in jobs], padding=True, return_tensors="pt", **images)
    inputs.pop("labels", None)
    inputs = inputs.to(DEVICE, DTYPE) if images else inputs.to(DEVICE)
    count = max(job.max_tokens for job in jobs)
    output = model.generate(**inputs, max_new_tokens=count, do_sample=False, eos_token_id=None).cpu()
    assert output.shape[1] == inputs["input_ids"].shape[1] + count


def generate_seconds(folder: Path, jobs: list[Job]) -> tuple[float, int]:
    """In padded batches of 64, or of the largest half of that which fits. Returns that size too."""
    # cuDNN's attention builds a plan for each new shape, so at every token. That would flatter our ratio.
    torch.backends.cuda.enable_cudnn_sdp(False)
    config = hf.AutoConfig.from_pretrained(folder)
    with torch.device(DEVICE):
        model = getattr(hf, config.architectures[0])._from_config(config, dtype=DTYPE).eval()
    processor = (hf.AutoProcessor if jobs[0].media else hf.AutoTokenizer).from_pretrained(folder)
    tokenizer = getattr(processor, "tokenizer", processor)
    tokenizer.padding_side, tokenizer.pad_token = "left", tokenizer.pad_token or tokenizer.eos_token
    _generate(model, processor, [Job(job.text, 4, job.media, job.file) for job in jobs[:3]])
    timed = sorted(jobs[3:], key=lambda job: job.max_tokens)  # so that a batch wastes the fewest steps
    for size in (64, 32, 16, 8, 4, 2, 1):
        try:
            start = time.perf_counter()
            for first in range(0, len(timed), size):
                _generate(model, processor, timed[first : first + size])
            return time.perf_counter() - start, size
        except torch.OutOfMemoryError:
            gc.collect()
    raise MemoryError("not even one request fits for `generate`")


def run(report: Report, scratch: Path) -> None:
    is_tiny = report.is_tiny
    name = report.part
    folder, jobs = write_checkpoint(name, scratch, is_tiny), jobs_for(name, is_tiny)
    num_tokens, ours = sum(job.max_tokens for job in jobs[3:]), despina_seconds(folder, jobs)
    report.figure(f"Despina, {len(jobs) - 3} requests", num_tokens / ours, "tok/s")
    theirs, size = generate_seconds(folder, jobs)
    report.figure(f"generate, in batches of {size}", num_tokens / theirs, "tok/s")
    report.figure("Despina beside generate", theirs / ours, "times", at_least=10 if name == "llama" else 5)
