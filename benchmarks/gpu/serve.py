"""Check `TritonPythonModel` from base64 images to streamed responses, with a stand-in for Triton."""

import base64
import json
import os
import re
import sys
import time
from pathlib import Path

import psutil
import torch

from benchmarks.gpu.report import Report
from tests.support import pb_utils
from tests.support.cases import SQUARE, WIDE
from tests.support.checkpoints import save_checkpoint
from tests.support.oracle import Case, Oracle, assert_matches

CASES = [Case("What is this?", (SQUARE,), is_bare=True), Case("Compare", (WIDE, SQUARE), is_bare=True)]
NUM_TOKENS = 160  # enough for several responses, although tokens that wait are sent together
_TOLERANCE = 1e-3


def streaming_request(case: Case, config: pb_utils.ModelConfig, num_tokens: int) -> pb_utils.InferenceRequest:
    sampling = {"max_tokens": num_tokens, "temperature": 0, "ignore_eos": True, "logprobs": 5}
    return config.request(
        text_input=[case.text.encode()],
        image=[base64.b64encode(image) for image in case.images],
        stream=[True],
        sampling_parameters=[json.dumps(sampling).encode()],
        return_logprobs=[True],
        return_num_input_tokens=[True],
    )


def check_stream(sent: list[tuple[pb_utils.InferenceResponse, int]]) -> None:
    """Require several responses with no error, of which the last and no other is FINAL."""
    errors = [response.error().message() for response, _ in sent if response.has_error()]
    assert not errors, errors[0]
    finals = [index for index, (_, flags) in enumerate(sent) if flags]
    assert finals == [len(sent) - 1], f"of {len(sent)} responses, FINAL came with {finals}"
    assert len(sent) > 1, "the answer came in one response"


def check_answer(responses: list[pb_utils.InferenceResponse], case: Case, oracle: Oracle) -> None:
    """Require transformers' log-probabilities, its likeliest tokens but for ties, and their text."""
    steps = [step for response in responses for step in json.loads(response.first_of("logprobs"))]
    logprobs = [{int(token_id): entry["logprob"] for token_id, entry in step.items()} for step in steps]
    token_ids = [next(iter(step)) for step in logprobs]  # the chosen token comes first
    assert len(token_ids) == NUM_TOKENS, f"{len(token_ids)} tokens came"
    expected = oracle.score(case, token_ids)
    assert responses[-1].first_of("num_input_tokens") == len(expected.prompt_ids), "another prompt length"
    assert_matches(token_ids, logprobs, expected, _TOLERANCE)
    shortfall = expected.logprobs.amax(dim=1) - expected.logprobs[range(NUM_TOKENS), token_ids]
    assert shortfall.max() < 2 * _TOLERANCE, f"token {shortfall.argmax()} is not the likeliest"
    text = b"".join(response.first_of("text_output") for response in responses).decode()
    assert text == expected.text, f"the text is {text!r}, not {expected.text!r}"


def _check_engine(device: str) -> psutil.Process:
    """Return the engine's process. With DESPINA_OPS=kernels, it has loaded only if nothing fell back."""
    engines = [
        child for child in psutil.Process().children() if "despina.engine.worker" in " ".join(child.cmdline())
    ]
    assert len(engines) == 1, f"there are {len(engines)} engine processes"
    assert engines[0].environ()["DESPINA_OPS"] == "kernels"
    log = "\n".join(text for _, text in pb_utils.Logger.lines)
    assert re.search(rf"Loaded .* on {device}\b", log), f"the log does not say that it loaded on {device}"
    return engines[0]


def run(report: Report, scratch: Path) -> None:
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # the engine's float32 is compared with the CPU's
    checkpoint = save_checkpoint("qwen2_5_vl", scratch / "checkpoint")
    settings = {
        "model": str(checkpoint),
        "dtype": "float32",
        "max_num_seqs": 8,
        "gpu_memory_utilization": 0.2,
    }
    (scratch / "model.json").write_text(json.dumps(settings))
    pb_utils.model_dir = str(scratch)
    sys.modules["triton_python_backend_utils"] = pb_utils
    from despina.model import TritonPythonModel

    on_gpu = torch.cuda.is_available() or not report.is_tiny
    config = TritonPythonModel.auto_complete_config(pb_utils.ModelConfig("GPU" if on_gpu else "CPU"))
    requests = [streaming_request(case, config, NUM_TOKENS) for case in CASES]
    model = TritonPythonModel()
    start = time.monotonic()
    try:
        model.initialize(config.initialize_args())
        report.figure("Loading a tiny model", time.monotonic() - start, "s")
        engine = _check_engine("cuda:0" if on_gpu else "cpu")
        model.execute(requests)
        for request in requests:
            assert request.sender.finished.wait(120), "no FINAL came within two minutes"
        assert model.is_ready(), "the model is no longer ready"
    finally:
        model.finalize()
    assert not engine.is_running(), "the engine's process outlived `finalize`"

    oracle = Oracle(checkpoint)
    for case, request in zip(CASES, requests, strict=True):
        check_stream(sent := request.sender.sent)
        check_answer([response for response, _ in sent], case, oracle)
        report.figure(f"{NUM_TOKENS} tokens for {case.text!r}", len(sent), "responses")
    errors = [text for level, text in pb_utils.Logger.lines if level == "error"]
    assert not errors, errors[0]
