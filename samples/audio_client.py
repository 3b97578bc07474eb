"""Streams the transcript of some audio files over gRPC."""

import argparse
import asyncio
import json
from collections.abc import AsyncIterator
from pathlib import Path

import numpy as np
import tritonclient.grpc.aio as grpc
from grpc_client import tensor


async def transcribe(url: str, model: str, files: list[Path], language: str | None, task: str | None) -> None:
    async def requests() -> AsyncIterator[dict]:
        parameters = json.dumps({"language": language, "task": task}).encode()
        inputs = [
            tensor("audio", "BYTES", np.array([file.read_bytes() for file in files], object)),
            tensor("sampling_parameters", "BYTES", np.array([parameters], object)),
            tensor("stream", "BOOL", np.array([True])),
        ]
        yield {"model_name": model, "inputs": inputs}

    async with grpc.InferenceServerClient(url) as client:
        async for result, error in client.stream_infer(requests()):
            if error:
                raise error
            print(result.as_numpy("text_output")[0].decode(), end="", flush=True)
    print()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, default=[Path(__file__).parent / "media/speech.wav"])
    parser.add_argument("--language", help="detected if not given")
    parser.add_argument("--task", choices=["transcribe", "translate"])
    parser.add_argument("--model", default="whisper")
    parser.add_argument("--url", default="127.0.0.1:8001")
    asyncio.run(transcribe(**vars(parser.parse_args())))
