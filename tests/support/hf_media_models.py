"""Tiny vision and audio models that have no family of ours, with their real processor classes."""

import transformers as hf

from tests.support.checkpoints import TOWER, chat_template, decoder_config, vision_model
from tests.support.document_models import DOCUMENT_MODELS
from tests.support.mistral_format import tekken
from tests.support.speech_models import SPEECH_MODELS
from tests.support.tokenizers import byte_level

SQUARE = {"height": 32, "width": 32}
PATCHES = {**TOWER, "image_size": 32, "patch_size": 8}
GRID = [[32, 64], [64, 32], [64, 64]]


def _template(placeholder):
    return chat_template("USER: ", placeholder, " ASSISTANT:")


def _named_tokens(**tokens):
    return byte_level(list(tokens.values()), extra_special_tokens=tokens)


def _with_text(config_class, processor, text_class=hf.Qwen2Config, token=None, text=None, **options):
    tokenizer = processor.tokenizer
    token_id = tokenizer.convert_tokens_to_ids(token or processor.image_token)
    name = (
        "image_token_index" if "image_token_index" in config_class.__dataclass_fields__ else "image_token_id"
    )
    text_config = decoder_config(text_class, tokenizer, **text or {})
    return vision_model(config_class, processor, text_config, **{name: token_id}, **options)


def internvl():
    tokenizer = _named_tokens(
        start_image_token="<img>",
        end_image_token="</img>",
        context_image_token="<IMG_CONTEXT>",
        video_token="<video>",
    )
    images = hf.GotOcr2ImageProcessor(size=SQUARE, max_patches=4)
    videos = hf.InternVLVideoProcessor(size=SQUARE)
    processor = hf.InternVLProcessor(images, tokenizer, videos, 4, _template("<IMG_CONTEXT>"))
    return _with_text(hf.InternVLConfig, processor, vision_config=hf.InternVLVisionConfig(**PATCHES))


def _pixtral_tower():
    return hf.PixtralVisionConfig(**TOWER, image_size=96, patch_size=8, hidden_act="silu")


def mistral3():
    images = hf.PixtralImageProcessor(size={"longest_edge": 96}, patch_size={"height": 8, "width": 8})
    options = {
        "patch_size": 8,
        "spatial_merge_size": 2,
        "chat_template": chat_template("[INST]", "[IMG]", "[/INST]"),
    }
    processor = hf.PixtralProcessor(images, tekken(), **options)
    text = {"head_dim": 16, "sliding_window": None}
    return _with_text(
        hf.Mistral3Config, processor, hf.MistralConfig, text=text, vision_config=_pixtral_tower()
    )


def lighton_ocr():
    tokenizer = _named_tokens(image_token="<image>", image_break_token="<break>", image_end_token="<end>")
    images = hf.PixtralImageProcessor(size={"longest_edge": 96}, patch_size={"height": 8, "width": 8})
    processor = hf.LightOnOcrProcessor(images, tokenizer, 8, 2, _template("<image>"))
    return _with_text(
        hf.LightOnOcrConfig, processor, hf.Qwen3Config, text={"head_dim": 16}, vision_config=_pixtral_tower()
    )


def llava_next():
    images = hf.LlavaNextImageProcessor(
        size={"shortest_edge": 32}, crop_size=SQUARE, image_grid_pinpoints=GRID
    )
    processor = hf.LlavaNextProcessor(
        images, byte_level(["<image>"]), 8, "default", _template("<image>"), num_additional_image_tokens=1
    )
    options = {"vision_config": hf.CLIPVisionConfig(**PATCHES), "image_grid_pinpoints": GRID}
    return _with_text(hf.LlavaNextConfig, processor, hf.LlamaConfig, **options)


def llava_onevision():
    images = hf.LlavaOnevisionImageProcessor(size=SQUARE, image_grid_pinpoints=GRID)
    tokenizer, videos = byte_level(["<image>", "<video>"]), hf.LlavaOnevisionVideoProcessor(size=SQUARE)
    processor = hf.LlavaOnevisionProcessor(images, tokenizer, videos, 16, "full", _template("<image>"))
    options = {
        "vision_config": hf.SiglipVisionConfig(**PATCHES, vision_use_head=False),
        "image_grid_pinpoints": GRID,
    }
    return _with_text(
        hf.LlavaOnevisionConfig, processor, video_token_index=processor.video_token_id, **options
    )


