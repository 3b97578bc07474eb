"""A mixture of experts on the CPU: one stream against the memory's bandwidth, and 32 against `generate`.

Run it from the repository's root: python -m benchmarks.experts
"""

import statistics
import tempfile
import time
from functools import partial
from itertools import product

import torch
import transformers as hf

from benchmarks.cpu_ceilings import bandwidth
from benchmarks.gpu.limits import decode_seconds, random_tokens, run_requests
from despina.engine.config.checkpoint import Checkpoint
from despina.engine.config.settings import Settings
from despina.engine.models.registry import load_family
from despina.engine.startup.engine_core import load_engine_core

# A billion weights in experts, of which a token uses an eighth.
CONFIG = hf.Qwen3MoeConfig(
    vocab_size=32000,
    hidden_size=1024,
    num_hidden_layers=16,
    num_attention_heads=16,
    num_key_value_heads=4,
    head_dim=64,
    num_experts=64,
    num_experts_per_tok=8,
    moe_intermediate_size=320,
    norm_topk_prob=True,
    tie_word_embeddings=True,
)
NUM_STREAMS, PROMPT_LENGTH, NUM_TOKENS, ROUNDS = 32, 16, 48, 3


def generate_seconds(model, prompts, num_tokens):
    token_ids, start = torch.tensor(prompts), time.perf_counter()
    model.generate(token_ids, attention_mask=torch.ones_like(token_ids), max_new_tokens=num_tokens)
    return time.perf_counter() - start


def fastest_peer(folder, prompts):
    """Return transformers' model in the dtype, and with the experts' code, that generate fastest here."""
    trials = []
    for dtype, way in product((torch.bfloat16, torch.float32), ("grouped_mm", "eager")):
        load = partial(
            hf.AutoModelForCausalLM.from_pretrained, folder, dtype=dtype, experts_implementation=way
        )
        generate_seconds(model := load(), prompts, 2)
        trials.append((generate_seconds(model, prompts, 8), f"{dtype}, {way}", load))
        del model
    _, name, load = min(trials)
    return name, load()


def main():
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        hf.AutoModelForCausalLM.from_config(CONFIG, dtype=torch.bfloat16).save_pretrained(folder)
        settings = Settings(model=folder, max_model_len=1024, enable_prefix_caching=False)
        core = load_engine_core(load_family(Checkpoint.open(settings)), settings, "cpu")
        num_bytes = core.runner.model.flops_per_token  # two operations and two bytes for each weight
        rounds = [(decode_seconds(core, [PROMPT_LENGTH], 128), bandwidth()) for _ in range(ROUNDS)]
        seconds, ceiling = map(statistics.median, zip(*rounds, strict=True))
        print(
            f"One stream: {1 / seconds:.1f} tokens/s of {num_bytes / 1e6:.0f} MB each, "
            f"{num_bytes / seconds / ceiling:.0%} of {ceiling / 1e9:.1f} GB/s"
        )
        prompts = [random_tokens(core, PROMPT_LENGTH) for _ in range(NUM_STREAMS)]
        name, peer = fastest_peer(folder, prompts)
        rounds = [
            (run_requests(core, prompts, NUM_TOKENS)[-1][0], generate_seconds(peer, prompts, NUM_TOKENS))
            for _ in range(ROUNDS)
        ]
        ours, theirs = (
            NUM_STREAMS * NUM_TOKENS / statistics.median(one) for one in zip(*rounds, strict=True)
        )
        print(f"{NUM_STREAMS} streams: {ours:.0f} tokens/s, {ours / theirs:.2f} times `generate` ({name})")


if __name__ == "__main__":
    main()
