"""Writes a tiny checkpoint in each quantised format, with that format's own library.

Beside each NAME is NAME_read: a plain checkpoint of the weights that the library's own reader gets back.
It is a program of its own, since these libraries patch transformers:
python -m tests.support.quantized_checkpoints FOLDER [NAME ...]
"""

import copy
import json
import sys
import types
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import qwen_vl, randomise, text_model
from tests.support.media import ROOT
from tests.support.mixer_models import DELTA_NET, GEMMA4_SMALL, GEMMA4_TEXT, QWEN3_TOWER

LIBRARIES = ROOT / ".venv/formats"
SIZES = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "vocab_size": 320}
PER_LAYER = {"hidden_size_per_layer_input": 32}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
WHOLE_GROUPS = {"linear_value_head_dim": 8, "intermediate_size": 96}
# In these, as in a large model, one matrix or one layer is a small part of the whole.
DEEP = SIZES | {
    "num_hidden_layers": 8,
    "hidden_size": 128,
    "intermediate_size": 256,
    "moe_intermediate_size": 256,
    "num_experts_per_tok": 2,
}
DEEPSEEK = {
    "n_routed_experts": 4,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "num_key_value_heads": 4,
}
DEEPSEEK |= {
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
}
INDEXED = DEEPSEEK | {"index_n_heads": 32, "index_head_dim": 32, "index_topk": 8}
INDEXED |= {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
HYBRID_EXPERTS = DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 96}
HYBRID_EXPERTS |= {"hidden_size": 64, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
NEVER_QUANTIZED = ("lm_head", "embed_tokens", "mlp.gate.", "shared_expert_gate", "visual")
MODELS = {
    "glm_moe_dsa": partial(text_model, hf.GlmMoeDsaConfig, **SIZES, **INDEXED),
    "qwen2": partial(text_model, hf.Qwen2Config, **SIZES),  # it has biases
    "llama": partial(text_model, hf.LlamaConfig, **SIZES),
    "gemma4": partial(text_model, hf.Gemma4TextConfig, **GEMMA4_SMALL | SIZES | PER_LAYER),
    "gemma4_moe": partial(text_model, hf.Gemma4TextConfig, **GEMMA4_TEXT | SIZES | PER_LAYER),
    "qwen3_moe": partial(text_model, hf.Qwen3MoeConfig, **SIZES, **EXPERTS),
    "llama4": partial(
        text_model, hf.Llama4TextConfig, **SIZES, num_local_experts=4, intermediate_size_mlp=96
    ),
    "gpt_oss": partial(text_model, hf.GptOssConfig, **SIZES, num_local_experts=4, num_experts_per_tok=2),
    "qwen3_5": partial(qwen_vl, "Qwen3_5", QWEN3_TOWER, DELTA_NET | WHOLE_GROUPS),
    "deep_qwen3_moe": partial(text_model, hf.Qwen3MoeConfig, **DEEP, num_experts=4),
    "deep_gpt_oss": partial(text_model, hf.GptOssConfig, **DEEP, num_local_experts=4),
    "deep_deepseek": partial(text_model, hf.DeepseekV3Config, **DEEP, **DEEPSEEK),
    "qwen3_5_moe": partial(qwen_vl, "Qwen3_5Moe", QWEN3_TOWER | {"out_hidden_size": 64}, HYBRID_EXPERTS),
    "qwen3_next": partial(text_model, hf.Qwen3NextConfig, **HYBRID_EXPERTS),
}


def plain(name, folder):
    """Save the model in bfloat16, and return it with its weights as they are named in the file."""
    torch.manual_seed(0)
    model, tokenizer = MODELS[name]()
    randomise(model)
    model.bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, {key: one.clone() for key, one in load_file(folder / "model.safetensors").items()}


def save(folder, weights, config=None):
    save_file(
        {key: one.detach().contiguous().clone() for key, one in weights.items()}, folder / "model.safetensors"
    )
    if config:
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": config}))


def by_matrix(name, folder, twin, convert, config, left_out=()):
    """`convert` gives a matrix's tensors by the ends of their names, and the matrix that is read back."""
    (_, weights), (_, read) = plain(name, folder), plain(name, twin)
    skipped = NEVER_QUANTIZED + left_out
    for key in [
        key for key, one in read.items() if one.dim() == 2 and not any(part in key for part in skipped)
    ]:
        tensors, read[key] = convert(weights.pop(key).float())
        weights = {f"{key.removesuffix('weight')}{end}": one for end, one in tensors.items()} | weights
    save(folder, weights, config)
    save(twin, read)


def bare_package(name):
    """Make a library's modules importable without its `__init__`, which imports all of its models."""
    sys.modules[name] = types.ModuleType(name)
    sys.modules[name].__path__ = [str(LIBRARIES / name)]


def as_linear(matrix):
    layer = torch.nn.Linear(matrix.shape[1], len(matrix), bias=False)
    layer.weight.data = matrix
    return layer


def awq(name, folder, twin, left_out=()):
    bare_package("awq")
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    def convert(matrix):
        low, high = matrix.unflatten(1, (-1, 32)).aminmax(dim=-1)
        scales = ((high - low) / 14).half().float()
        zeros = (-low / scales).ceil()
        matrix = matrix.clamp(max=((15 - zeros) * scales).repeat_interleave(32, dim=1))
        layer = WQLinear_GEMM.from_linear(as_linear(matrix), 4, 32, scales=scales.T, zeros=zeros.T)
        return layer.state_dict(), dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, 32).T

    config = hf.AwqConfig(group_size=32, modules_to_not_convert=["mlp.gate", *left_out]).to_dict()
    by_matrix(name, folder, twin, convert, config, left_out)


