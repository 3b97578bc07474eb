"""Runs sentence-transformers for retrieval.py, in the peer's own environment.

Its arguments are the model's folder, the back end, the precision, and a folder for files. It reads a JSON
object from each line of its input, encodes the `texts`, and prints the seconds that this took.
"""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np
from sentence_transformers import SentenceTransformer


def load(model: str, backend: str, precision: str) -> SentenceTransformer:
    options: dict = {}
    if backend == "torch":
        options = {"dtype": precision}
    elif backend == "openvino":  # which would choose bfloat16 by itself, where the processor has it
        hint = {"float32": "f32", "bfloat16": "bf16"}[precision]
        options = {"ov_config": {"INFERENCE_PRECISION_HINT": hint}}
    else:
        import onnxruntime

        session = onnxruntime.SessionOptions()
        session.intra_op_num_threads = len(os.sched_getaffinity(0))
        options = {"provider": "CPUExecutionProvider", "session_options": session}
    return SentenceTransformer(model, backend=backend, device="cpu", model_kwargs=options)


def main() -> None:
    model_folder, backend, precision, folder = sys.argv[1:]
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # the libraries print
    model = load(model_folder, backend, precision)
    if backend == "onnx":  # Infinity serves this export too
        model.save(str(Path(folder, "onnx-export")))
    for line in sys.stdin:
        order = json.loads(line)
        start = time.perf_counter()
        vectors = model.encode(order["texts"], batch_size=order["batch_size"], normalize_embeddings=True)
        seconds = time.perf_counter() - start
        np.save(Path(folder, "vectors.npy"), vectors)
        print(seconds, file=answers)


if __name__ == "__main__":
    main()
