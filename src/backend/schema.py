"""The model's tensors, and the completion of a bare config.pbtxt."""

import logging
from typing import Any

from despina.backend.gates import closed_gates

logger = logging.getLogger(__name__)

# Name -> (type, the one dimension).
OPTIONAL_OUTPUTS = {
    "finish_reason": ("TYPE_STRING", -1),
    "cumulative_logprob": ("TYPE_FP32", -1),
    "logprobs": ("TYPE_STRING", -1),
    "num_input_tokens": ("TYPE_UINT32", 1),
    "num_output_tokens": ("TYPE_UINT32", -1),
    "num_cached_tokens": ("TYPE_UINT32", 1),
    "segments": ("TYPE_STRING", -1),
    "audio_seconds": ("TYPE_FP32", 1),
}
OUTPUTS = {
    "text_output": ("TYPE_STRING", -1),
    **OPTIONAL_OUTPUTS,
    # These three come when a sampling parameter asks for them.
    "reasoning": ("TYPE_STRING", -1),
    "tool_calls": ("TYPE_STRING", -1),
    "prompt_logprobs": ("TYPE_STRING", 1),
}
INPUTS = {
    "text_input": ("TYPE_STRING", 1),
    "image": ("TYPE_STRING", -1),
    "audio": ("TYPE_STRING", -1),
    "video": ("TYPE_STRING", -1),
    "messages": ("TYPE_STRING", 1),
    "embedding_request": ("TYPE_STRING", 1),
    "prompt_token_ids": ("TYPE_INT32", -1),
    "tokenizer_request": ("TYPE_STRING", 1),
    "stream": ("TYPE_BOOL", 1),
    "sampling_parameters": ("TYPE_STRING", 1),
    "exclude_input_in_output": ("TYPE_BOOL", 1),
    **{f"return_{name}": ("TYPE_BOOL", 1) for name in OPTIONAL_OUTPUTS},
}


def complete(config: Any) -> Any:
    """Add to `config` only what it lacks, since Triton raises on any conflict with the user's entries."""
    given = config.as_dict()
    closed = closed_gates()
    for cause in closed.values():
        logger.warning("%s; text still works", cause)
    skipped = {tensor["name"] for tensor in [*given["input"], *given["output"]]} | closed.keys()
    for name, (data_type, size) in INPUTS.items():
        if name not in skipped:
            config.add_input({"name": name, "data_type": data_type, "dims": [size], "optional": True})
    for name, (data_type, size) in OUTPUTS.items():
        if name not in skipped:
            config.add_output({"name": name, "data_type": data_type, "dims": [size]})
    # A config that says otherwise is refused in `initialize`, with the reason.
    if "model_transaction_policy" not in given:
        config.set_model_transaction_policy({"decoupled": True})
    if not given["max_batch_size"]:
        config.set_max_batch_size(0)
    return config