def gptq(name, folder, twin, bits, group_size, sym, desc_act, left_out=()):
    bare_package("auto_gptq")
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear
    from auto_gptq.quantization.gptq import GPTQ

    def convert(matrix):
        solver, width = GPTQ(layer := as_linear(matrix)), matrix.shape[1]
        solver.quantizer.configure(bits, perchannel=True, sym=sym)
        solver.add_batch(torch.randn(1, 200, width) * torch.rand(width), None)
        with patch("torch.cuda.synchronize"):
            found = solver.fasterquant(group_size=group_size, actorder=desc_act)
        packed = QuantLinear(bits, group_size, width, len(matrix), bias=True, weight_dtype=torch.float32)
        packed.pack(layer, *found)
        return packed.state_dict(), packed(torch.eye(width)).T

    config = {
        "quant_method": "gptq",
        "bits": bits,
        "group_size": group_size,
        "sym": sym,
        "desc_act": desc_act,
    }
    if left_out:
        config["dynamic"] = {f"-:.*{part}.*": {} for part in left_out}
    by_matrix(name, folder, twin, convert, config, left_out)


def fp8(name, folder, twin, left_out=("k_proj",)):
    """As Qwen and DeepSeek publish it. By default, one part of a fused projection is left out."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = hf.FineGrainedFP8Config(
        weight_block_size=(16, 32), modules_to_not_convert=["lm_head", *left_out]
    )
    quantizer = types.SimpleNamespace(quantization_config=config)

    def convert(matrix):
        stored = Fp8Quantize(quantizer).convert({"m.weight": [matrix]})
        tensors = {key.removeprefix("m."): one for key, one in stored.items()}
        return tensors, Fp8Dequantize(quantizer)._dequantize_one(*tensors.values(), torch.float32)

    by_matrix(name, folder, twin, convert, config.to_dict(), left_out)


def mxfp4(name, folder, twin):
    """gpt-oss's own writer needs a GPU. Any bytes are valid codes, so these are random."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    (_, weights), (_, read) = plain(name, folder), plain(name, twin)
    for key in [key for key in read if key.endswith("_proj")]:
        count, width, height = weights.pop(key).shape
        blocks = torch.randint(256, (count, height, width // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 124, blocks.shape[:-1], dtype=torch.uint8)
        weights |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
        read[key] = convert_moe_packed_tensors(blocks, scales)
    save(folder, weights, {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]})
    save(twin, read)


def compressed_tensors(name, folder, twin, preset, **changes):
    """With a pattern that leaves out one part of a fused projection."""
    import compressed_tensors.quantization as ct
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    (model, _), (_, read) = plain(name, folder), plain(name, twin)
    scheme = ct.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = args = scheme.weights.model_copy(update=changes)
    config = ct.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head", r"re:.*0\.mlp\.up_proj"])
    ct.apply_quantization_config(model.float(), config)
    for layer in (one for one in model.modules() if hasattr(one, "weight_scale")):
        rows, columns = layer.weight_scale.shape if layer.weight_scale.dim() == 2 else (1, 1)
        blocks = layer.weight.unflatten(1, (columns, -1)).unflatten(0, (rows, -1))
        ends, whole = (blocks.amin((1, 3)), blocks.amax((1, 3))), None
        if hasattr(layer, "weight_global_scale"):
            layer.weight_global_scale.data = whole = generate_gparam(*layer.weight.aminmax())
        found = dict(
            zip(("weight_scale", "weight_zero_point"), calculate_qparams(*ends, args, whole), strict=True)
        )
        for key, tensor in layer.named_parameters():
            if key in found or key.startswith("input"):
                tensor.data = found.get(key, torch.ones(1)).reshape(tensor.shape).to(tensor.dtype)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    save(folder, model.state_dict())
    compressor.update_config(folder)
    compressor.decompress_model(model)
    save(twin, {key: model.state_dict()[key] for key in read})


NVFP4 = {"num_bits": (2, 1), "block_sizes": {-1: 16, "type": "dynamic", "scale_bits": (4, 3)}}
SMALL_BLOCKS = [
    {"quantizer_name": "*proj.weight_quantizer", "cfg": {"num_bits": (4, 3), "block_sizes": {-1: 32, -2: 32}}}
]


def mixed_rules(decoder):
    """As in NVIDIA's Qwen3.6: FP8 in the mixers, and NVFP4 with 16-bit inputs in the MLPs and the head."""
    rules = [{"quantizer_name": "*in_proj_[ab].*", "enable": False}]
    for layers in (f"{decoder}*.mlp.*", "*lm_head"):
        rules.append({"quantizer_name": f"{layers}.weight_quantizer", "cfg": NVFP4, "enable": True})
        rules.append({"quantizer_name": f"{layers}.input_quantizer", "enable": False})
    return rules


def modelopt_fp8_values(codes, scale):
    from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP8QTensor

    if scale.dtype == torch.uint8:
        return MXFP8QTensor(codes.shape, torch.float32, codes).dequantize(scale=scale)
    matrix = FP8QTensor(codes.shape, torch.float32, codes)
    if scale.dim() == 4:
        return matrix.dequantize(scale=scale[:, 0, :, 0], block_sizes={-1: 32, -2: 32})
    return matrix.dequantize(scale=scale[..., None] if scale.dim() == codes.dim() - 1 else scale)


def modelopt(name, folder, twin, recipe, rules=()):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    (model, _), (_, read) = plain(name, folder), plain(name, twin)
    config = copy.deepcopy(getattr(mtq, recipe)) | {"algorithm": "max"}
    config["quant_cfg"] += rules
    mtq.quantize(model, config, lambda model: model(torch.arange(20)[None]))
    export_hf_checkpoint(model, torch.bfloat16, export_dir=folder)
    stored = load_file(folder / "model.safetensors")

    # Gemma 4's experts are saved in stacks, and ModelOpt writes each apart. Their twins are views.
    stacks = {key: read.pop(key) for key in list(read) if key.endswith("_proj") and key not in stored}
    views = {}
    for key, stack in stacks.items():
        stacks[key] = stack.float()
        for expert, fused in enumerate(stacks[key]):
            experts, _, parts = key.removesuffix("_proj").rpartition(".")
            names = [f"{experts}.{expert}.{part}_proj.weight" for part in parts.split("_")]
            views |= zip(names, fused.chunk(len(names)), strict=True)
    read |= views

    def scale_of(key):
        return f"{key.removesuffix('weight')}{'' if key.endswith('weight') else '_'}weight_scale"

    for key in [key for key in read if key.endswith(("weight", "_proj")) and scale_of(key) in stored]:
        turn = (lambda one: one.mT.contiguous()) if read[key].dim() == 3 else torch.clone  # stacks of experts
        scale, shape, codes = stored[scale_of(key)], turn(read[key]).shape, turn(stored[key])
        if whole := stored.get(f"{scale_of(key)}_2"):
            codes = mtq.qtensor.NVFP4QTensor(shape, torch.float32, codes)
            read[key] = turn(codes.dequantize(scale=turn(scale), double_scale=whole, block_sizes={-1: 16}))
        else:
            read[key] = turn(modelopt_fp8_values(codes, scale))
    for key, view in views.items():
        view.copy_(read.pop(key))
    save(twin, read | stacks)


FORMATS = {
    "ct_w4a16": partial(compressed_tensors, "qwen2", preset="W4A16", group_size=32),
    "ct_w4a16_zeros": partial(compressed_tensors, "qwen2", preset="W4A16_ASYM", group_size=32),
    "ct_w8a16": partial(compressed_tensors, "llama", preset="W8A16", group_size=32),
    "ct_w8a8": partial(compressed_tensors, "qwen2", preset="W8A8"),
    "ct_fp8_tensor": partial(compressed_tensors, "llama", preset="FP8"),
    "ct_fp8_channel": partial(compressed_tensors, "qwen2", preset="FP8_DYNAMIC"),
    "ct_fp8_block": partial(compressed_tensors, "llama", preset="FP8_BLOCK", block_structure=[16, 32]),
    "ct_nvfp4": partial(compressed_tensors, "llama", preset="NVFP4"),
    "fp8": partial(fp8, "qwen2"),
    "fp8_moe": partial(fp8, "qwen3_moe"),
    "awq": partial(awq, "qwen2"),
    "awq_moe": partial(awq, "qwen3_moe"),
    "gptq": partial(gptq, "llama", bits=4, group_size=32, sym=True, desc_act=False),
    "gptq_act_order": partial(gptq, "qwen2", bits=4, group_size=32, sym=False, desc_act=True),
    "gptq_8_bits": partial(gptq, "llama", bits=8, group_size=-1, sym=False, desc_act=False),
    "mxfp4": partial(mxfp4, "gpt_oss"),
    "modelopt_fp8": partial(modelopt, "llama", recipe="FP8_DEFAULT_CFG"),
    "modelopt_nvfp4": partial(modelopt, "llama", recipe="NVFP4_DEFAULT_CFG"),
    "modelopt_fp8_stacks": partial(modelopt, "gpt_oss", recipe="FP8_DEFAULT_CFG"),
    "modelopt_nvfp4_stacks": partial(modelopt, "llama4", recipe="NVFP4_DEFAULT_CFG"),
    "modelopt_fp8_block": partial(
        modelopt, "llama", recipe="FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG", rules=SMALL_BLOCKS
    ),
    "modelopt_mxfp8": partial(modelopt, "llama", recipe="MXFP8_DEFAULT_CFG"),
}
# These are read into a form that one of the above has, and so run the same kernels.
OTHER_SPELLINGS = {
    "fp8_indexed": partial(fp8, "glm_moe_dsa"),
    "ct_w4a16_gemma4": partial(compressed_tensors, "gemma4", preset="W4A16", group_size=32),
    "modelopt_nvfp4_gemma4": partial(modelopt, "gemma4_moe", recipe="NVFP4_DEFAULT_CFG"),
    "modelopt_w4a16": partial(modelopt, "llama", recipe="W4A16_NVFP4_CFG"),
    "modelopt_fp8_channel": partial(modelopt, "qwen2", recipe="FP8_PER_CHANNEL_PER_TOKEN_CFG"),
    "modelopt_mixed": partial(modelopt, "llama", recipe="FP8_DEFAULT_CFG", rules=mixed_rules("*")),
}
HYBRID = "modelopt_mixed_hybrid"
CHECKPOINTS = FORMATS | OTHER_SPELLINGS
CHECKPOINTS[HYBRID] = partial(modelopt, "qwen3_5", recipe="FP8_DEFAULT_CFG", rules=mixed_rules("*language"))
DEEP_CHECKPOINTS = {
    "deep_fp8": partial(fp8, "deep_qwen3_moe"),
    "deep_awq": partial(awq, "deep_qwen3_moe"),
    "deep_mxfp4": partial(mxfp4, "deep_gpt_oss"),
    "deep_fp8_deepseek": partial(fp8, "deep_deepseek"),
}
ALL_BUT_EXPERTS = ("linear_attn", "self_attn", "shared_expert")
ONLY_EXPERTS = [{"quantizer_name": f"*{part}*", "enable": False} for part in (*ALL_BUT_EXPERTS, "visual")]
NO_GATES = [{"quantizer_name": "*shared_expert_gate*", "enable": False}]
# Each leaves out the layers that the published checkpoints of its format do.
HYBRIDS_WITH_EXPERTS = {
    "fp8_hybrid": partial(fp8, "qwen3_5_moe", left_out=("in_proj_a", "in_proj_b")),
    "gptq_hybrid": partial(
        gptq, "qwen3_5_moe", bits=4, group_size=32, sym=True, desc_act=False, left_out=ALL_BUT_EXPERTS
    ),
    "awq_hybrid": partial(awq, "qwen3_next", left_out=("in_proj_ba",)),
    "modelopt_nvfp4_hybrid": partial(modelopt, "qwen3_5_moe", recipe="NVFP4_DEFAULT_CFG", rules=ONLY_EXPERTS),
    "modelopt_mixed_experts_hybrid": partial(
        modelopt, "qwen3_5_moe", recipe="FP8_DEFAULT_CFG", rules=mixed_rules("*language") + NO_GATES
    ),
}
CHECKPOINTS |= HYBRIDS_WITH_EXPERTS

if __name__ == "__main__":
    import peft  # noqa: F401  (before it could see the libraries)

    sys.path.append(str(LIBRARIES))
    with torch.no_grad():
        writers = CHECKPOINTS | DEEP_CHECKPOINTS
        for key in sys.argv[2:] or writers:
            writers[key](Path(sys.argv[1], key), Path(sys.argv[1], f"{key}_read"))
