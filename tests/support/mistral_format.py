"""Writes a Pixtral the way Mistral publishes one."""

import base64
import json
import re
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

SPECIALS = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"]
SPECIALS += [
    "[TOOL_RESULTS]",
    "[/TOOL_RESULTS]",
    "[TOOL_CALLS]",
    "[IMG]",
    "<pad>",
    "[IMG_BREAK]",
    "[IMG_END]",
]
SPECIALS += ["[PREFIX]", "[MIDDLE]", "[SUFFIX]"]
NAMES = {
    "model.language_model.": "",
    "model.vision_tower.": "vision_encoder.",
    "model.multi_modal_projector.linear_1": "vision_language_adapter.w_in",
    "model.multi_modal_projector.linear_2": "vision_language_adapter.w_out",
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "self_attn": "attention",
    "mlp": "feed_forward",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"{kind}_proj": f"w{kind}" for kind in "qkvo"},
    **{f"{kind}_proj": f"w{number}" for number, kind in enumerate(["gate", "down", "up"], 1)},
}


def write_tekken(folder, lists_specials=True):
    """Pixtral's own file lists no special tokens: mistral-common knows them."""
    pieces = [*(bytes([byte]) for byte in range(256)), b"th", b"the", b" the", b"is", b"at"]
    content = {
        "config": {
            "pattern": r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+",
            "num_vocab_tokens": len(pieces),
            "default_vocab_size": len(pieces) + 20,
            "default_num_special_tokens": 20,
            "version": "v3",
        },
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(piece).decode(), "token_str": None}
            for rank, piece in enumerate(pieces)
        ],
        "multimodal": {"image_patch_size": 16, "max_image_size": 96},
    }
    if lists_specials:
        content["special_tokens"] = [
            {"rank": rank, "token_str": token, "is_control": True} for rank, token in enumerate(SPECIALS)
        ]
    (folder / "tekken.json").write_text(json.dumps(content))
    return folder / "tekken.json"


def tekken():
    with tempfile.TemporaryDirectory() as folder:
        tokenizer = convert_tekken_tokenizer(str(write_tekken(Path(folder))), "")
    tokenizer.add_bos_token = True
    tokenizer.vocab_file = None
    return tokenizer


def mistral_weights(model):
    for name, weight in model.state_dict().items():
        head_size = (
            model.config.vision_config if "vision_tower" in name else model.config.text_config
        ).head_dim
        if re.search(r"[qk]_proj", name):
            # Dimensions i and i + head_size / 2, which transformers rotates together, become neighbours.
            order = [
                head + i // 2 + i % 2 * head_size // 2
                for head in range(0, len(weight), head_size)
                for i in range(head_size)
            ]
            weight = weight[torch.tensor(order)]
        for ours, theirs in NAMES.items():
            name = name.replace(ours, theirs)
        yield name, weight


def write_params(config, folder):
    text, vision = config.text_config, config.vision_config
    sizes = (
        "hidden_size",
        "intermediate_size",
        "num_hidden_layers",
        "num_attention_heads",
        "image_size",
        "patch_size",
    )
    params = {
        "dim": text.hidden_size,
        "n_layers": text.num_hidden_layers,
        "head_dim": text.head_dim,
        "hidden_dim": text.intermediate_size,
        "n_heads": text.num_attention_heads,
        "n_kv_heads": text.num_key_value_heads,
        "rope_theta": text.rope_parameters["rope_theta"],
        "norm_eps": text.rms_norm_eps,
        "vocab_size": text.vocab_size,
        "vision_encoder": {
            **{key: getattr(vision, key) for key in sizes},
            "num_channels": 3,
            "rope_theta": vision.rope_parameters["rope_theta"],
            "image_token_id": 10,
        },
    }
    (folder / "params.json").write_text(json.dumps(params))


def save_in_mistral_format(model, folder):
    write_params(model.config, folder)
    write_tekken(folder)
    save_file(dict(mistral_weights(model)), folder / "consolidated.safetensors")
    return folder
