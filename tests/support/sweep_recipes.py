"""What each image-text or audio-text model type needs to be shrunk, beyond the usual names of its sizes."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Recipe:
    like: str | None = None  # the model type whose processor classes it uses
    config: dict = field(default_factory=dict)  # by dotted paths
    images: dict = field(default_factory=dict)  # for the image processor
    videos: dict = field(default_factory=dict)  # for the video processor, beside the images' patch sizes
    sound: dict = field(default_factory=dict)  # for the feature extractor
    processor: dict = field(default_factory=dict)
    classes: dict = field(default_factory=dict)  # of the processor's parts, where transformers lists none
    tokens: dict = field(default_factory=dict)  # the token for a key of the config, where its name misleads
    token_keys: dict = field(default_factory=dict)  # the tokens for further keys, by dotted paths
    image: str | None = None  # what the chat template writes for an item, if not the usual
    audio: str | None = None
    video: str = ""
    adds_bos: bool = True  # whether the tokenizer does


def _square(edge):
    return {"height": edge, "width": edge}


def _areas(least, most):
    return {"size": {"shortest_edge": least**2, "longest_edge": most**2}}


_QWEN3_IMAGES = {"patch_size": 16, **_areas(64, 256)}
_QWEN3_VL = Recipe("qwen3_vl", images=_QWEN3_IMAGES)
_MROPE = {"rope_type": "default", "rope_theta": 30.0, "mrope_section": [3, 3, 2]}
_GLM_MARKS = {"image_start": "<|begin_of_image|>", "image_end": "<|end_of_image|>"}
_GLM_MARKS |= {"video_start": "<|begin_of_video|>", "video_end": "<|end_of_video|>"}
_GLM = {"tokens": _GLM_MARKS, "image": "<|begin_of_image|><|image|><|end_of_image|>"}
_GLM["video"] = "<|begin_of_video|><|video|><|end_of_video|>"
_HALF_ROTATED = {"text_config.rope_parameters.partial_rotary_factor": 0.5}
_HALF_ROTATED |= {"text_config.rope_parameters.mrope_section": [2, 1, 1]}
_QUARTER_ROTATED = {"text_config.head_dim": 32, "text_config.rope_parameters.mrope_section": [2, 1, 1]}
_QWEN4 = Recipe("qwen3_vl", _QUARTER_ROTATED | {"text_config.indexer_head_dim": 32}, _QWEN3_IMAGES)
_SAM = {"num_hidden_layers": 1, "global_attn_indexes": [], "window_size": 8}
_GOT = {f"vision_config.{name}": value for name, value in _SAM.items()}
_DEEPSEEK_SAM = {
    "vision_config.sam_config.patch_size": 16,
    "vision_config.sam_config.window_size": 8,
    "vision_config.sam_config.global_attn_indexes": [],
    "vision_config.sam_config.downsample_channels": [64, 64],
    "text_config.mlp_layer_types": ["dense", "sparse"] * 2,
}
_CLIP_IMAGES = {"size": {"shortest_edge": 56}, "crop_size": _square(56)}
_CLIP = {"vision_config.image_size": 56}
_CLIP_TOKENS = {
    "patch_size": 14,
    "vision_feature_select_strategy": "default",
    "num_additional_image_tokens": 1,
}
_GRID = {"image_grid_pinpoints": [[56, 112], [112, 56], [112, 112]]}
_WHISPER = {"feature_size": 128, "chunk_length": 4}
_FOUR_SECONDS = {"audio_config.max_source_positions": 200}
_MINICPM = {"config": _QUARTER_ROTATED | {"insert_layer_id": 1, "vision_config.insert_layer_id": 1}}
_MINICPM["images"] = {"patch_size": 16, "scale_resolution": 128}
_OMNI = {
    "sound": {"feature_size": 128},
    "tokens": {
        "vision_start": "<vision_bos>",
        "vision_end": "<vision_eos>",
        "audio_start": "<audio_bos>",
        "audio_end": "<audio_eos>",
    },
    "image": "<vision_bos><image><vision_eos>",
    "audio": "<audio_bos><audio><audio_eos>",
}
_VISION_START = "vision_start_token_id"
_SILENT = {"enable_audio_output": False}
_GRANITE_SPEECH = {
    "encoder_config.context_size": 20,
    "encoder_config.max_pos_emb": 32,
    "has_lora_adapter": False,
}
_MOLMO = Recipe(
    config={"adapter_config.vision_feature_layer": [3, 1]},
    token_keys={"image_patch_id": "<im_patch>"},
    adds_bos=False,
)

RECIPES = {
    "aria": Recipe(
        config={
            "vision_config.image_size": 980,
            "vision_config.patch_size": 140,
            "projector_patch_to_query_dict": {49: 8},
            "max_value_projector_patch_to_query_dict": 8,
        },
        processor={"size_conversion": {980: 8}},
    ),
    "blip-2": Recipe(images={"size": _square(224)}, processor={"num_query_tokens": 32}, image=""),
    "cohere_compass": Recipe(
        config={"text_config.logit_scale": 1.5, "text_config.rope_parameters": {"full_attention": _MROPE}},
        images=_QWEN3_IMAGES,
        tokens={name: f"<|{name.upper()}_PAD|>" for name in ("image", "video")},
    ),
    "cosmos3_edge": Recipe(images=_areas(64, 256)),
    "cosmos3_omni": _QWEN3_VL,
    "deepseek_ocr2": Recipe(config=_DEEPSEEK_SAM),
    "deepseek_vl_hybrid": Recipe(
        config={"vision_config.image_size": 64, "high_res_vision_config.image_size": 256},
        images={"size": _square(64), "high_res_size": _square(256)},
        processor={"num_image_tokens": 16},
    ),
    "ernie4_5_vl_moe": Recipe(
        config={"text_config.moe_intermediate_size": [64, 32]},
        videos={"draw_on_frames": False},
        image="<image_start><image><image_end>",
    ),
    "fun_asr_nano": Recipe(),
    "glm46v": Recipe(config=_HALF_ROTATED, **_GLM),
    "glm4v": Recipe(config=_HALF_ROTATED, **_GLM),
    "glm4v_moe": Recipe("glm4v", _HALF_ROTATED, **_GLM),
    "glm5_next": Recipe(**_GLM),
    "glm_ocr": Recipe("glm46v", **_GLM),
    "glmasr": Recipe(sound=_WHISPER),
    "glmga": Recipe("glm46v", _HALF_ROTATED, **_GLM),
    "granite4_vision": Recipe(
        config={
            "vision_config.image_size": 56,
            "vision_config.patch_size": 7,
            "downsample_rate": "2/4",
            "deepstack_layer_map": [[-1, 0], [-2, 1]],
            "spatial_target_layers": [0, 1, 2, 3],
            **_GRID,
        },
        images=_CLIP_IMAGES | _GRID,
        processor=_CLIP_TOKENS | {"patch_size": 7, "downsample_rate": "2/4"},
    ),
    "granite_docling": Recipe(
        config={"vision_config.image_size": 128},
        images={"size": _square(128)},
        processor={"image_seq_len": 4},
    ),
    "granite_speech_plus": Recipe(config=_GRANITE_SPEECH, audio="<|audio|>", tokens={"audio": "<|audio|>"}),
    "hunyuan_vl": Recipe(images=_areas(64, 256), image="<image_start><image><image_end>"),
    "hy_v4_vl": Recipe(images=_areas(64, 256)),
    "idefics2": Recipe(
        config={
            "perceiver_config.resampler_n_latents": 8,
            "perceiver_config.resampler_n_heads": 4,
            "perceiver_config.resampler_head_dim": 16,
        },
        images={"size": {"shortest_edge": 64, "longest_edge": 224}},
        processor={"image_seq_len": 8},
    ),
    "instructblip": Recipe(images={"size": _square(224)}, processor={"num_query_tokens": 32}, image=""),
    "janus": Recipe(
        config={"vision_config.image_size": 64, "vq_config.base_channels": 32},
        images={"size": _square(64)},
        processor={"num_image_tokens": 16},
    ),
    "lfm2_vl": Recipe(
        config={"text_config.layer_types": ["conv", "full_attention"] * 2},
        images={"min_image_tokens": 4, "max_image_tokens": 16, "tile_size": 128},
    ),
    "lfm3_vl": Recipe(images=_QWEN3_IMAGES),
    "llava_next_video": Recipe(
        config=_CLIP | _GRID, images=_CLIP_IMAGES | _GRID, videos=_CLIP_IMAGES, processor=_CLIP_TOKENS
    ),
    "llava_onevision1_5": Recipe(images={"temporal_patch_size": 1}),
    "minimax_m3_vl": Recipe(tokens={"image": "]<]image[>[", "video": "]<]video[>["}),
    "minicpm_ocr": Recipe(**_MINICPM),
    "minicpmv4_6": Recipe(**_MINICPM),
    "minicpmv4_7": Recipe(**_MINICPM),
    "mistral_large4": Recipe(
        images={"patch_size": _square(14)}, processor={"patch_size": 14, "spatial_merge_size": 2}
    ),
    "molmo2": _MOLMO,
    "molmo3": _MOLMO,
    "moss_transcribe_diarize": Recipe(),
    "muse_spark": Recipe(
        config={
            "out_hidden_size": 256,
            "audio_config.hidden_sizes": [8, 16, 32, 64],
            "audio_config.patch_sizes": [16, 6, 5, 4],
        },
        sound={"sampling_rate": 16000},
    ),
    "musicflamingo": Recipe(
        config=_FOUR_SECONDS, sound=_WHISPER, classes={"feature_extractor": "WhisperFeatureExtractor"}
    ),
    "nemotron_h_omni": Recipe(classes={"feature_extractor": "ParakeetFeatureExtractor"}),
    "ovis2": Recipe(images={"size": _square(224)}, tokens={"image": "<IMG_ATOM>"}),
    "ovis2_5": Recipe(images=_areas(64, 256)),
    "paddleocr_vl": Recipe(images=_areas(56, 224)),
    "pp_chart2table": Recipe(config=_GOT),
    "qianfan_ocr": Recipe(
        config={"vision_config.image_size": [56, 56]},
        images={"size": _square(56), "max_patches": 4},
        processor={"image_seq_length": 4},
        image="<image>",
    ),
    "qwen2_5_omni": Recipe(
        config=_SILENT, token_keys={f"thinker_config.{_VISION_START}": "<vision_bos>"}, **_OMNI
    ),
    "qwen2_5_omni_thinker": Recipe("qwen2_5_omni", token_keys={_VISION_START: "<vision_bos>"}, **_OMNI),
    "qwen3_omni_moe_thinker": Recipe(
        "qwen3_omni_moe", images=_QWEN3_IMAGES, token_keys={_VISION_START: "<vision_bos>"}, **_OMNI
    ),
    "qwen4": _QWEN4,
    "qwen4_exp": _QWEN4,
    "qwen4_moe": _QWEN4,
    "step3p7": Recipe(config={"text_config.sliding_window": 7}),
    "video_llama_3": Recipe(images={"patch_size": 16}),
    "video_llava": Recipe(config=_CLIP, images=_CLIP_IMAGES, videos=_CLIP_IMAGES),
}
