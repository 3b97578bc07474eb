"""Tiny checkpoints with latent attention, and the shapes at which its ops are probed."""

from dataclasses import replace

import torch
import transformers as hf

from despina.engine.kv_cache.kinds.latent import LatentAttention
from despina.engine.kv_cache.spec import AttentionSpec
from despina.engine.ops.quantized_weight import FP8
from tests.support.checkpoints import randomise, text_model
from tests.support.mixer_models import GROUPED, LATENT
from tests.support.shapes import SMALL_SHAPES

# All the widths differ, so that taking one for another shows.
_SIZES = LATENT | {"kv_lora_rank": 32, "v_head_dim": 12, "num_key_value_heads": 4}
_EXPERTS = GROUPED | {"first_k_dense_replace": 1}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 128.0, "original_max_position_embeddings": 8}
_YARN |= {"mscale": 1.0, "mscale_all_dim": 0.7}
_ONE_GROUP = {"n_group": 1, "topk_group": 1}
LATENT_MODELS = {
    "deepseek_v3": (hf.DeepseekV3Config, _EXPERTS | {"rope_parameters": _YARN, "attention_bias": True}),
    # Kimi K2 is DeepSeek-V3's code with one group of experts.
    "kimi_k2": (hf.DeepseekV3Config, _EXPERTS | _ONE_GROUP | {"rope_interleave": False}),
    "deepseek_v2": (hf.DeepseekV2Config, _EXPERTS | {"q_lora_rank": None}),
    "glm4_moe_lite": (hf.Glm4MoeLiteConfig, GROUPED | _ONE_GROUP | {"v_head_dim": 40}),
    # Its queries grow every 8 positions here.
    "mistral4": (hf.Mistral4Config, _EXPERTS | {"rope_parameters": _YARN | {"llama_4_scaling_beta": 0.3}}),
    "minicpm3": (hf.MiniCPM3Config, {"scale_emb": 1, "dim_model_base": 48}),
    "youtu": (hf.YoutuConfig, {"tie_word_embeddings": False}),
}
if hasattr(hf, "AXK1Config"):
    LATENT_MODELS["axk1"] = (hf.AXK1Config, _EXPERTS)


@torch.no_grad()
def save_latent_checkpoint(name, folder, **changes):
    torch.manual_seed(0)
    config_class, options = LATENT_MODELS[name]
    model, tokenizer = text_model(config_class, **_SIZES | options | changes)
    randomise(model)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def latent_shapes(num_heads, latent_size, rotary_size, key_size, value_size, **changes):
    kind = LatentAttention(latent_size, key_size, value_size)
    spec = AttentionSpec(num_heads, 1, latent_size + rotary_size, kind)
    return replace(spec.fit(SMALL_SHAPES["plain"]), **changes)


# The heads are those of one rank.
REAL_LATENT_SHAPES = {
    "DeepSeek-V3 on 8 ranks": latent_shapes(16, 512, 64, 128, 128, dtype=torch.bfloat16),
    "GLM-4 MoE Lite": latent_shapes(20, 512, 64, 192, 256, dtype=torch.bfloat16),
    "Mistral Small 4 with FP8 KV": latent_shapes(32, 256, 64, 64, 128, dtype=torch.bfloat16, kv_dtype=FP8),
}
# Three groups of heads, and no width that is a power of two.
ODD_LATENT_SHAPES = latent_shapes(66, 24, 12, 20, 10, block_size=5)
