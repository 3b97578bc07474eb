"""SmolVLM-256M answers a question about a photo through `TritonPythonModel`, on the emulated GPU.

It takes minutes, so it is a program and no test: python -m tests.emulated.real_image
"""

import json
import os
import re
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

from benchmarks.gpu.serve import check_stream, streaming_request
from despina.engine.executor import core_client
from despina.engine.system.lifetime import start_module
from tests.support import pb_utils
from tests.support.media import ROOT
from tests.support.oracle import Oracle
from tests.support.real_models import SMOLVLM, VISION_CASES

CASE = VISION_CASES["one image"]
NUM_TOKENS = 12
TOLERANCE = 0.25  # of a log-probability in bfloat16, against float32


def start_emulated_worker(module, defaults):
    return start_module("tests.support.emulated_gpu.worker", defaults)


def serve(folder):
    """Load the shipped model on `cuda:0`, and return what it sends for one request."""
    settings = json.loads((ROOT / "model_repository/smolvlm/1/model.json").read_text())
    settings |= {"dtype": "bfloat16", "max_num_seqs": 2, "max_step_seconds": 900}
    (folder / "model.json").write_text(json.dumps(settings))
    pb_utils.model_dir = str(folder)
    sys.modules["triton_python_backend_utils"] = pb_utils
    from despina.model import TritonPythonModel

    config = TritonPythonModel.auto_complete_config(pb_utils.ModelConfig("GPU"))
    request = streaming_request(CASE, config, NUM_TOKENS)
    model = TritonPythonModel()
    try:
        model.initialize(config.initialize_args())
        model.execute([request])
        assert request.sender.finished.wait(900), "no FINAL came within 15 minutes"
    finally:
        model.finalize()
    return request.sender.sent


def main():
    os.environ["DESPINA_OPS"] = "kernels"
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(core_client, "start_module", start_emulated_worker),
    ):
        sent = serve(Path(folder))
    check_stream(sent)
    log = "\n".join(text for _, text in pb_utils.Logger.lines)
    assert re.search(r"Loaded .* on cuda:0 in torch.bfloat16", log), "it did not load on the emulated GPU"
    replays = [int(count) for count in re.findall(r"A step replayed (\d+) graphs", log)]
    assert sum(replays) >= NUM_TOKENS + 1, "the tower and each step should be a graph"

    steps = [step for response, _ in sent for step in json.loads(response.first_of("logprobs"))]
    token_ids = [int(next(iter(step))) for step in steps]  # the chosen token comes first
    expected = Oracle(SMOLVLM).answer(CASE, NUM_TOKENS)
    print("Streamed:    ", [response.first_of("text_output").decode() for response, _ in sent])
    print("transformers:", repr(expected.text))
    assert token_ids == expected.token_ids
    worst = max(
        abs(step[str(token_id)]["logprob"] - logprobs[token_id].item())
        for token_id, step, logprobs in zip(token_ids, steps, expected.logprobs, strict=True)
    )
    print(f"All {NUM_TOKENS} tokens agree, and their log-probabilities differ by at most {worst:.3f}")
    assert worst < TOLERANCE


if __name__ == "__main__":
    main()
