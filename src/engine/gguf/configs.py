"""Writes the config.json of each architecture that we serve, from a GGUF file's metadata."""

from collections.abc import Callable
from functools import partial
from typing import Any

from gguf import ExpertGatingFuncType, PoolingType

from despina.engine.gguf.file import GgufFile
from despina.engine.gguf.keys import Keys
from despina.engine.gguf.rope import USUAL_THETA, as_proportional, read_rope, with_divisors
from despina.errors import LoadError

Config = dict[str, Any]

_GEMMA2_27B_LAYERS = 46
_GEMMA3_27B_LAYERS = 62


def _model(model_type: str, architecture: str) -> Config:
    return {"model_type": model_type, "architectures": [architecture]}


def _num_layers(keys: Keys) -> int:
    """Count the layers, without those for multi-token prediction, which come last."""
    count = keys.count("block_count") - keys.count("nextn_predict_layers", 0)
    if not 0 < count <= len(keys.file.tensors):
        raise keys.refusal("block_count")
    return count


def _vocab_size(keys: Keys) -> int:
    embeddings = keys.file.tensors.get("token_embd.weight")
    if embeddings is None:
        raise LoadError(f"{keys.file.path} lacks the tensor token_embd.weight")
    keys.get("vocab_size", None)  # the embeddings say it too, and the converter may have cut their padding
    return embeddings.shape[0]