def _llava_processor(images, **options):
    return hf.LlavaProcessor(
        images, byte_level(["<image>"]), patch_size=8, chat_template=_template("<image>"), **options
    )


def vipllava():
    images = hf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=SQUARE)
    processor = _llava_processor(
        images, vision_feature_select_strategy="default", num_additional_image_tokens=1
    )
    options = {"vision_config": hf.CLIPVisionConfig(**PATCHES), "vision_feature_layers": [-1, -2]}
    return _with_text(hf.VipLlavaConfig, processor, hf.LlamaConfig, **options)


def llava_with_phi3():
    """Our LLaVA family lacks this language model, so `auto` falls back."""
    processor = _llava_processor(hf.SiglipImageProcessor(size=SQUARE), vision_feature_select_strategy="full")
    options = {"vision_config": hf.SiglipVisionConfig(**PATCHES), "vision_feature_select_strategy": "full"}
    return _with_text(hf.LlavaConfig, processor, hf.Phi3Config, **options)


_COHERE = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"], "logit_scale": 1.5}


def aya_vision():
    tokens = ["<image>", "<|START_OF_IMG|>", "<|END_OF_IMG|>", "<|IMG_PATCH|>", "<|IMG_LINE_BREAK|>"]
    images = hf.GotOcr2ImageProcessor(size=SQUARE, max_patches=4)
    options = {"patch_size": 16, "img_size": 32, "chat_template": _template("<image>")}
    processor = hf.AyaVisionProcessor(images, byte_level(tokens), **options)
    tower = hf.SiglipVisionConfig(**PATCHES, vision_use_head=False)
    return _with_text(
        hf.AyaVisionConfig, processor, hf.Cohere2Config, "<|IMG_PATCH|>", _COHERE, vision_config=tower
    )


def cohere2_vision():
    tokenizer = _named_tokens(
        boi_token="<boi>", eoi_token="<eoi>", image_token="<image>", img_line_break_token="<br>"
    )
    images = hf.Cohere2VisionImageProcessor(size=SQUARE, max_patches=4, patch_size=2)
    processor = hf.Cohere2VisionProcessor(images, tokenizer, _template("<image>"))
    options = {
        "vision_config": hf.SiglipVisionConfig(**PATCHES, vision_use_head=False),
        "alignment_intermediate_size": 64,
    }
    return _with_text(hf.Cohere2VisionConfig, processor, hf.Cohere2Config, text=_COHERE, **options)


def deepseek_vl():
    images = hf.DeepseekVLImageProcessor(size=SQUARE)
    processor = hf.DeepseekVLProcessor(images, _named_tokens(image_token="<image>"), _template("<image>"), 16)
    tower = hf.SiglipVisionConfig(**PATCHES, vision_use_head=False)
    return _with_text(hf.DeepseekVLConfig, processor, hf.LlamaConfig, vision_config=tower)


def audioflamingo3():
    features = hf.WhisperFeatureExtractor(feature_size=16, chunk_length=3)
    template = _template("<sound>").replace("'image'", "'audio'").removeprefix("{{ bos_token }}")
    processor = hf.AudioFlamingo3Processor(features, tokenizer := byte_level(["<sound>"]), template)
    config = hf.AudioFlamingo3Config(
        audio_config=hf.AudioFlamingo3EncoderConfig(**TOWER, num_mel_bins=16, max_source_positions=150),
        text_config=decoder_config(hf.Qwen2Config, tokenizer),
        audio_token_id=processor.audio_token_id,
    )
    return hf.AudioFlamingo3ForConditionalGeneration(config), processor


VISION_MODELS = {
    make.__name__: make
    for make in (
        *(internvl, mistral3, llava_next, llava_onevision, vipllava),
        *(aya_vision, cohere2_vision, deepseek_vl, lighton_ocr, llava_with_phi3),
    )
}
HF_MEDIA_MODELS = VISION_MODELS | DOCUMENT_MODELS | SPEECH_MODELS | {"audioflamingo3": audioflamingo3}
