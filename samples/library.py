"""Streams an answer about a photo from the engine itself, with no server."""

from pathlib import Path

from despina import Engine

photo = (Path(__file__).parent / "media/cat.jpg").read_bytes()
one_tile = {"size": {"longest_edge": 512}, "do_image_splitting": False}

with Engine(
    "HuggingFaceTB/SmolVLM-256M-Instruct", mm_processor_kwargs=one_tile, kv_cache_memory_bytes=2**30
) as engine:
    for delta in engine.stream("What animal is this?", images=[photo]):
        print(delta.text, end="", flush=True)
print()
