"""Writes the hybrid that peers.py serves: the language model of Qwen3.5-0.8B, with random weights."""

from pathlib import Path

import torch
import transformers as hf

NAME = "Qwen3.5-0.8B"
# llama.cpp converts only the tokenizers that it knows. The tokens past this one's end have no text.
_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def config() -> hf.Qwen3_5TextConfig:
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    return hf.Qwen3_5TextConfig(
        vocab_size=248320,
        hidden_size=1024,
        intermediate_size=3584,
        num_hidden_layers=24,
        num_attention_heads=8,
        num_key_value_heads=2,
        head_dim=256,
        linear_num_key_heads=16,
        linear_num_value_heads=16,
        tie_word_embeddings=True,
        rope_parameters=rope,
    )


def write_checkpoint(parent: Path) -> Path:
    """Return the checkpoint's folder in `parent`. It is written unless it is there."""
    folder = parent / NAME
    if folder.exists():
        return folder
    draft = parent / "draft"
    torch.manual_seed(0)
    hf.AutoModelForCausalLM.from_config(config(), dtype=torch.bfloat16).save_pretrained(draft)
    hf.AutoTokenizer.from_pretrained(_TOKENIZER).save_pretrained(draft)
    return draft.rename(folder)
