"""Streams through a real server: how many tokens it delivers, and what large images and long queues cost.

Run it from the repository's root: python -m benchmarks.streaming
"""

import argparse
import re
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from transformers import AutoTokenizer, MistralConfig

from despina.bench.load import run_load
from despina.bench.report import summarise
from despina.bench.triton_client import TritonClient
from despina.bench.workload import Workload
from tests.support.server import Server

TEXT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PHOTO_SIZE = (6000, 4000)
FREE_SETTINGS = {"load_format": "dummy", "max_model_len": 2048, "max_num_batched_tokens": 8192}


def measure(server: Server, model: str, workload: Workload, streams: int, rounds: int = 1) -> dict:
    jobs = workload.jobs(streams * rounds + 1)
    summary = summarise(run_load(TritonClient(server.grpc_url, model), jobs, concurrency=streams, warm_up=1))
    assert not summary["failed"], summary["errors"]
    return summary


def write_free_model(folder: Path) -> None:
    """A real tokenizer, and a model so small that the server is all that costs."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "sliding_window": 4}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    MistralConfig(architectures=["MistralForCausalLM"], vocab_size=1024, **sizes, **heads).save_pretrained(
        folder
    )
    tokenizer = AutoTokenizer.from_pretrained(TEXT_MODEL)
    words = [job.text for job in Workload().jobs(100)]
    tokenizer.train_new_from_iterator(words, 1024, show_progress=False).save_pretrained(folder)


def delivery(server: Server, folder: Path) -> None:
    write_free_model(folder)
    with server.serving("free", folder, FREE_SETTINGS):
        processes = server.processes()
        before = [sum(process.cpu_times()[:2]) for process in processes]
        summary = measure(server, "free", Workload((32, 128), (1000, 1000)), streams=256, rounds=2)
        used = [
            (sum(one.cpu_times()[:2]) - start) / summary["seconds"]
            for one, start in zip(processes, before, strict=True)
        ]
    print(
        "Cores used: Triton {:.2f}, frontend {:.2f}, engine {:.2f}, client {:.2f}".format(
            *used, summary["client_cores"]
        )
    )
    print(
        "256 streams: {tokens_per_second:,.0f} tok/s, {output_tokens:,} tokens in {responses:,} responses; "
        "between responses: {inter_response_ms[p50]:.0f} ms at the median".format_map(summary)
    )


def long_queue(server: Server, folder: Path) -> None:
    """All the requests arrive at once, and four run at a time."""
    write_free_model(folder)
    with server.serving("queue", folder, FREE_SETTINGS | {"max_num_seqs": 4, "num_gpu_blocks_override": 128}):
        processes = server.processes()

        def kibibytes(key: str) -> int:
            statuses = (Path(f"/proc/{process.pid}/status").read_text() for process in processes)
            return sum(int(re.search(rf"{key}:\s*(\d+)", status)[1]) for status in statuses)

        measure(server, "queue", Workload(), streams=4)
        resident = kibibytes("VmRSS")
        for process in processes:
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # resets the peak
        for count in (400, 2000, 4000):
            summary = measure(server, "queue", Workload((32, 128), (16, 16), seed=count), count)
            rise = (kibibytes("VmHWM") - resident) / 1024
            print(f"{count} requests at once: {summary['seconds']:.1f} s, {rise:.0f} MiB more at the peak")


def beside_images(server: Server, folder: Path) -> None:
    photos = Workload((8, 8), (1, 1), "image", image_size=PHOTO_SIZE).jobs(4)
    one_tile = {"size": {"longest_edge": 512}, "do_image_splitting": False}
    # With no caches, each photo is decoded anew. The context ends inside the photo's tokens, so it is
    # refused once decoded: the encoder, which is a step's own work, stays out of the figures.
    settings = {"mm_processor_kwargs": one_tile, "mm_processor_cache_gb": 0, "max_model_len": 72}
    with server.serving("vision", VISION_MODEL, settings):
        is_over = threading.Event()

        def send_photos() -> int:
            count = 0
            while not is_over.is_set():
                traces = run_load(TritonClient(server.grpc_url, "vision"), photos[:2], concurrency=2).traces
                assert all("the context" in (trace.error or "") for trace in traces), traces
                count += len(traces)
            return count

        for label, senders in (("alone", 0), ("beside 24-megapixel photos", 1)):
            with ThreadPoolExecutor() as pool:
                sent = [pool.submit(send_photos) for _ in range(senders)]
                summary = measure(server, "vision", Workload((4, 4), (64, 64), seed=senders), 4, rounds=5)
                is_over.set()
            is_over.clear()
            gaps = ", ".join(
                f"{name} {summary['inter_response_ms'][name]:.0f}" for name in ("p50", "p99", "max")
            )
            decoded = f"{sum(one.result() for one in sent)} photos in {summary['seconds']:.1f} s"
            print(f"4 streams {label}: ms between responses: {gaps}; {decoded}")


def main() -> None:
    parts = {"delivery": delivery, "images": beside_images, "queue": long_queue}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (repository := Path(scratch) / "repository").mkdir()
        with Server(repository, "--model-control-mode=explicit") as server:
            for name in arguments.parts:
                parts[name](server, Path(scratch) / name)


if __name__ == "__main__":
    main()
