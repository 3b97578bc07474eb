"""SmolLM2 as llama.cpp's tools quantise it, through the real server."""

import json

import transformers as hf

from despina.engine.config.hub import Snapshot
from tests.support.gguf_models import assert_within_rounding, model_of_file
from tests.support.gguf_tools import convert, quantize
from tests.support.real_models import SMOLLM2
from tests.support.server import text_of

MESSAGES = [{"role": "user", "content": "What is the capital of France? Answer in one sentence."}]


def test_a_chat_has_the_log_probabilities_of_transformers_reading_the_same_file(server, tmp_path):
    folder = Snapshot.open(SMOLLM2, None, None).download(["*.json", "*.txt", "model.safetensors"], ["*/*"])
    path = quantize(convert(folder, tmp_path / "bf16.gguf", "bf16"), tmp_path / "smollm2.gguf", "Q4_K_M")
    with server.serving("gguf", path) as name:
        responses = server.ask(
            name,
            messages=json.dumps(MESSAGES),
            sampling_parameters=json.dumps({"max_tokens": 30, "logprobs": 5}),
            return_logprobs=True,
            return_finish_reason=True,
            return_num_input_tokens=True,
        )
    assert "Paris" in text_of(responses)
    assert responses[-1]["finish_reason"] == "stop"

    steps = [step for response in responses for step in json.loads(response["logprobs"])]
    logprobs = [{int(token_id): entry["logprob"] for token_id, entry in step.items()} for step in steps]
    token_ids = [next(iter(step)) for step in logprobs]  # the chosen token is first
    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    prompt_ids = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    assert responses[-1]["num_input_tokens"] == len(prompt_ids)
    assert_within_rounding(token_ids, logprobs, model_of_file(path), prompt_ids)
