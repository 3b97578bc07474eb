"""Streams an answer about a photo over HTTP, with the standard library alone."""

import argparse
import base64
import json
import urllib.error
import urllib.request
from pathlib import Path


def ask(url: str, model: str, question: str, image: Path) -> None:
    body = {
        "text_input": question,
        "image": base64.b64encode(image.read_bytes()).decode(),
        "sampling_parameters": json.dumps({"max_tokens": 100}),
        "stream": True,
    }
    try:
        events = urllib.request.urlopen(
            f"http://{url}/v2/models/{model}/generate_stream", json.dumps(body).encode()
        )
    except urllib.error.HTTPError as error:
        raise SystemExit(error.read().decode()) from error
    for line in events:
        if line.startswith(b"data:"):
            response = json.loads(line.removeprefix(b"data:"))
            if "error" in response:
                raise SystemExit(response["error"])
            print(response["text_output"], end="", flush=True)
    print()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default="What animal is this?")
    parser.add_argument("--image", type=Path, default=Path(__file__).parent / "media/cat.jpg")
    parser.add_argument("--model", default="smolvlm")
    parser.add_argument("--url", default="127.0.0.1:8000")
    ask(**vars(parser.parse_args()))
