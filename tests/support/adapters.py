"""LoRA adapters that PEFT writes, each with an oracle in which PEFT applies it."""

from concurrent.futures import Executor, Future

import peft
import torch

from despina.engine.config.runtime_lora import read_adapter_files
from despina.engine.runner.commands import AddAdapter
from tests.support.oracle import Oracle

# Of the language model alone.
EVERY_MATRIX = (
    r"(?!.*(vision|visual|connector|projector|encoder\.)).*layers\.\d+\..*(_proj|dense.*|fc\d|key_value)"
)


def save_adapter(model, folder, seed, safe_serialization=True, **config):
    """Adapt `model` in place. Whole modules and biases change too, as in training."""
    torch.manual_seed(seed)
    config = {"r": 4, "lora_alpha": 6, "target_modules": EVERY_MATRIX, "init_lora_weights": False} | config
    adapted = peft.get_peft_model(model, peft.LoraConfig(**config)).eval()
    for name, weight in adapted.named_parameters():
        if "lora_embedding_B" in name:  # PEFT's would drown the embeddings
            weight.data *= 0.02
        elif weight.requires_grad and ".lora_" not in name:
            weight.data += 0.3 * weight.data.std().nan_to_num() * torch.randn_like(weight)
    adapted.save_pretrained(folder, safe_serialization=safe_serialization)
    return adapted


def adapted_oracle(checkpoint, folder, seed, **config):
    oracle = Oracle(checkpoint)
    save_adapter(oracle.model, folder, seed, **config)
    return oracle


def add_adapter(core, number, folder):
    files = read_adapter_files(str(folder.parent), folder.name)
    core.carry_out(AddAdapter(number, folder.name, folder.name, files))


class SameThread(Executor):
    """For commands on the emulated GPU, which only the test's thread can see."""

    def submit(self, work, *arguments):
        done = Future()
        done.set_result(work(*arguments))
        return done
