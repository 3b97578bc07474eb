"""Cuts the tensors that hold several weights into one for each: fused matrices, and stacks of experts."""

from collections.abc import Iterator

from despina.engine.gguf.configs import Config
from despina.engine.gguf.header import GgufTensor
from despina.errors import LoadError

_STACK = "_exps"


def _attention_parts(config: Config, layer: int) -> dict[str, int]:
    own = config | config.get("per_layer_config", {}).get(str(layer), {})
    query_size = own["num_attention_heads"] * own["head_dim"]
    key_size = own["num_key_value_heads"] * own["head_dim"]
    if "linear_num_key_heads" in config:  # each query has a gate
        query_size *= 2
    return {"attn_q": query_size, "attn_k": key_size, "attn_v": key_size}


def _recurrent_parts(config: Config) -> dict[str, dict[str, int]]:
    num_heads = config["linear_num_value_heads"]
    key_size = config["linear_num_key_heads"] * config["linear_key_head_dim"]
    value_size = num_heads * config["linear_value_head_dim"]
    inputs = {"ssm_q": key_size, "ssm_k": key_size, "ssm_v": value_size}
    return {
        "attn_qkv": inputs,
        "attn_qkv_gate": inputs | {"attn_gate": value_size},
        "ssm_beta_alpha": {"ssm_beta": num_heads, "ssm_alpha": num_heads},
    }


def _parts_of(module: str, config: Config, layer: int) -> dict[str, int] | None:
    """Return the height of each matrix that `module` fuses, by its name."""
    layer_types = config.get("layer_types")
    if layer_types and layer_types[layer] == "linear_attention":
        return _recurrent_parts(config).get(module)
    if module == "attn_qkv":
        return _attention_parts(config, layer)
    return None


def _cut(tensor: GgufTensor, heights: dict[str, int]) -> Iterator[tuple[str, GgufTensor]]:
    total = sum(heights.values())
    if tensor.shape[0] != total:
        raise LoadError(
            f"the tensor {tensor.name} of {tensor.file} has {tensor.shape[0]} rows, and not {total}"
        )
    start = 0
    for module, height in heights.items():
        yield module, tensor.part(start, start + height)
        start += height


def layer_parts(
    name: str, tensor: GgufTensor, config: Config, layer: int
) -> Iterator[tuple[str, GgufTensor]]:
    """Yield the weights in a layer's tensor by name. An expert's have names such as `ffn_up_exps.3.bias`."""
    module, _, kind = name.partition(".")
    heights = _parts_of(module, config, layer)
    if heights:
        for part_name, part in _cut(tensor, heights):
            yield f"{part_name}.{kind}", part
    elif module.endswith(_STACK) and len(tensor.shape) > 1:
        for expert in range(tensor.shape[0]):
            item = tensor.item(expert)
            if module != "ffn_gate_up_exps":
                yield f"{module}.{expert}.{kind}", item
                continue
            halves = dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), item.shape[0] // 2)
            for part_name, part in _cut(item, halves):
                yield f"{part_name}.{expert}.{kind}", part
    else:
        yield name, tensor
