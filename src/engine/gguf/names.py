"""Gives a GGUF file's tensors the names under which our families read them."""

import re
from collections.abc import Iterator

from despina.engine.gguf.configs import Config
from despina.engine.gguf.file import GgufFile
from despina.engine.gguf.fused import layer_parts
from despina.engine.gguf.header import GgufTensor
from despina.engine.gguf.rope import DIVISORS
from despina.engine.gguf.undoing import undo_conversion
from despina.engine.gguf.weight import Weight
from despina.errors import LoadError

_IN_LAYER = re.compile(r"blk\.(?P<layer>\d+)\.(?P<name>.+)")
_OUTSIDE_LAYERS = {
    "token_embd.weight": "model.embed_tokens.weight",
    "output.weight": "lm_head.weight",
    "output_norm.weight": "model.norm.weight",
    "per_layer_token_embd.weight": "model.embed_tokens_per_layer.weight",
    "per_layer_model_proj.weight": "model.per_layer_model_projection.weight",
    "per_layer_proj_norm.weight": "model.per_layer_projection_norm.weight",
}
# What a layer's tensors are called, by their whole name or else by its first part. `{}` is for an expert.
_USUAL = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_sinks.weight": "self_attn.sinks",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_exps": "mlp.experts.{}.gate_proj",
    "ffn_up_exps": "mlp.experts.{}.up_proj",
    "ffn_down_exps": "mlp.experts.{}.down_proj",
}
_GEMMA2 = _USUAL | {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
_GEMMA4 = _GEMMA2 | {
    "layer_output_scale.weight": "layer_scalar",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "ffn_gate_exps": "experts.{}.gate_proj",
    "ffn_up_exps": "experts.{}.up_proj",
    "ffn_down_exps": "experts.{}.down_proj",
}
_GLM4_MOE = _USUAL | {
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    "ffn_gate_shexp": "mlp.shared_experts.gate_proj",
    "ffn_up_shexp": "mlp.shared_experts.up_proj",
    "ffn_down_shexp": "mlp.shared_experts.down_proj",
}
_HYBRID = _USUAL | {
    "ssm_q": "linear_attn.in_proj_q",
    "ssm_k": "linear_attn.in_proj_k",
    "ssm_v": "linear_attn.in_proj_v",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_ba": "linear_attn.in_proj_ba",
    "ssm_in": "linear_attn.in_proj_qkvz",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj",
}
_BY_ARCHITECTURE = {
    "gemma2": _GEMMA2,
    "gemma3": _GEMMA2,
    "gemma4": _GEMMA4,
    "glm4moe": _GLM4_MOE,
    "qwen3next": _HYBRID,
    "qwen35": _HYBRID,
    "qwen35moe": _HYBRID,
}


def _unknown(tensor: GgufTensor) -> LoadError:
    return LoadError(f"{tensor.file} has the tensor {tensor.name}, which is not supported")


def _name_in_layer(name: str, names: dict[str, str]) -> str | None:
    if name in names:
        return names[name]
    module, *numbers, kind = name.split(".") if "." in name else (name, "")
    pattern = names.get(module, "")
    if not pattern or kind not in ("weight", "bias") or len(numbers) != pattern.count("{}"):
        return None
    return f"{pattern.format(*numbers)}.{kind}"


def _layer_of(tensor: GgufTensor) -> int:
    """Return the index of the tensor's layer, or -1 if it is in none."""
    match = _IN_LAYER.fullmatch(tensor.name)
    return int(match["layer"]) if match else -1


def _named(file: GgufFile, config: Config) -> Iterator[tuple[str, GgufTensor]]:
    names = _BY_ARCHITECTURE.get(file.architecture, _USUAL)
    num_predicting = file.metadata.get(f"{file.architecture}.nextn_predict_layers", 0)
    num_layers = config["num_hidden_layers"]
    for tensor in sorted(file.tensors.values(), key=_layer_of):
        layer = _layer_of(tensor)
        if tensor.name == DIVISORS or num_layers <= layer < num_layers + num_predicting:
            continue
        if tensor.name in _OUTSIDE_LAYERS:
            yield _OUTSIDE_LAYERS[tensor.name], tensor
            continue
        if not 0 <= layer < num_layers:
            raise _unknown(tensor)
        *_, own_name = tensor.name.split(".", 2)
        for part_name, part in layer_parts(own_name, tensor, config, layer):
            name = _name_in_layer(part_name, names)
            if name is None:
                raise _unknown(tensor)
            yield f"model.layers.{layer}.{name}", part


def text_weights(file: GgufFile, config: Config) -> list[Weight]:
    """List the language model's weights, layer by layer. Those for multi-token prediction are left out."""
    weights: dict[str, Weight] = {}
    for name, tensor in _named(file, config):
        if name in weights:
            raise _unknown(tensor)
        weights[name] = undo_conversion(Weight(name, (tensor,)), file.architecture, config)
    return list(weights.values())
