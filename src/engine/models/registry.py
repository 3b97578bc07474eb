"""The registry that maps a checkpoint's architecture to its model family."""

import importlib

from despina.engine.config.checkpoint import Checkpoint
from despina.engine.models.family import Family
from despina.errors import LoadError

# Imported on use: a family pulls in its part of transformers.
FAMILIES = {
    "FuyuForCausalLM": "fuyu.Fuyu",
    "Gemma2ForCausalLM": "gemma.Gemma",
    "Gemma3ForCausalLM": "gemma3.Gemma3Text",
    "Gemma3ForConditionalGeneration": "gemma3.Gemma3",
    "GemmaForCausalLM": "gemma.Gemma",
    "Idefics3ForConditionalGeneration": "idefics3.Idefics3",
    "LlamaForCausalLM": "llama.Llama",
    "LlavaForConditionalGeneration": "llava.Llava",
    "MistralForCausalLM": "llama.Llama",
    "MllamaForConditionalGeneration": "mllama.Mllama",
    "OPTForCausalLM": "opt.Opt",
    "PaliGemmaForConditionalGeneration": "paligemma.PaliGemma",
    "PersimmonForCausalLM": "persimmon.Persimmon",
    "Qwen2AudioForConditionalGeneration": "qwen2_audio.Qwen2Audio",
    "Qwen2ForCausalLM": "llama.Llama",
    "Qwen2VLForConditionalGeneration": "qwen2_vl.Qwen2VL",
    "Qwen2_5_VLForConditionalGeneration": "qwen2_5_vl.Qwen25VL",
    "Qwen3ForCausalLM": "llama.Llama",
    "SmolVLMForConditionalGeneration": "idefics3.Idefics3",
    "WhisperForConditionalGeneration": "whisper.Whisper",
}


def _family_path(checkpoint: Checkpoint) -> str:
    if checkpoint.is_mistral_format:
        return "pixtral_mistral_format.MistralFormatPixtral"
    config = checkpoint.read_json("config.json")
    if config is None:
        raise LoadError(f"{checkpoint.name} has no config.json")
    architecture = (config.get("architectures") or [None])[0]
    if str(architecture).endswith("Model"):  # saved without its head, as embedding models are
        with_head = [
            architecture.removesuffix("Model") + end for end in ("ForCausalLM", "ForConditionalGeneration")
        ]
        architecture = next((name for name in with_head if name in FAMILIES), architecture)
    if architecture not in FAMILIES:
        raise LoadError(
            f"the architecture of {checkpoint.name}, {architecture}, is not supported. "
            f"Supported: {', '.join(FAMILIES)}"
        )
    if config.get("quantization_config"):
        raise LoadError(f"{checkpoint.name} is quantised; only unquantised weights are supported")
    path = FAMILIES[architecture]
    if path == "llava.Llava" and config.get("vision_config", {}).get("model_type") == "pixtral":
        return "pixtral.Pixtral"  # it has no architecture name of its own
    return path


def load_family(checkpoint: Checkpoint) -> Family:
    module, name = _family_path(checkpoint).split(".")
    return getattr(importlib.import_module(f"despina.engine.models.{module}"), name)(checkpoint)