def _sizes(keys: Keys) -> Config:
    """Read what every decoder has, and has alike in all its layers."""
    keys.expect("attention.causal", True)  # noqa: FBT003
    keys.expect("pooling_type", PoolingType.NONE, PoolingType.LAST)
    keys.expect("tensor_data_layout", "Meta AI original pth")
    # Converters have copied these into files whose architecture has no use for them.
    keys.get("use_parallel_residual", None)
    keys.get("attention.layer_norm_epsilon", None)
    hidden_size = keys.count("embedding_length")
    num_heads = keys.count("attention.head_count")
    head_size = keys.count("attention.key_length", hidden_size // num_heads)
    keys.expect("attention.value_length", head_size)
    keys.expect("embedding_length_out", hidden_size)
    return {
        "vocab_size": _vocab_size(keys),
        "hidden_size": hidden_size,
        "num_hidden_layers": _num_layers(keys),
        "num_attention_heads": num_heads,
        "head_dim": head_size,
        "max_position_embeddings": keys.count("context_length"),
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "tie_word_embeddings": not keys.has_tensor("output.weight"),
    }


def _decoder(keys: Keys, may_rotate_part: bool = False) -> Config:
    """Read a decoder whose layers all have the same heads and the same RoPE."""
    config = _sizes(keys)
    head_size = config["head_dim"]
    rope = read_rope(keys, truncates=keys.file.architecture != "gpt-oss")
    rotary_size = keys.count("rope.dimension_count", head_size)
    if may_rotate_part and rotary_size <= head_size:
        rope["partial_rotary_factor"] = rotary_size / head_size
    elif rotary_size != head_size:
        raise keys.refusal("rope.dimension_count")
    config["num_key_value_heads"] = keys.count("attention.head_count_kv", config["num_attention_heads"])
    config["rope_parameters"] = with_divisors(keys, rope, rotary_size)
    mlp_size = keys.count("feed_forward_length", 0)
    if mlp_size:  # a model with experts in every layer may have none
        config["intermediate_size"] = mlp_size
    return config


def _has_bias(keys: Keys, module: str = "attn_q") -> bool:
    endings = (f".{module}.bias", ".attn_qkv.bias") if module == "attn_q" else f".{module}.bias"
    return any(name.endswith(endings) for name in keys.file.tensors)


def _experts(keys: Keys, count_key: str) -> Config:
    """Read how many experts there are, and are used. Their router is a softmax without groups."""
    keys.expect("expert_gating_func", ExpertGatingFuncType.SOFTMAX)
    keys.expect("expert_group_count", 0, 1)
    keys.expect("expert_group_used_count", 0, 1)
    return {count_key: keys.count("expert_count"), "num_experts_per_tok": keys.count("expert_used_count")}


def _layer_types(keys: Keys, num_layers: int, period: int) -> list[str]:
    """Say which layers have a window. Unless the file lists them, the last in each `period` has none."""
    name = "attention.sliding_window_pattern"
    if isinstance(keys.get(name, None), list):
        has_window = keys.by_layer(name, num_layers)
    else:
        period = keys.count(name, period)
        has_window = [(index + 1) % period for index in range(num_layers)]
    return ["sliding_attention" if flag else "full_attention" for flag in has_window]


def _llama(keys: Keys) -> Config:
    config = _decoder(keys)
    if keys.count("expert_count", 0):
        experts = _experts(keys, "num_local_experts")
        return _model("mixtral", "MixtralForCausalLM") | config | experts | {"sliding_window": None}
    keys.expect("expert_used_count", 0)
    biases = {"attention_bias": _has_bias(keys), "mlp_bias": _has_bias(keys, "ffn_down")}
    return _model("llama", "LlamaForCausalLM") | config | biases


def _qwen2(keys: Keys) -> Config:
    return _model("qwen2", "Qwen2ForCausalLM") | _decoder(keys)


def _qwen3(keys: Keys) -> Config:
    return _model("qwen3", "Qwen3ForCausalLM") | _decoder(keys) | {"attention_bias": _has_bias(keys)}


def _qwen_experts(keys: Keys) -> Config:
    sizes = {"moe_intermediate_size": keys.count("expert_feed_forward_length")}
    return _experts(keys, "num_experts") | sizes


def _qwen3_moe(keys: Keys) -> Config:
    keys.expect("expert_shared_feed_forward_length", 0)
    config = _qwen3(keys) | _qwen_experts(keys) | {"norm_topk_prob": True}
    return config | _model("qwen3_moe", "Qwen3MoeForCausalLM")


def _with_mrope(read_config: Callable[[Keys], Config], keys: Keys) -> Config:
    """Read a vision model's language model. These keys come with its mmproj, as only images need them."""
    keys.get("rope.dimension_sections", None)
    keys.get("n_deepstack_layers", None)
    return read_config(keys)


def _hybrid(keys: Keys) -> Config:
    """Read what Qwen3-Next and Qwen3.5 have in common."""
    config = _decoder(keys, may_rotate_part=True)
    num_layers = config["num_hidden_layers"]
    interval = keys.count("full_attention_interval", 4)
    by_interval = [(index + 1) % interval for index in range(num_layers)]
    is_recurrent = keys.by_layer("attention.recurrent_layers", num_layers, by_interval)
    num_value_heads = keys.count("ssm.time_step_rank")
    num_key_heads = keys.count("ssm.group_count")
    if num_value_heads % num_key_heads:
        raise keys.refusal("ssm.group_count")
    return config | {
        "layer_types": ["linear_attention" if flag else "full_attention" for flag in is_recurrent],
        "attention_bias": _has_bias(keys),
        "linear_conv_kernel_dim": keys.count("ssm.conv_kernel"),
        "linear_num_key_heads": num_key_heads,
        "linear_key_head_dim": keys.count("ssm.state_size"),
        "linear_num_value_heads": num_value_heads,
        "linear_value_head_dim": keys.count("ssm.inner_size") // num_value_heads,
    }


def _shared_expert(keys: Keys) -> Config:
    return {"shared_expert_intermediate_size": keys.count("expert_shared_feed_forward_length")}


def _qwen3_next(keys: Keys) -> Config:
    config = _hybrid(keys) | _qwen_experts(keys) | _shared_expert(keys) | {"norm_topk_prob": True}
    return _model("qwen3_next", "Qwen3NextForCausalLM") | config


def _qwen35(keys: Keys) -> Config:
    config = _with_mrope(_hybrid, keys)
    *sections, fourth = keys.by_layer("rope.dimension_sections", 4)
    if fourth:
        raise keys.refusal("rope.dimension_sections")
    config["rope_parameters"] |= {"mrope_section": sections, "mrope_interleaved": True}
    return _model("qwen3_5_text", "Qwen3_5ForCausalLM") | config


def _qwen35_moe(keys: Keys) -> Config:
    config = _qwen35(keys) | _qwen_experts(keys) | _shared_expert(keys)
    return config | _model("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM")


def _gemma(keys: Keys) -> Config:
    return _model("gemma", "GemmaForCausalLM") | _decoder(keys) | {"hidden_act": "gelu_pytorch_tanh"}


def _query_scalar(config: Config, layers_of_27b: int) -> int:
    """Return `query_pre_attn_scalar`. A file lacks it, so llama.cpp too tells the model by its depth."""
    if config["num_hidden_layers"] == layers_of_27b:
        return config["hidden_size"] // config["num_attention_heads"]
    return config["head_dim"]


def _gemma2(keys: Keys) -> Config:
    config = _model("gemma2", "Gemma2ForCausalLM") | _decoder(keys)
    keys.expect("rope.freq_base_swa", config["rope_parameters"]["rope_theta"])
    return config | {
        "query_pre_attn_scalar": _query_scalar(config, _GEMMA2_27B_LAYERS),
        "attn_logit_softcapping": keys.number("attn_logit_softcapping", 50.0),
        "final_logit_softcapping": keys.number("final_logit_softcapping", 30.0),
        "sliding_window": keys.count("attention.sliding_window", 4096),
        "layer_types": _layer_types(keys, config["num_hidden_layers"], period=2),
    }


def _with_sliding_rope(keys: Keys, full_rope: Config) -> Config:
    sliding_rope = {"rope_type": "default", "rope_theta": keys.number("rope.freq_base_swa", USUAL_THETA)}
    return {"full_attention": full_rope, "sliding_attention": sliding_rope}


def _gemma3(keys: Keys) -> Config:
    config = _model("gemma3_text", "Gemma3ForCausalLM") | _decoder(keys)
    window = keys.count("attention.sliding_window", 0)
    return config | {
        "query_pre_attn_scalar": _query_scalar(config, _GEMMA3_27B_LAYERS),
        "final_logit_softcapping": keys.number("final_logit_softcapping", 0.0) or None,
        "sliding_window": window or config["max_position_embeddings"],
        "layer_types": _layer_types(keys, config["num_hidden_layers"], period=6 if window else 1),
        "rope_parameters": _with_sliding_rope(keys, config["rope_parameters"]),
    }


def _gemma4_heads(keys: Keys, config: Config, layer_types: list[str]) -> Config:
    """Read the heads, which differ between the layers with a window and the others."""
    name = "attention.head_count_kv"
    counts = keys.by_layer(name, len(layer_types))
    by_type = dict(zip(layer_types, counts, strict=True))
    if counts != [by_type[layer_type] for layer_type in layer_types]:
        raise keys.refusal(name)
    sliding_size = keys.count("attention.key_length_swa")
    keys.expect("attention.value_length_swa", sliding_size)
    keys.expect("rope.dimension_count_swa", sliding_size)
    keys.expect("rope.dimension_count", config["head_dim"])
    full_layers = [index for index, layer_type in enumerate(layer_types) if layer_type == "full_attention"]
    full_heads = {"head_dim": config["head_dim"], "num_key_value_heads": counts[-1]}
    first_full = f"blk.{full_layers[0]}"
    has_keys = keys.has_tensor(f"{first_full}.attn_k.weight")
    return {
        "head_dim": sliding_size,
        "num_key_value_heads": by_type.get("sliding_attention", counts[-1]),
        "per_layer_config": dict.fromkeys(map(str, full_layers), full_heads),
        "attention_k_eq_v": has_keys and not keys.has_tensor(f"{first_full}.attn_v.weight"),
    }


def _gemma4_mlps(keys: Keys, num_layers: int) -> Config:
    """Read the MLPs, which may be twice as wide in the layers that share KV, and any experts beside them."""
    num_sharing = keys.count("attention.shared_kv_layers", 0)
    sizes = keys.by_layer("feed_forward_length", num_layers)
    is_widened = sizes[-1] != sizes[0]
    widening = 2 if is_widened else 1
    if sizes != [sizes[0]] * (num_layers - num_sharing) + [widening * sizes[0]] * min(
        num_sharing, num_layers
    ):
        raise keys.refusal("feed_forward_length")
    return {
        "intermediate_size": sizes[0],
        "num_kv_shared_layers": num_sharing,
        "use_double_wide_mlp": is_widened,
        "enable_moe_block": keys.has_tensor("blk.0.ffn_gate_inp.weight"),
        "num_experts": keys.count("expert_count", 0) or None,
        "top_k_experts": keys.count("expert_used_count", 0) or None,
        "moe_intermediate_size": keys.count("expert_feed_forward_length", 0) or None,
    }


def _gemma4(keys: Keys) -> Config:
    config = _model("gemma4_text", "Gemma4ForCausalLM") | _sizes(keys)
    num_layers = config["num_hidden_layers"]
    layer_types = _layer_types(keys, num_layers, period=6)
    if layer_types[-1] != "full_attention":
        raise keys.refusal("attention.sliding_window_pattern")
    full_rope = as_proportional(keys, read_rope(keys), config["head_dim"])
    config |= _gemma4_heads(keys, config, layer_types) | _gemma4_mlps(keys, num_layers)
    per_layer_table = keys.file.tensors.get("per_layer_token_embd.weight")
    return config | {
        "layer_types": layer_types,
        "sliding_window": keys.count("attention.sliding_window"),
        "rope_parameters": _with_sliding_rope(keys, full_rope),
        "final_logit_softcapping": keys.number("final_logit_softcapping", 0.0) or None,
        "hidden_size_per_layer_input": keys.count("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": per_layer_table.shape[0] if per_layer_table else config["vocab_size"],
    }


def _gpt_oss(keys: Keys) -> Config:
    config = _model("gpt_oss", "GptOssForCausalLM") | _decoder(keys)
    keys.expect("rope.freq_base_swa", config["rope_parameters"]["rope_theta"])
    config |= _experts(keys, "num_local_experts")
    return config | {
        "intermediate_size": keys.count("expert_feed_forward_length"),
        "attention_bias": _has_bias(keys),
        "sliding_window": keys.count("attention.sliding_window"),
        "layer_types": _layer_types(keys, config["num_hidden_layers"], period=2),
    }


def _glm4_moe(keys: Keys) -> Config:
    config = _model("glm4_moe", "Glm4MoeForCausalLM") | _decoder(keys, may_rotate_part=True)
    keys.expect("expert_gating_func", ExpertGatingFuncType.SIGMOID)
    return config | {
        "attention_bias": _has_bias(keys),
        "use_qk_norm": keys.has_tensor("blk.0.attn_q_norm.weight"),
        "first_k_dense_replace": keys.count("leading_dense_block_count", 0),
        "moe_intermediate_size": keys.count("expert_feed_forward_length"),
        "n_routed_experts": keys.count("expert_count"),
        "n_shared_experts": keys.count("expert_shared_count"),
        "num_experts_per_tok": keys.count("expert_used_count"),
        "n_group": keys.count("expert_group_count", 0) or 1,
        "topk_group": keys.count("expert_group_used_count", 0) or 1,
        "norm_topk_prob": bool(keys.get("expert_weights_norm", default=False)),
        "routed_scaling_factor": keys.number("expert_weights_scale", 0.0) or 1.0,
    }


# By `general.architecture`.
ARCHITECTURES: dict[str, Callable[[Keys], Config]] = {
    "gemma": _gemma,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "glm4moe": _glm4_moe,
    "gpt-oss": _gpt_oss,
    "llama": _llama,
    "qwen2": _qwen2,
    "qwen2vl": partial(_with_mrope, _qwen2),
    "qwen3": _qwen3,
    "qwen3moe": _qwen3_moe,
    "qwen3next": _qwen3_next,
    "qwen3vl": partial(_with_mrope, _qwen3),
    "qwen3vlmoe": partial(_with_mrope, _qwen3_moe),
    "qwen35": _qwen35,
    "qwen35moe": _qwen35_moe,
}


def text_config(file: GgufFile) -> Config:
    """Return the config of the language model in `file`. Refuse what it says that we would not compute."""
    kind = file.metadata.get("general.type", "model")
    if kind != "model":
        raise LoadError(f"{file.path} is not a model: its `general.type` is {kind}")
    if file.architecture not in ARCHITECTURES:
        raise LoadError(
            f"{file.path} has the architecture {file.architecture}, which is not supported in GGUF; use the "
            f"model's own checkpoint. Supported: {', '.join(ARCHITECTURES)}"
        )
    keys = Keys(file)
    config = ARCHITECTURES[file.architecture](keys)
    keys.refuse_unread()
    return config
