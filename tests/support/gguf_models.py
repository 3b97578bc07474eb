"""Tiny random models as GGUF files, and what transformers computes with them."""

from contextlib import ExitStack
from functools import cache, partial

import gguf
import numpy as np
import torch
import transformers as hf

from despina.engine.request import Prompt
from tests.support.checkpoints import LLAMA3_ROPE, randomise, text_model
from tests.support.gguf_tools import convert, quantize
from tests.support.harness import run_prompts
from tests.support.tokenizers import byte_level

_tokenizer = partial(byte_level, ["<|endoftext|>"])  # which Qwen's tokenizer class would add
# A K type's rows are multiples of 256.
_SIZES = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
_SHARED = {"shared_expert_intermediate_size": 256}
_YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 256}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 64,
}
_GEMMA = {"query_pre_attn_scalar": 64, "sliding_window": 9, "final_logit_softcapping": 4.0}
_GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5000.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}
_GEMMA4 = {
    "sliding_window": 9,
    "final_logit_softcapping": 4.0,
    "global_head_dim": 128,
    "vocab_size_per_layer_input": len(_tokenizer()),
}
PROMPT_IDS = np.random.default_rng(0).integers(3, 250, 40).tolist()


def _model(config_class, **options):
    return partial(text_model, config_class, _tokenizer, **_SIZES | options)


MODELS = {
    "llama": _model(hf.LlamaConfig, tie_word_embeddings=True),
    "llama3": _model(
        hf.LlamaConfig,
        attention_bias=True,
        mlp_bias=True,
        rope_parameters=LLAMA3_ROPE | {"rope_theta": 500.0, "original_max_position_embeddings": 32},
    ),
    "mixtral": _model(hf.MixtralConfig, num_local_experts=4),
    "qwen2": _model(hf.Qwen2Config, intermediate_size=512),
    "qwen3": _model(hf.Qwen3Config, head_dim=32, rope_parameters=_YARN),
    "qwen3moe": _model(hf.Qwen3MoeConfig, **_EXPERTS, norm_topk_prob=True),
    "qwen3next": _model(hf.Qwen3NextConfig, **_HYBRID, **_EXPERTS, **_SHARED),
    "qwen35": _model(hf.Qwen3_5TextConfig, **_HYBRID),
    "qwen35moe": _model(hf.Qwen3_5MoeTextConfig, **_HYBRID, **_EXPERTS, **_SHARED),
    "gemma": _model(hf.GemmaConfig, num_key_value_heads=1),
    "gemma2": _model(hf.Gemma2Config, **_GEMMA, attn_logit_softcapping=3.0),
    "gemma3": _model(hf.Gemma3TextConfig, **_GEMMA, num_hidden_layers=6, rope_parameters=_GEMMA3_ROPE),
    "gemma4": _model(
        hf.Gemma4TextConfig,
        **_GEMMA4,
        num_hidden_layers=4,
        layer_types=["sliding_attention", "full_attention"] * 2,
        num_kv_shared_layers=2,
        use_double_wide_mlp=True,
        hidden_size_per_layer_input=64,
    ),
    "gemma4_moe": _model(
        hf.Gemma4TextConfig,
        **_GEMMA4,
        hidden_size_per_layer_input=0,
        attention_k_eq_v=True,
        num_global_key_value_heads=1,
        enable_moe_block=True,
        num_experts=4,
        top_k_experts=2,
        moe_intermediate_size=64,
    ),
    "gpt-oss": _model(hf.GptOssConfig, num_local_experts=4, num_experts_per_tok=2, sliding_window=9),
    "glm4moe": _model(
        hf.Glm4MoeConfig,
        n_routed_experts=8,
        num_experts_per_tok=2,
        n_group=2,
        moe_intermediate_size=64,
        routed_scaling_factor=2.5,
        attention_bias=True,
        use_qk_norm=True,
    ),
}
_CONVERTER_FLAGS = {
    "llama3": ["--fuse-qkv"],
    "qwen3next": ["--no-mtp"],
    "qwen35": ["--no-mtp"],
    "qwen35moe": ["--no-mtp"],
    "glm4moe": ["--no-mtp"],
}


