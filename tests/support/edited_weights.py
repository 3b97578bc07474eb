"""Copies of a checkpoint with some of its tensors changed."""

import shutil

from safetensors.torch import load_file, save_file


def changed(folder, target, change):
    """Copy `folder` to `target`. `change` edits the dict of its tensors in place."""
    shutil.copytree(folder, target, dirs_exist_ok=True)
    change(weights := load_file(folder / "model.safetensors"))
    save_file({name: one.contiguous() for name, one in weights.items()}, target / "model.safetensors")
    return target


def with_gptq_zeros(folder, target, word):
    """Copy a GPTQ checkpoint, with `word` in place of every word of its zero points."""

    def fill(weights):
        for name, tensor in weights.items():
            if name.endswith("qzeros"):
                tensor.fill_(word)

    return changed(folder, target, fill)
