"""Which family serves which architecture."""

import importlib

from despina.engine.checkpoint import Checkpoint
from despina.engine.models.family import Family
from despina.errors import LoadError

# Imported on use: a family pulls in its part of transformers.
FAMILIES = {
    "Idefics3ForConditionalGeneration": "idefics3.Idefics3",
    "LlamaForCausalLM": "llama.Llama",
    "MistralForCausalLM": "llama.Llama",
    "Qwen2ForCausalLM": "llama.Llama",
    "Qwen3ForCausalLM": "llama.Llama",
    "SmolVLMForConditionalGeneration": "idefics3.Idefics3",
}


def load_family(checkpoint: Checkpoint) -> Family:
    config = checkpoint.read_json("config.json")
    if config is None:
        raise LoadError(f"{checkpoint.name} has no config.json")
    architecture = (config.get("architectures") or [None])[0]
    if architecture not in FAMILIES:
        raise LoadError(
            f"the architecture of {checkpoint.name}, {architecture}, is not supported. "
            f"Supported: {', '.join(FAMILIES)}"
        )
    if config.get("quantization_config"):
        raise LoadError(f"{checkpoint.name} is quantised; only unquantised weights are supported")
    module, name = FAMILIES[architecture].split(".")
    return getattr(importlib.import_module(f"despina.engine.models.{module}"), name)(checkpoint)
