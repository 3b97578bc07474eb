"""LoRA adapters that PEFT writes, each with an oracle in which PEFT applies it."""

import peft
import torch

from tests.support.oracle import Oracle

# Of the language model alone.
EVERY_MATRIX = (
    r"(?!.*(vision|visual|connector|projector|encoder\.)).*layers\.\d+\..*(_proj|dense.*|fc\d|key_value)"
)


def adapted_oracle(checkpoint, folder, seed, **config):
    oracle = Oracle(checkpoint)
    torch.manual_seed(seed)
    config = {"r": 4, "lora_alpha": 6, "target_modules": EVERY_MATRIX, "init_lora_weights": False} | config
    peft.get_peft_model(oracle.model, peft.LoraConfig(**config)).eval().save_pretrained(folder)
    return oracle
