"""The library beside transformers' `generate`: the same requests, from text and files to tokens."""

import gc
import io
import time
from pathlib import Path

import torch
import transformers as hf
from PIL import Image

from despina import Engine
from despina.bench.workload import Job, Workload

_HAS_GPU = torch.cuda.is_available()
_DEVICE, _DTYPE = ("cuda", torch.bfloat16) if _HAS_GPU else ("cpu", torch.float32)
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
        folder, own_process=_HAS_GPU, load_format="dummy", dtype=str(_DTYPE).removeprefix("torch.")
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
    inputs = inputs.to(_DEVICE, _DTYPE) if images else inputs.to(_DEVICE)
    count = max(job.max_tokens for job in jobs)
    output = model.generate(**inputs, max_new_tokens=count, do_sample=False, eos_token_id=None).cpu()
    assert output.shape[1] == inputs["input_ids"].shape[1] + count


def generate_seconds(folder: Path, jobs: list[Job]) -> tuple[float, int]:
    """In padded batches of 64, or of the largest half of that which fits. Returns that size too."""
    config = hf.AutoConfig.from_pretrained(folder)
    with torch.device(_DEVICE):
        model = getattr(hf, config.architectures[0])._from_config(config, dtype=_DTYPE).eval()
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
    raise SystemExit("not even one request fits for `generate`")


def measure(name: str, folder: Path, is_tiny: bool) -> None:
    jobs = jobs_for(name, is_tiny)
    num_tokens, ours = sum(job.max_tokens for job in jobs[3:]), despina_seconds(folder, jobs)
    print(f"{name}, {len(jobs) - 3} requests: Despina {num_tokens / ours:,.0f} tok/s", flush=True)
    theirs, size = generate_seconds(folder, jobs)
    print(
        f"{name}: generate {num_tokens / theirs:,.0f} tok/s in batches of {size}; "
        f"Despina is {theirs / ours:.1f} times that (target {10 if name == 'llama' else 5})"
    )
