"""Tiny document models, and other image models whose pictures do more than replace placeholder tokens."""

from functools import partial

import transformers as hf

from tests.support.checkpoints import DECODER, TOWER, chat_template, decoder_config, vision_model
from tests.support.tokenizers import byte_level

WIDTH = DECODER["hidden_size"]
AREAS = {"shortest_edge": 4 * 256, "longest_edge": 24 * 256}  # a token is 16x16 pixels
# A low base, so that the slow frequencies, which follow height and width, also turn.
ROPE = {"rope_type": "default", "rope_theta": 20.0}


def _template(image, video=""):
    template = chat_template("<|user|>\n", image, "<|assistant|>\n")
    return template.replace("{% else %}", "{% elif part['type'] == 'video' %}" + video + "{% else %}")


def _tokenizer(*others, **named):
    """The named tokens are also attributes of the tokenizer."""
    return byte_level(["<|user|>", "<|assistant|>", *others, *named.values()], extra_special_tokens=named)


def _ids(tokenizer, **tokens):
    return {f"{name}_token_id": tokenizer.convert_tokens_to_ids(token) for name, token in tokens.items()}


def glm(prefix):
    tokens = {
        "image": "<|image|>",
        "video": "<|video|>",
        "image_start": "<|begin_of_image|>",
        "image_end": "<|end_of_image|>",
        "video_start": "<|begin_of_video|>",
        "video_end": "<|end_of_video|>",
    }
    tokenizer = _tokenizer(*tokens.values())
    template = _template(
        "<|begin_of_image|><|image|><|end_of_image|>", "<|begin_of_video|><|video|><|end_of_video|>"
    )
    images = hf.Glm4vImageProcessor(size=AREAS | {"longest_edge": 48 * 256}, patch_size=8)
    videos = hf.Glm4vVideoProcessor(size=AREAS | {"longest_edge": 80 * 256}, patch_size=8)
    processor = hf.Glm4vProcessor(images, tokenizer, videos, template)
    rope = ROPE | {"mrope_section": [1, 2, 3]}
    if prefix == "Glm4v":  # which rotates half of each head
        rope = ROPE | {"mrope_section": [1, 1, 1], "partial_rotary_factor": 0.5}
    text = decoder_config(getattr(hf, f"{prefix}TextConfig"), tokenizer, rope_parameters=rope)
    tower = {"depth": 2, "num_heads": 2, "hidden_size": 32, "intermediate_size": 48}
    tower |= {"image_size": 32, "patch_size": 8, "out_hidden_size": WIDTH}
    config_class = getattr(hf, f"{prefix}Config")
    return vision_model(config_class, processor, text, vision_config=tower, **_ids(tokenizer, **tokens))


def paddleocr_vl():
    marks = {"vision_start": "<|IMAGE_START|>", "vision_end": "<|IMAGE_END|>", "video": "<|video_pad|>"}
    tokenizer = _tokenizer(*marks.values(), image_token="<|IMAGE_PLACEHOLDER|>")
    template = _template("<|IMAGE_START|><|IMAGE_PLACEHOLDER|><|IMAGE_END|>")
    images = hf.PaddleOCRVLImageProcessor(size=AREAS, patch_size=8)
    processor = hf.PaddleOCRVLProcessor(images, tokenizer, template)
    rope = ROPE | {"mrope_section": [2, 3, 3]}
    return vision_model(
        hf.PaddleOCRVLConfig,
        processor,
        decoder_config(hf.PaddleOCRTextConfig, tokenizer, rope_parameters=rope, head_dim=16),
        vision_config={**TOWER, "image_size": 32, "patch_size": 8},
        **_ids(tokenizer, image=processor.image_token, **marks),
    )


def hunyuan_vl():
    """Its positions have four axes, and its processor refuses a placeholder without marks."""
    tokenizer = _tokenizer(image_token="<image>", image_start_token="<start>", image_end_token="<end>")
    images = hf.HunYuanVLImageProcessor(size=AREAS, patch_size=8)
    processor = hf.HunYuanVLProcessor(images, tokenizer, _template("<start><image><end>"))
    rope = ROPE | {"mrope_section": [2, 2, 2, 2]}
    sizes = {"patch_size": 8, "max_image_size": 128, "out_hidden_size": WIDTH, "text_hidden_size": WIDTH}
    return vision_model(
        hf.HunYuanVLConfig,
        processor,
        decoder_config(hf.HunYuanVLTextConfig, tokenizer, rope_parameters=rope, head_dim=16),
        vision_config=TOWER | sizes,
        **_ids(tokenizer, image="<image>"),
    )


def got_ocr2():
    """Like the published checkpoint, it has no chat template. An image is always 256 tokens."""
    tokenizer = byte_level(["<|im_start|>", "<|im_end|>", "<img>", "</img>", "<imgpad>"], adds_bos=False)
    processor = hf.GotOcr2Processor(hf.GotOcr2ImageProcessor(size={"height": 128, "width": 128}), tokenizer)
    tower = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "mlp_dim": 32}
    tower |= {"image_size": 128, "patch_size": 2, "output_channels": 8, "window_size": 8}
    return vision_model(
        hf.GotOcr2Config,
        processor,
        decoder_config(hf.Qwen2Config, tokenizer),
        vision_config=tower | {"global_attn_indexes": []},
        image_token_index=processor.image_token_id,
    )


def granite_docling():
    """Its deep-stack features go to both layers' outputs, and so the last to the final norm."""
    tags = [f"<row_{row}_col_{column}>" for row in range(1, 5) for column in range(1, 5)]
    tokenizer = _tokenizer("<image>", "<fake_token_around_image>", "<global-img>", *tags)
    images = hf.GraniteDoclingImageProcessor(size={"height": 32, "width": 32}, max_patches=4)
    processor = hf.GraniteDoclingProcessor(images, tokenizer, 4, _template("<image>"))
    scales = {"embedding_multiplier": 2.0, "logits_scaling": 0.5, "attention_multiplier": 0.3}
    tower = {"image_size": 32, "patch_size": 8, "scale_factor": 2, "out_hidden_size": WIDTH}
    return vision_model(
        hf.GraniteDoclingConfig,
        processor,
        decoder_config(hf.GraniteDoclingTextConfig, tokenizer, **scales),
        vision_config=TOWER | tower | {"deepstack_visual_indexes": [0, 1]},
        pad_token_id=tokenizer.pad_token_id,
        **_ids(tokenizer, image="<image>"),
    )


def granite4_vision():
    """Its images reach the language model only as deep-stack features, before its layers."""
    grid = [[32, 64], [64, 32], [64, 64]]
    square = {"height": 32, "width": 32}
    tokenizer = _tokenizer("<image>")
    images = hf.LlavaNextImageProcessor(size=square, crop_size=square, image_grid_pinpoints=grid)
    processor = hf.Granite4VisionProcessor(
        images, tokenizer, 8, "full", _template("<image>"), downsample_rate="1/2"
    )
    tower = TOWER | {"hidden_size": 64, "image_size": 32, "patch_size": 8, "vision_use_head": False}
    return vision_model(
        hf.Granite4VisionConfig,
        processor,
        decoder_config(hf.Granite4VisionTextConfig, tokenizer, num_hidden_layers=3),
        vision_config=hf.SiglipVisionConfig(**tower),
        qformer_config={"num_hidden_layers": 1, "intermediate_size": 32, "cross_attention_frequency": 1},
        vision_feature_select_strategy="full",
        image_grid_pinpoints=grid,
        downsample_rate="1/2",
        deepstack_layer_map=[[-1, 2]],
        spatial_target_layers=[0],
        image_token_index=processor.image_token_id,
    )


_LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 24,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "moe_intermediate_size": 32,
    "first_k_dense_replace": 1,
}


def kimi_k25():
    """As in the published config, its video token lies past the end of its embeddings."""
    tokenizer = _tokenizer("<|media_begin|>", "<|media_content|>", "<|media_pad|>", "<|media_end|>")
    template = _template("<|media_begin|>image<|media_content|><|media_pad|><|media_end|>\n")
    images = hf.Kimi_K25ImageProcessor(patch_size=8, max_patches=64)
    videos = hf.Kimi_K25VideoProcessor(patch_size=8, max_patches=16)
    processor = hf.Kimi_K25Processor(images, tokenizer, videos, template)
    return vision_model(
        hf.Kimi_K25Config,
        processor,
        decoder_config(hf.DeepseekV3Config, tokenizer, **_LATENT),
        vision_config={**TOWER, "patch_size": 8, "pos_emb_height": 8, "pos_emb_width": 8},
        projection_hidden_size=TOWER["hidden_size"],
        tie_word_embeddings=False,
        image_token_id=processor.image_token_id,
        video_token_id=len(tokenizer),
    )


def mistral_small_4():
    tokenizer = _tokenizer("[IMG]", "[IMG_BREAK]", "[IMG_END]")
    images = hf.PixtralImageProcessor(size={"longest_edge": 96}, patch_size={"height": 8, "width": 8})
    processor = hf.PixtralProcessor(
        images, tokenizer, patch_size=8, spatial_merge_size=2, chat_template=_template("[IMG]")
    )
    return vision_model(
        hf.Mistral3Config,
        processor,
        decoder_config(hf.Mistral4Config, tokenizer, **_LATENT),
        vision_config=hf.PixtralVisionConfig(**TOWER, image_size=96, patch_size=8, hidden_act="silu"),
        image_token_index=processor.image_token_id,
    )


def muse_glimmer():
    marks = ["<|image_start|>", "<|image_end|>", "<|vid_start|>", "<|vid_end|>", "<|vid_frame_separator|>"]
    tokenizer = _tokenizer("<|patch|>", "<|video|>", *marks)
    processor = hf.MuseGlimmerProcessor(
        hf.MuseGlimmerImageProcessor(patch_size=8, max_image_tokens=24),
        hf.MuseGlimmerVideoProcessor(patch_size=8, max_video_frame_tokens=6),
        tokenizer,
        _template("<|patch|>", "<|video|>"),
    )
    return vision_model(
        hf.MuseGlimmerConfig,
        processor,
        decoder_config(hf.MuseGlimmerTextConfig, tokenizer, head_dim=16, sliding_window=9),
        vision_config={**TOWER, "patch_size": 8, "pos_emb_height": 4, "pos_emb_width": 4},
        out_hidden_size=4 * TOWER["hidden_size"],
        projector_hidden_size=32,
        **_ids(tokenizer, image="<|patch|>", video="<|video|>"),
    )


DOCUMENT_MODELS = {
    "glm4v": partial(glm, "Glm4v"),
    "glm_ocr": partial(glm, "GlmOcr"),
    **{
        make.__name__: make for make in (paddleocr_vl, hunyuan_vl, got_ocr2, granite_docling, granite4_vision)
    },
    **{make.__name__: make for make in (kimi_k25, mistral_small_4, muse_glimmer)},
}
