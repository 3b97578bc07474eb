"""Gives a tiny checkpoint a layer for multi-token prediction (MTP)."""

import shutil

import torch
import transformers as hf
from safetensors.torch import load_file, save_file


def with_mtp(source, folder, copies_tokens=False):
    """Add an MTP layer: the model's last layer of full attention again, with new weights.

    With `copies_tokens`, every layer adds little to its input, and the MTP layer passes the embedding on. The
    next token then depends mostly on the last, and both predict it alike.
    """
    shutil.copytree(source, folder, dirs_exist_ok=True)
    weights, config = (
        load_file(folder / "model.safetensors"),
        hf.AutoConfig.from_pretrained(folder).get_text_config(),
    )
    is_qwen, size = config.model_type.startswith("qwen"), config.hidden_size
    last = max(name for name in weights if name.endswith("self_attn.o_proj.weight")).partition("self_attn")[0]
    layer = "mtp.layers.0." if is_qwen else f"model.layers.{config.num_hidden_layers}."
    torch.manual_seed(1)
    for name, weight in list(weights.items()):
        if name.startswith(last):
            weights[layer + name.removeprefix(last)] = weight.flatten()[
                torch.randperm(weight.numel())
            ].view_as(weight)
    if is_qwen:
        names = [
            f"mtp.{name}.weight" for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm", "fc")
        ]
    else:
        names = [f"{layer}{name}.weight" for name in ("enorm", "hnorm", "shared_head.norm", "eh_proj")]
        weights[f"{layer}embed_tokens.weight"] = weights["model.embed_tokens.weight"].clone()
        weights[f"{layer}shared_head.head.weight"] = weights["lm_head.weight"].clone()
    own = [*(torch.randn(3, size) * 0.3 + (not is_qwen)), torch.randn(size, 2 * size) / size**0.5]
    if copies_tokens:
        final = weights[last.partition("layers")[0] + "norm.weight"]
        own = [torch.full((size,), 1.0 - is_qwen), own[1], final, torch.eye(size, 2 * size)]
        for name in weights:
            weights[name] *= (
                0.002 if name.removesuffix(".weight").endswith(("o_proj", "out_proj", "down_proj")) else 1
            )
    weights |= {name: weight.clone() for name, weight in zip(names, own, strict=True)}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def add_noise(folder, suffix, scale):
    """Disturb the weights whose names end in `suffix`, so that drafts are wrong at times."""
    weights = load_file(folder / "model.safetensors")
    for name in sorted(weights):
        if name.endswith(suffix):
            weights[name] += scale * weights[name].std() * torch.randn_like(weights[name])
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder
