"""Tiny checkpoints with latent or indexed attention. An indexer chooses 8 keys, or fewer."""

from functools import partial

import transformers as hf

from tests.support.checkpoints import decoder_config, qwen_vl, text_model
from tests.support.mixer_models import DELTA_NET, EXPERTS, GROUPED, LATENT, QWEN3_TOWER, SHARED
from tests.support.tokenizers import byte_level

# All the widths differ, so that taking one for another shows.
_SIZES = LATENT | {"kv_lora_rank": 32, "v_head_dim": 12, "num_key_value_heads": 4}
_EXPERTS = GROUPED | {"first_k_dense_replace": 1}
_ONE_GROUP = {"n_group": 1, "topk_group": 1}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 128.0, "original_max_position_embeddings": 8}
_YARN |= {"mscale": 1.0, "mscale_all_dim": 0.7}
# With few heads many index scores would be exactly zero, and transformers breaks ties in no fixed way.
_INDEXER = {"index_n_heads": 24, "index_head_dim": 16, "index_topk": 8}
_POOLED = {"indexer_n_heads": 24, "indexer_head_dim": 32, "indexer_budget": 8, "indexer_compress_ratio": 4}
_QWEN4 = DELTA_NET | _POOLED | {"indexer_kv_heads": 1, "hc_count": 3, "hc_lowrank": 16}
_QWEN4 |= {"num_hidden_layers": 4, "layer_types": ["linear_attention", "full_attention"] * 2}
_NGRAMS = {"ple_layer_ids": [1, 3], "ple_embed_dim": 32, "heads_per_ngram": 2, "ngram_vocab_size_base": 50}
_QWEN4_MOE = _QWEN4 | EXPERTS | SHARED | _NGRAMS | {"split_ngram_parts": 4, "output_gate_type": "sigmoid"}
# Longer n-grams, smaller pools and one KV head.
_QWEN4_VARIANT = {"ngram_size": 5, "ple_layer_ids": [3], "indexer_compress_ratio": 2, "indexer_budget": 6}
_QWEN4_VARIANT |= {"num_key_value_heads": 1}


def _latent(config_name, **options):
    return lambda: text_model(getattr(hf, config_name), **_SIZES | options)


def _mistral4():
    """Its queries grow every 8 positions here. `AutoModelForCausalLM` does not know it."""
    tokenizer = byte_level()
    rope = _YARN | {"llama_4_scaling_beta": 0.3}
    config = decoder_config(hf.Mistral4Config, tokenizer, **_SIZES | _EXPERTS, rope_parameters=rope)
    return hf.Mistral4ForCausalLM(config), tokenizer


LATENT_MODELS = {
    "deepseek_r1": _latent("DeepseekV3Config", **_EXPERTS, rope_parameters=_YARN, attention_bias=True),
    # Kimi K2 is DeepSeek-V3's code with one group of experts.
    "kimi_k2": _latent("DeepseekV3Config", **_EXPERTS | _ONE_GROUP),
    "deepseek_v2": _latent("DeepseekV2Config", **_EXPERTS, q_lora_rank=None),
    "glm4_moe_lite": _latent("Glm4MoeLiteConfig", **GROUPED | _ONE_GROUP, v_head_dim=40),
    "mistral4": _mistral4,
    "minicpm3": _latent("MiniCPM3Config", scale_emb=1, dim_model_base=48),
    "youtu": _latent("YoutuConfig", tie_word_embeddings=False, rope_interleave=False),
    "axk1": _latent("AXK1Config", **_EXPERTS),
}
INDEXED_TEXT_MODELS = {
    # The keys of its three indexers take two tensors.
    "deepseek_v32": _latent(
        "DeepseekV32Config", **_EXPERTS | _INDEXER, num_hidden_layers=3, rope_parameters=_YARN
    ),
    "glm_moe_dsa": _latent(
        "GlmMoeDsaConfig",
        **_EXPERTS | _ONE_GROUP | _INDEXER,
        num_hidden_layers=4,
        indexer_types=["full", "shared", "full", "shared"],
    ),
    "qwen4_exp_text": lambda: text_model(hf.Qwen4ExpTextConfig, **_QWEN4_MOE | _QWEN4_VARIANT),
}
INDEXED_MEDIA_MODELS = {"qwen4_exp": partial(qwen_vl, "Qwen4Exp", QWEN3_TOWER, _QWEN4_MOE)}
if hasattr(hf, "Qwen4Config"):  # transformers 5.17 has only the one above
    INDEXED_MEDIA_MODELS["qwen4"] = partial(qwen_vl, "Qwen4", QWEN3_TOWER, _QWEN4)
    INDEXED_MEDIA_MODELS["qwen4_moe"] = partial(qwen_vl, "Qwen4Moe", QWEN3_TOWER, _QWEN4_MOE)
INDEXED_MODELS = INDEXED_TEXT_MODELS | INDEXED_MEDIA_MODELS
ATTENTION_MODELS = LATENT_MODELS | INDEXED_MODELS
