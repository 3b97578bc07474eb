"""Streams an answer about a photo over gRPC."""

import argparse
import asyncio
import base64
from collections.abc import AsyncIterator
from pathlib import Path

import numpy as np
import tritonclient.grpc.aio as grpc


def tensor(name: str, data_type: str, array: np.ndarray) -> grpc.InferInput:
    return grpc.InferInput(name, list(array.shape), data_type).set_data_from_numpy(array)


async def print_answer(url: str, model: str, inputs: list[grpc.InferInput]) -> None:
    async def requests() -> AsyncIterator[dict]:
        yield {"model_name": model, "inputs": inputs}

    async with grpc.InferenceServerClient(url) as client:
        async for result, error in client.stream_infer(requests()):
            if error:
                raise error
            print(result.as_numpy("text_output")[0].decode(), end="", flush=True)
    print()


async def ask(url: str, model: str, question: str, image: Path) -> None:
    inputs = [
        tensor("text_input", "BYTES", np.array([question.encode()], object)),
        tensor("image", "BYTES", np.array([base64.b64encode(image.read_bytes())], object)),
        tensor("sampling_parameters", "BYTES", np.array([b'{"max_tokens": 100}'], object)),
        tensor("stream", "BOOL", np.array([True])),
    ]
    await print_answer(url, model, inputs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default="What animal is this?")
    parser.add_argument("--image", type=Path, default=Path(__file__).parent / "media/cat.jpg")
    parser.add_argument("--model", default="smolvlm")
    parser.add_argument("--url", default="127.0.0.1:8001")
    asyncio.run(ask(**vars(parser.parse_args())))
