"""Tiny checkpoints of the families with experts or recurrent layers, and of their contemporaries."""

from functools import partial

import transformers as hf

from tests.support.checkpoints import TOWER, chat_template, decoder_config, qwen_vl, text_model, vision_model
from tests.support.tokenizers import byte_level

EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
GROUPED = {"n_routed_experts": 8, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2}
GROUPED |= {"moe_intermediate_size": 24, "routed_scaling_factor": 1.5}
DELTA_NET = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "head_dim": 32,
    "partial_rotary_factor": 0.5,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
}
ONE_KV_HEAD = {"num_key_value_heads": 1}  # which two ranks replicate
SHARED = {"shared_expert_intermediate_size": 16}
LATENT = {
    "kv_lora_rank": 16,
    "q_lora_rank": 24,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
}
MAMBA = {"mamba_num_heads": 4, "mamba_head_dim": 8, "ssm_state_size": 6, "n_groups": 2, "chunk_size": 8}
GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 10,
    "final_logit_softcapping": 4.0,
}
# The small models have embeddings for each layer, shared KV and audio. The large have the rest.
GEMMA4_SMALL = GEMMA4 | {
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": 400,
    "num_kv_shared_layers": 2,
}
GEMMA4_LARGE = GEMMA4 | {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"}
GEMMA4_LARGE |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_LARGE |= {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
GEMMA4_UNIFIED = GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
# No published model has all of these at once.
GEMMA4_TEXT = GEMMA4_LARGE | GEMMA4_SMALL | {"use_double_wide_mlp": True, "attention_bias": True}
LLAMA4 = {"head_dim": 16, "num_local_experts": 4, "intermediate_size": 24, "intermediate_size_mlp": 80}
LLAMA4 |= {"no_rope_layer_interval": 2, "attention_chunk_size": 9, "floor_scale": 7}
QWEN3_TOWER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "out_hidden_size": 48,
    "num_position_embeddings": 25,
}
DEEPSTACK = QWEN3_TOWER | {"depth": 3, "deepstack_visual_indexes": [0, 1]}


def _with_trained_buffers(model, processor):
    """Gemma 4 keeps some learned numbers in buffers, which start at values that change nothing."""
    for name, buffer in model.named_buffers():
        if name.endswith(("layer_scalar", "std_scale")):
            buffer.uniform_(0.6, 1.2)
        elif name.endswith("std_bias"):
            buffer.normal_()
        elif name.endswith("put_max"):
            buffer.fill_(2.0)
    return model, processor


def gemma4_text():
    return _with_trained_buffers(*text_model(hf.Gemma4TextConfig, **GEMMA4_TEXT))


def _gemma4_processor(prefix, features):
    tokens = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
    tokens |= {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
    tokenizer = byte_level([*tokens.values(), "<|turn>"], extra_special_tokens=tokens)
    template = chat_template(
        "<|turn>user\n", "<|image|>{% elif part['type'] == 'audio' %}<|audio|>", "<|turn>"
    )
    sizes = {"patch_size": 4, "max_soft_tokens": 70, "pooling_kernel_size": 2}
    images = getattr(hf, f"{prefix}ImageProcessor")(**sizes)
    videos = getattr(hf, f"{prefix}VideoProcessor")(**sizes)
    return getattr(hf, f"{prefix}Processor")(features, images, tokenizer, videos, template)


def _gemma4_model(prefix, processor, text, **parts):
    text_config = decoder_config(getattr(hf, f"{prefix}TextConfig"), processor.tokenizer, **text)
    for name in ("image_token_id", "audio_token_id", "video_token_id"):
        parts[name] = getattr(processor, name)
    config_class = getattr(hf, f"{prefix}Config")
    return _with_trained_buffers(*vision_model(config_class, processor, text_config, **parts))


def gemma4_unified():
    features = hf.Gemma4UnifiedAudioFeatureExtractor()
    sizes = {"mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 72}
    return _gemma4_model(
        "Gemma4Unified",
        _gemma4_processor("Gemma4Unified", features),
        GEMMA4_UNIFIED,
        vision_config=hf.Gemma4UnifiedVisionConfig(patch_size=4, pooling_kernel_size=2, **sizes),
        audio_config=hf.Gemma4UnifiedAudioConfig(),
    )


def gemma4(text, has_audio):
    processor = _gemma4_processor("Gemma4", hf.Gemma4AudioFeatureExtractor(feature_size=16))
    tower = {"num_key_value_heads": 2, "head_dim": 16, "patch_size": 4, "pooling_kernel_size": 2}
    audio = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 24}
    tower |= {"use_clipped_linears": has_audio, "standardize": not has_audio}
    return _gemma4_model(
        "Gemma4",
        processor,
        text,
        vision_config=hf.Gemma4VisionConfig(**TOWER, **tower, position_embedding_size=64),
        audio_config=hf.Gemma4AudioConfig(**audio, subsampling_conv_channels=[16, 8]) if has_audio else None,
    )


def llama4():
    names = ["image", "image_start", "image_end", "patch", "tile_x_separator", "tile_y_separator", "eot"]
    tokenizer = byte_level([f"<|{name}|>" for name in names])
    images = hf.Llama4ImageProcessor(size={"height": 32, "width": 32}, max_patches=3)
    template = chat_template("user\n", "<|image|>", "<|eot|>")
    tower = TOWER | {"image_size": 32, "patch_size": 8, "intermediate_size": 128, "vision_output_dim": 32}
    return vision_model(
        hf.Llama4Config,
        hf.Llama4Processor(images, tokenizer, patch_size=8, chat_template=template),
        decoder_config(hf.Llama4TextConfig, tokenizer, **LLAMA4),
        vision_config=tower | {"projector_input_dim": 32, "projector_output_dim": 32},
        image_token_index=tokenizer.vocab["<|patch|>"],
    )


def _text(config_class, *parts, **options):
    return partial(
        text_model, config_class, **{key: value for part in parts for key, value in part.items()} | options
    )


MIXER_TEXT_MODELS = {
    "mixtral": _text(hf.MixtralConfig, num_local_experts=4, intermediate_size=40),
    "qwen3_moe": _text(hf.Qwen3MoeConfig, EXPERTS, head_dim=16, num_hidden_layers=3, mlp_only_layers=[1]),
    "glm4_moe": _text(hf.Glm4MoeConfig, GROUPED, head_dim=16, attention_bias=True, use_qk_norm=True),
    "gpt_oss": _text(hf.GptOssConfig, head_dim=16, num_local_experts=6, sliding_window=9, swiglu_limit=1.5),
    "deepseek_v3": _text(
        hf.DeepseekV3Config, GROUPED, LATENT, num_key_value_heads=4, first_k_dense_replace=1
    ),
    "qwen3_next": _text(hf.Qwen3NextConfig, DELTA_NET, EXPERTS, SHARED),
    "qwen3_5_text": _text(hf.Qwen3_5TextConfig, DELTA_NET, attention_bias=True, tie_word_embeddings=True),
    "qwen3_5_moe_text": _text(
        hf.Qwen3_5MoeTextConfig, DELTA_NET, EXPERTS, shared_expert_intermediate_size=24
    ),
    "gemma4_text": gemma4_text,
    "phi3": _text(hf.Phi3Config, sliding_window=11),
    "lfm2": _text(hf.Lfm2Config, num_hidden_layers=3, layer_types=["conv", "full_attention", "conv"]),
    "nemotron_h": _text(
        hf.NemotronHConfig,
        GROUPED,
        MAMBA,
        head_dim=32,
        hybrid_override_pattern="ME*-M",
        num_hidden_layers=5,
        moe_shared_expert_intermediate_size=16,
    ),
}
MIXER_MEDIA_MODELS = {
    "qwen3_vl": partial(qwen_vl, "Qwen3VL", DEEPSTACK, {"head_dim": 16}, tie_word_embeddings=True),
    "qwen3_vl_moe": partial(qwen_vl, "Qwen3VLMoe", DEEPSTACK, EXPERTS | {"head_dim": 16}),
    "qwen3_5": partial(qwen_vl, "Qwen3_5", QWEN3_TOWER, DELTA_NET),
    "qwen3_5_moe": partial(qwen_vl, "Qwen3_5Moe", QWEN3_TOWER, DELTA_NET | EXPERTS | SHARED | ONE_KV_HEAD),
    "gemma4": partial(gemma4, GEMMA4_LARGE, has_audio=False),
    "gemma4_audio": partial(gemma4, GEMMA4_SMALL, has_audio=True),
    "gemma4_unified": gemma4_unified,
    "llama4": llama4,
}
MIXER_MODELS = MIXER_TEXT_MODELS | MIXER_MEDIA_MODELS
