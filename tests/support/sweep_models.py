"""Shrinks any of transformers' causal language models to a tiny random checkpoint."""

import torch
import transformers as hf
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.support.checkpoints import randomise
from tests.support.tokenizers import byte_level

MODEL_TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
MAX_WEIGHTS, NUM_LAYERS = 20_000_000, 4
# Each size under all the names that configs have for it. Windows and chunks are shorter than the prompts.
_SIZES = {
    "hidden_size n_embd d_model dim embed_dim emb_dim embedding_size word_embed_proj_dim": 64,
    "input_embedding_size output_embedding_size": 64,
    "intermediate_size ffn_dim n_inner dff ffn_hidden_size decoder_ffn_dim encoder_ffn_dim d_inner": 128,
    "moe_intermediate_size expert_ffn_hidden_size shared_expert_intermediate_size": 64,
    "shared_intermediate_size": 64,
    "intermediate_size_mlp moe_shared_expert_intermediate_size dense_intermediate_size": 64,
    "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers": NUM_LAYERS,
    "num_attention_heads n_head n_heads num_heads attention_heads": 4,
    "decoder_attention_heads encoder_attention_heads": 4,
    "num_key_value_heads num_kv_heads num_global_key_value_heads swa_num_key_value_heads": 2,
    "head_dim kv_channels swa_head_dim qk_nope_head_dim kv_lora_rank q_lora_rank": 16,
    "qk_rope_head_dim rotary_dim v_head_dim hidden_size_per_layer_input laurel_rank": 8,
    "global_head_dim": 32,
    "index_head_dim index_topk indexer_head_dim indexer_budget": 16,
    "indexer_n_heads": 64,  # with few, scores tie at zero, and transformers breaks ties in no fixed way
    "mamba_n_heads mamba_d_state linear_key_head_dim linear_value_head_dim": 8,
    "mamba_d_head d_head": 16,
    "mamba_num_heads mamba_head_dim ssm_state_size linear_num_value_heads": 4,
    "linear_num_key_heads n_groups": 2,
    "mamba_d_ssm": 128,
    "num_experts num_local_experts n_routed_experts moe_num_experts": 4,
    "num_experts_per_tok moe_k moe_topk top_k_experts zero_expert_num": 2,
    "n_group topk_group first_k_dense_replace": 1,
    "vocab_size vocab_size_per_layer_input": 320,
    "max_position_embeddings n_positions": 256,
    "sliding_window attention_chunk_size sliding_window_size floor_scale": 7,
    "num_kv_shared_layers num_layers_per_stack max_window_layers no_rope_layer_interval": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_WHERE_UNSET = {"num_key_value_heads": 4, "head_dim": 16, "num_experts_per_tok": 2, "n_routed_experts": 4}
_WHERE_UNSET |= {"n_shared_experts": 1, "n_group": 1, "topk_group": 1}
SIZES = {name: size for names, size in _SIZES.items() for name in names.split()}
_MAMBA = {"mamba_d_state": 2}  # small enough for a state to be saved within a short prompt
# These types' defaults have only one kind of layer, where their checkpoints have two.
_HYBRIDS = {
    "bamba": _MAMBA | {"attn_layer_indices": [1, 3]},
    "falcon_h1": _MAMBA,
    "granitemoehybrid": _MAMBA | {"layer_types": ["linear_attention", "full_attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
}


def _shrunk(values):
    small = {key: _shrunk(value) if isinstance(value, dict) else value for key, value in values.items()}
    old_layers = next((values[key] for key in ("num_hidden_layers", "num_layers") if key in values), None)
    for key, value in values.items():
        if key in SIZES and (type(value) is int and (value or key.endswith("_id"))):
            small[key] = SIZES[key]
        elif value is None and key in _WHERE_UNSET:
            small[key] = _WHERE_UNSET[key]
        elif str(key).endswith(("_token_id", "_token_index")) and type(value) is int:
            small[key] = min(value, 319)
        elif isinstance(value, list) and old_layers and len(value) == old_layers:  # one entry for each layer
            kinds = list(dict.fromkeys(map(str, value)))
            firsts = [next(one for one in value if str(one) == kind) for kind in kinds[:2]]
            small[key] = [SIZES.get(key, firsts[at % len(firsts)]) for at in range(NUM_LAYERS)]
    if (
        "kv_lora_rank" in small
    ):  # latent attention has no grouped heads, and its `head_dim` is the rotated part
        small |= {key: size for key, size in (("num_key_value_heads", 4), ("head_dim", 8)) if key in small}
        small.pop("qk_head_dim", None)
    if "is_decoder" in small:
        small["is_decoder"] = True
    if "original_max_position_embeddings" in small:
        small["original_max_position_embeddings"] = 16  # so that what changes past it shows
    if small.pop("per_layer_config", None):  # Gemma 4 makes it from these
        small |= {"global_head_dim": 32, "num_global_key_value_heads": 1}
    return small


def tiny_model(model_type, **changes):
    """Return a random model, or raise if this type does not shrink by the usual names."""
    model_class = getattr(hf, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type])
    changes = _HYBRIDS.get(model_type, {}) | changes
    config = model_class.config_class.from_dict(_shrunk(model_class.config_class().to_dict()) | changes)
    with torch.device("meta"):
        if (count := sum(one.numel() for one in model_class(config).parameters())) > MAX_WEIGHTS:
            raise ValueError(f"it still has {count} weights")
    torch.manual_seed(0)
    randomise(model := model_class(config))
    return model.eval()


def save_tiny_model(model_type, folder, **changes):
    tiny_model(model_type, **changes).save_pretrained(folder)
    byte_level().save_pretrained(folder)
    return folder
