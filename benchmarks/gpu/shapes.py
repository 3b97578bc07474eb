"""Checkpoint folders without weights: real configs and image sizes, around the tests' small tokenizers."""

from copy import deepcopy
from pathlib import Path

import transformers as hf

from despina.bench.workload import Workload
from tests.support import checkpoints
from tests.support.mixer_models import MIXER_MODELS
from tests.support.published import PUBLISHED


def _sizes(hidden: int, layers: int, heads: int, mlp: int, **more: object) -> dict:
    names = ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")
    return dict(zip(names, (hidden, layers, heads, mlp), strict=True)) | more


_LLAMA = {"num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 8192}


def _llama(_: object) -> tuple[hf.PretrainedConfig, object]:
    return hf.LlamaConfig(**_sizes(4096, 32, 32, 14336, **_LLAMA | {"max_position_embeddings": 131072})), None


def _qwen3_moe(_: object) -> tuple[hf.PretrainedConfig, object]:
    experts = {
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    }
    return hf.Qwen3MoeConfig(
        **_sizes(2048, 48, 32, 6144, num_key_value_heads=4, head_dim=128), **experts
    ), None


def _gpt_oss(_: object) -> tuple[hf.PretrainedConfig, object]:
    """Return gpt-oss-120b's config."""
    sizes = _sizes(2880, 36, 64, 2880, num_key_value_heads=8, head_dim=64, vocab_size=201088)
    return hf.GptOssConfig(**sizes, num_local_experts=128, num_experts_per_tok=4, sliding_window=128), None


def _gemma4(small: hf.Gemma4Processor) -> tuple[hf.PretrainedConfig, object]:
    """Return Gemma 4 26B-A4B's config."""
    small.image_processor = hf.Gemma4ImageProcessor()
    small.video_processor = hf.Gemma4VideoProcessor()
    tokens = {name: getattr(small, name) for name in ("image_token_id", "audio_token_id", "video_token_id")}
    return hf.Gemma4Config.from_dict(deepcopy(PUBLISHED["gemma4_moe"].config) | tokens), small


def _qwen3_5_moe(small: hf.Qwen3VLProcessor) -> tuple[hf.PretrainedConfig, object]:
    """Return Qwen3.5-35B-A3B's config."""
    small.image_processor = hf.Qwen2VLImageProcessor(patch_size=16)
    small.video_processor = hf.Qwen3VLVideoProcessor(patch_size=16)
    text = {
        "vocab_size": 248320,
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_interleaved": True,
            "mrope_section": [11, 11, 10],
        },
    }
    config = hf.Qwen3_5MoeConfig(
        text_config=text,
        vision_config={"out_hidden_size": 2048},
        image_token_id=small.image_token_id,
        video_token_id=small.video_token_id,
    )
    return config, small


def _paligemma(small: hf.PaliGemmaProcessor) -> tuple[hf.PretrainedConfig, object]:
    images = hf.SiglipImageProcessor(size={"height": 224, "width": 224})
    images.image_seq_length = 256
    text = _sizes(
        2048, 18, 8, 16384, model_type="gemma", num_key_value_heads=1, head_dim=256, vocab_size=257216
    )
    tower = _sizes(1152, 27, 16, 4304, model_type="siglip_vision_model", patch_size=14, vision_use_head=False)
    config = hf.PaliGemmaConfig(text_config=text, vision_config=tower, image_token_index=small.image_token_id)
    return config, hf.PaliGemmaProcessor(images, small.tokenizer)


def _pixtral(small: hf.PixtralProcessor) -> tuple[hf.PretrainedConfig, object]:
    text = _sizes(5120, 40, 32, 14336, model_type="mistral", head_dim=128, sliding_window=None, **_LLAMA)
    config = hf.LlavaConfig(
        text_config=text | {"vocab_size": 131072},
        vision_config=_sizes(1024, 24, 16, 4096, model_type="pixtral", hidden_act="silu"),
        image_token_index=small.image_token_id,
        vision_feature_layer=-1,
        vision_feature_select_strategy="full",
    )
    small.image_processor = hf.PixtralImageProcessor()
    return config, small


def _fuyu(small: hf.FuyuProcessor) -> tuple[hf.PretrainedConfig, object]:
    small.image_processor = hf.FuyuImageProcessor()
    return hf.FuyuConfig(image_token_id=small.image_token_id), small


def _mllama(small: hf.MllamaProcessor) -> tuple[hf.PretrainedConfig, object]:
    small.image_processor = hf.MllamaImageProcessor(size={"height": 560, "width": 560})
    text = {"max_position_embeddings": 8192}
    return hf.MllamaConfig(
        vision_config={"image_size": 560}, text_config=text, image_token_index=small.image_token_id
    ), small


def _qwen2_5_vl(small: hf.Qwen2_5_VLProcessor) -> tuple[hf.PretrainedConfig, object]:
    small.image_processor = hf.Qwen2VLImageProcessor(size={"shortest_edge": 3136, "longest_edge": 12845056})
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
    text = _sizes(3584, 28, 28, 18944, num_key_value_heads=4, vocab_size=152064, rope_parameters=rope)
    tower = {"hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 3584}
    return hf.Qwen2_5_VLConfig(
        text_config=text, vision_config=tower, image_token_id=small.image_token_id
    ), small


REAL = {
    "llama": _llama,
    "qwen3_moe": _qwen3_moe,
    "gpt_oss": _gpt_oss,
    "gemma4": _gemma4,
    "qwen3_5_moe": _qwen3_5_moe,
    "paligemma": _paligemma,
    "pixtral": _pixtral,
    "fuyu": _fuyu,
    "mllama": _mllama,
    "qwen2_5_vl": _qwen2_5_vl,
}


def write_checkpoint(name: str, folder: Path, is_tiny: bool) -> Path:
    model, processor = (checkpoints.TEXT_MODELS | checkpoints.MEDIA_MODELS | MIXER_MODELS)[name]()
    config, real_processor = (model.config, None) if is_tiny else REAL[name](processor)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    (real_processor or processor).save_pretrained(folder)
    return folder


def photos(count: int, is_tiny: bool) -> list[bytes]:
    """Make different JPEGs of 1080p, or of a twentieth of its sides."""
    workload = Workload(media="image", image_size=(96, 54) if is_tiny else (1920, 1080))
    return [job.file for job in workload.jobs(count)]
