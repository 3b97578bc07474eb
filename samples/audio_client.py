"""Streams the transcript of some audio files over gRPC."""

import argparse
import asyncio
import json
from pathlib import Path

import numpy as np
from grpc_client import print_answer, tensor


async def transcribe(url: str, model: str, files: list[Path], language: str | None, task: str | None) -> None:
    parameters = json.dumps({"language": language, "task": task}).encode()
    inputs = [
        tensor("audio", "BYTES", np.array([file.read_bytes() for file in files], object)),
        tensor("sampling_parameters", "BYTES", np.array([parameters], object)),
        tensor("stream", "BOOL", np.array([True])),
    ]
    await print_answer(url, model, inputs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, default=[Path(__file__).parent / "media/speech.wav"])
    parser.add_argument("--language", help="detected if not given")
    parser.add_argument("--task", choices=["transcribe", "translate"])
    parser.add_argument("--model", default="whisper")
    parser.add_argument("--url", default="127.0.0.1:8001")
    asyncio.run(transcribe(**vars(parser.parse_args())))