class GgufFiles:
    """Writes each of MODELS, and each of its files, once."""

    def __init__(self, folder):
        self._folder = folder
        self.checkpoint = cache(self._checkpoint)
        self.converted = cache(self._converted)
        self.quantized = cache(self._quantized)

    def _checkpoint(self, name):
        torch.manual_seed(0)
        model, tokenizer = MODELS[name]()
        randomise(model)
        for buffer_name, buffer in model.named_buffers():
            if buffer_name.endswith("layer_scalar"):
                buffer.uniform_(0.5, 1.5)
        model.save_pretrained(self._folder / name)
        tokenizer.save_pretrained(self._folder / name)
        return self._folder / name

    def _converted(self, name, outtype="f32"):
        path = self._folder / f"{name}-{outtype}.gguf"
        flags = _CONVERTER_FLAGS.get(name, [])
        return convert(self.checkpoint(name), path, outtype, *flags, pre_tokenizer="gpt-2")

    def _quantized(self, name, type_name, *flags):
        """`flags` are llama-quantize's."""
        path = self._folder / f"{name}-{self.quantized.cache_info().misses}-{type_name}.gguf"
        return quantize(self.converted(name), path, type_name, *flags)


def rewritten(source, target, metadata=None, tensors=None, **options):
    """Copy a file with these keys and tensors changed. None removes one. `options` are the writer's."""
    reader = gguf.GGUFReader(source)
    changes = metadata or {}
    architecture = changes.get("general.architecture") or reader.fields["general.architecture"].contents()
    writer = gguf.GGUFWriter(target, architecture, **options)
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key not in ("general.architecture", *changes):
            writer.add_key_value(key, field.contents(), *field.types[:2])
    for key, value in changes.items():
        if value is not None and key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for tensor in reader.tensors:
        if tensor.name not in (tensors or {}):
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    for name, values in (tensors or {}).items():
        if values is not None:
            writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def model_of_file(path, checkpoint=None):
    """Return transformers' own reading of a GGUF file.

    It overlooks some of the metadata, such as the size of Qwen3's experts. A `checkpoint` gives the config.
    """
    options = {"gguf_file": path.name, "dtype": torch.float32}
    if checkpoint:
        options["config"] = hf.AutoConfig.from_pretrained(checkpoint)
    return hf.AutoModelForCausalLM.from_pretrained(path.parent, **options)


def model_of_checkpoint(folder):
    return hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def answer_of(harness, num_tokens=4):
    """Run PROMPT_IDS in two chunks, and then decode."""
    (answer,) = run_prompts(harness.new_core(token_budget=29), [Prompt(PROMPT_IDS)], num_tokens)
    assert answer.failure is None
    return answer


@torch.no_grad()
def logprob_errors(token_ids, logprobs, model):
    """Return by how much each of `logprobs`, for the `token_ids` after PROMPT_IDS, differs from `model`'s."""
    logits = model(torch.tensor([PROMPT_IDS + token_ids[:-1]])).logits[0, len(PROMPT_IDS) - 1 :]
    steps = zip(logprobs, logits.log_softmax(dim=-1), strict=True)
    return torch.cat([torch.tensor([*own.values()]) - row[[*own]] for own, row in steps]).abs()


def _round_to_8_bits(module, inputs):
    (x,) = inputs
    scales = x.abs().amax(dim=-1, keepdim=True) / 127
    return (x / scales).round() * scales


@torch.no_grad()
def assert_within_rounding(token_ids, logprobs, model, prompt_ids=PROMPT_IDS):
    """Our error must be under twice that of `model` itself, with its activations in 8 bits.

    The medians are compared, since any rounding may send a token to another expert.
    """
    inputs = torch.tensor([prompt_ids + token_ids[:-1]])

    def model_logprobs():
        return model(inputs).logits[0, len(prompt_ids) - 1 :].log_softmax(dim=-1)

    exact = model_logprobs()
    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, torch.nn.Linear):
                hooks.enter_context(module.register_forward_pre_hook(_round_to_8_bits))
        rounded = model_logprobs()
    own_errors = []
    rounding_errors = []
    for step, own in enumerate(logprobs):
        expected = exact[step, [*own]]
        own_errors.append(torch.tensor([*own.values()]) - expected)
        rounding_errors.append(rounded[step, [*own]] - expected)
    assert torch.cat(own_errors).abs().median() < 2 * torch.cat(rounding_errors).abs().median()
