"""Finds the family for a checkpoint's architecture, and the back end for a family."""

import importlib
import logging
from typing import TYPE_CHECKING, Any

import transformers

from despina.engine.config.checkpoint import Checkpoint
from despina.engine.config.modules import GENERATE_ALONE, Obstacle, supported_modules
from despina.engine.models.classifiers import CLASSIFIER_ENDINGS
from despina.engine.models.family import Family
from despina.engine.models.media_family import MediaFamily
from despina.engine.models.unread_keys import check_own_decoder, check_own_towers, check_uniform_layers
from despina.engine.quantization.config import read_quantization
from despina.errors import LoadError

if TYPE_CHECKING:
    from despina.engine.models.backend import Backend

logger = logging.getLogger(__name__)

# Imported on use: a family pulls in its part of transformers.
FAMILIES = {
    "FuyuForCausalLM": "native.fuyu.Fuyu",
    "Gemma2ForCausalLM": "native.gemma.Gemma",
    "Gemma3ForCausalLM": "native.gemma3.Gemma3Text",
    "Gemma3ForConditionalGeneration": "native.gemma3.Gemma3",
    "Gemma4ForCausalLM": "native.gemma4.Gemma4Text",
    "Gemma4ForConditionalGeneration": "transformers.gemma4.Gemma4",
    "Gemma4UnifiedForConditionalGeneration": "transformers.gemma4.Gemma4Unified",
    "GemmaForCausalLM": "native.gemma.Gemma",
    "Glm4MoeForCausalLM": "native.moe.Glm4Moe",
    "GptOssForCausalLM": "native.gpt_oss.GptOss",
    "Idefics3ForConditionalGeneration": "native.idefics3.Idefics3",
    "LlamaForCausalLM": "native.llama.Llama",
    "LlavaForConditionalGeneration": "native.llava.Llava",
    "MistralForCausalLM": "native.llama.Llama",
    "MixtralForCausalLM": "native.moe.Mixtral",
    "MllamaForConditionalGeneration": "native.mllama.Mllama",
    "PaliGemmaForConditionalGeneration": "native.paligemma.PaliGemma",
    "PersimmonForCausalLM": "native.persimmon.Persimmon",
    "Qwen2AudioForConditionalGeneration": "native.qwen2_audio.Qwen2Audio",
    "Qwen2ForCausalLM": "native.llama.Llama",
    "Qwen2VLForConditionalGeneration": "native.qwen2_vl.Qwen2VL",
    "Qwen2_5_VLForConditionalGeneration": "native.qwen2_5_vl.Qwen25VL",
    "Qwen3ForCausalLM": "native.llama.Llama",
    "Qwen3MoeForCausalLM": "native.moe.Qwen3Moe",
    "Qwen3NextForCausalLM": "native.qwen3_5.Qwen35Text",
    "Qwen3VLForConditionalGeneration": "native.qwen3_vl.Qwen3VL",
    "Qwen3VLMoeForConditionalGeneration": "native.qwen3_vl.Qwen3VL",
    "Qwen3_5ForCausalLM": "native.qwen3_5.Qwen35Text",
    "Qwen3_5ForConditionalGeneration": "native.qwen3_5.Qwen35",
    "Qwen3_5MoeForCausalLM": "native.qwen3_5.Qwen35Text",
    "Qwen3_5MoeForConditionalGeneration": "native.qwen3_5.Qwen35",
    "SmolVLMForConditionalGeneration": "native.idefics3.Idefics3",
    "WhisperForConditionalGeneration": "native.whisper.Whisper",
}
# Models that give only vectors and scores, by model type, whichever head their architecture names.
POOLING_FAMILIES = {
    "bert": "native.bert.Bert",
    "camembert": "native.bert.Roberta",
    "clip": "native.clip.Clip",
    "colpali": "native.colpali.ColPali",
    "colqwen2": "native.colpali.ColQwen2",
    "distilbert": "native.bert.DistilBert",
    "llama_bidirec": "native.llama.BidirectionalLlama",
    "modernbert": "native.modernbert.ModernBert",
    "mpnet": "native.mpnet.MPNet",
    "roberta": "native.bert.Roberta",
    "siglip": "native.clip.Siglip",
    "xlm-roberta": "native.bert.Roberta",
}
# A stored model.json may ask for a family of ours for these, and must still serve. They have none.
_ALWAYS_IN_TRANSFORMERS = ("OPTForCausalLM", "OPTModel")
# Models in transformers' code that take their media in a way of their own.
_HF_FAMILIES = {
    "Gemma4ForConditionalGeneration": "transformers.gemma4.HfGemma4",
    "GotOcr2ForConditionalGeneration": "transformers.got_ocr2.GotOcr2",
    "GraniteSpeechForConditionalGeneration": "transformers.granite_speech.GraniteSpeech",
    "GraniteSpeechPlusForConditionalGeneration": "transformers.granite_speech.GraniteSpeech",
    "Kimi_K25ForConditionalGeneration": "transformers.kimi_k25.KimiK25",
    "Qwen2_5OmniForConditionalGeneration": "transformers.qwen_omni.QwenOmni",
    "Qwen2_5OmniThinkerForConditionalGeneration": "transformers.qwen_omni.QwenOmni",
    "Qwen3ASRForConditionalGeneration": "transformers.qwen3_asr.Qwen3Asr",
    "Qwen3OmniMoeForConditionalGeneration": "transformers.qwen_omni.QwenOmni",
    "Qwen3OmniMoeThinkerForConditionalGeneration": "transformers.qwen_omni.QwenOmni",
    "Qwen3_5ForConditionalGeneration": "transformers.qwen3_5.Qwen35",
    "Qwen3_5MoeForConditionalGeneration": "transformers.qwen3_5.Qwen35",
    "Qwen4ExpForConditionalGeneration": "transformers.qwen3_5.Qwen35",
    "Qwen4ForConditionalGeneration": "transformers.qwen3_5.Qwen35",
    "Qwen4MoeForConditionalGeneration": "transformers.qwen3_5.Qwen35",
    "VoxtralForConditionalGeneration": "transformers.voxtral.Voxtral",
}
# Models that neither back end runs, by how their model type starts.
_REFUSED_TYPES = {
    "deepseek_v4": "DeepSeek-V4 attends to compressed groups of keys beside a window",
    "glm5_next": "GLM-5.3-Flash pools its index keys by learned weights, and its states decay by channel",
    "siglip2": "SigLIP 2's NaFlex form takes images at their own size; those of a fixed resolution work",
}
_BACKENDS = {
    "native": "native.backend.NativeBackend",
    "text_encoders": "transformers.text_encoders.backend.HfEncoderBackend",
    "transformers": "transformers.backend.HfBackend",
}


def load_family(checkpoint: Checkpoint) -> Family:
    """Return our own family for `checkpoint`, or else the one that runs it in transformers' code."""
    _refuse_unknown_modules(checkpoint)  # such a checkpoint may not even have a config.json
    tries_own_family = checkpoint.model_impl != "transformers"
    if checkpoint.is_mistral_format and tries_own_family:
        return _imported("native.pixtral_mistral_format.MistralFormatPixtral")(checkpoint)
    config = checkpoint.read_config()
    for prefix, cause in _REFUSED_TYPES.items():
        if str(config.get("model_type")).startswith(prefix):
            raise LoadError(f"{checkpoint.name} is not supported: {cause}")
    read_quantization(checkpoint)  # so that a format which we lack is the cause that is named
    architectures = config.get("architectures") or [None]
    architecture = architectures[0]
    if "ColBERT" in str(architecture):  # it would load as a bare encoder, and give other vectors
        raise LoadError(
            f"{checkpoint.name} is not supported: {architecture} projects each token, marks and pads its "
            "queries, and drops punctuation from its documents"
        )
    if architecture in _ALWAYS_IN_TRANSFORMERS and checkpoint.model_impl in ("despina", "vllm"):
        logger.warning(
            "%s runs in transformers' code, although `model_impl` is %s: it has no family of ours",
            checkpoint.name,
            checkpoint.model_impl,
        )
    elif tries_own_family:
        try:
            return _own_family(checkpoint, config, architecture)
        except LoadError as error:
            # What such a family refuses, transformers' code would refuse too, and less clearly.
            only_pools = str(config.get("model_type")) in POOLING_FAMILIES and not config.get("is_decoder")
            if checkpoint.model_impl != "auto" or only_pools:
                raise
            if architecture in FAMILIES:
                logger.info("Trying transformers' code, since in our own family %s", error)
    return _hf_family(checkpoint, config, architecture)


def _refuse_unknown_modules(checkpoint: Checkpoint) -> None:
    if checkpoint.is_for_generation:
        return
    try:
        supported_modules(checkpoint.root)
    except Obstacle as obstacle:
        raise LoadError(f"{checkpoint.name} {obstacle}. {GENERATE_ALONE}") from obstacle


def load_backend(family: Family) -> "Backend[Any]":
    """Return the back end that runs `family`. It is imported only here, since the frontend needs none."""
    backend_class = _imported(_BACKENDS[family.backend_name])
    return backend_class(family)


def _imported(path: str) -> Any:
    module_name, class_name = path.rsplit(".", 1)
    module = importlib.import_module(f"despina.engine.models.{module_name}")
    return getattr(module, class_name)


def _with_head(architecture: str | None, config: dict[str, Any]) -> str | None:
    """Return our name for a model that was saved without its head, as embedders are, or with another."""
    heads = ["ForCausalLM", "ForConditionalGeneration"]
    if "text_config" in config:  # where both exist, the second has the tower
        heads.reverse()
    for ending in (*CLASSIFIER_ENDINGS, "Model"):
        if architecture and architecture.endswith(ending):
            stem = architecture.removesuffix(ending)
            names = [stem + head for head in heads]
            names.append(stem.removesuffix("Text") + "ForCausalLM")
            return next((name for name in names if name in FAMILIES), architecture)
    return architecture


def _own_family(checkpoint: Checkpoint, config: dict[str, Any], architecture: str | None) -> Family:
    pooling_path = POOLING_FAMILIES.get(str(config.get("model_type")))
    if (config.get("vlm_config") or {}).get("model_type") == "qwen2_5_vl" and pooling_path:
        pooling_path = "native.colpali.ColQwen25"  # which has no model type of its own
    if pooling_path:
        family = _imported(pooling_path)(checkpoint)
        family.decoder_spec()  # which refuses the variants that the family lacks
        return family
    architecture = _with_head(architecture, config)
    if architecture not in FAMILIES:
        raise LoadError(
            f"the architecture of {checkpoint.name}, {architecture}, is not supported by a family of ours; "
            f"try `model_impl` auto. Our families: {', '.join(FAMILIES)}"
        )
    path = FAMILIES[architecture]
    if path == "native.llava.Llava":
        tower_type = config.get("vision_config", {}).get("model_type")
        if tower_type == "pixtral":  # which has no architecture name of its own
            path = "native.pixtral.Pixtral"
    family = _imported(path)(checkpoint)

    # Making the specs refuses the variants that the family lacks.
    check_uniform_layers(family.config)
    spec = family.decoder_spec()
    check_own_decoder(family.config.get_text_config(decoder=True), spec)
    if isinstance(family, MediaFamily):
        check_own_towers(family.config)
        family.tower_spec()
    return family


def _hf_family(checkpoint: Checkpoint, config: dict[str, Any], architecture: str | None) -> Family:
    from despina.engine.models.transformers.family import HfFamily, class_with_head
    from despina.engine.models.transformers.text_encoders.family import HfEncoderFamily, is_text_encoder

    if is_text_encoder(config, architecture):
        encoder = HfEncoderFamily(checkpoint)
        encoder.decoder_spec()  # which refuses a model of another form
        return encoder
    model_type = config.get("model_type")
    if not class_with_head(model_type, architecture):
        cause = "it needs remote code, which is never run" if "auto_map" in config else "it is not supported"
        hint = f"has no model of the type {model_type!r} that generates text or fills in masked tokens"
        built_in = class_with_head(model_type, None)
        if built_in:
            hint = f"has {built_in} built in for its type; if that is the same model, "
            hint += "name it under `architectures` in `hf_overrides`"
        elif hasattr(getattr(transformers, architecture or "", None), "generate"):
            built_in_type = getattr(transformers, architecture or "").config_class.model_type
            hint += f", but has that class for the type {built_in_type!r}; if that is the same model, "
            hint += "name that `model_type` in `hf_overrides`"
        raise LoadError(
            f"the architecture of {checkpoint.name} is {architecture}, and {cause}. "
            f"transformers {transformers.__version__} {hint}"
        )
    family = HfFamily(checkpoint)
    family.decoder_spec()  # which refuses a model that cannot be paged
    path = _hf_media_family(family.config, family.model_class)
    return _imported(path)(checkpoint) if path else family


def _hf_media_family(config: Any, model_class: Any) -> str | None:
    """Return the path of the family for a model in transformers' code, if it takes media."""
    from despina.engine.models.transformers.family import class_with_head

    if model_class.__name__ in _HF_FAMILIES:
        return _HF_FAMILIES[model_class.__name__]
    has_tower = config.get_text_config(decoder=True) is not config
    is_whole = model_class.config_class is type(config)  # and not just its language model
    is_whole |= model_class.__name__ == class_with_head(config.model_type, None)
    if not (has_tower and is_whole):
        return None
    takes_images = getattr(config, "image_token_id", None) is not None
    takes_audio = getattr(config, "audio_token_id", None) is not None
    if takes_images and takes_audio and getattr(config, "audio_config", None):
        return "transformers.audio.HfVisionAudioFamily"
    if takes_images:
        return "transformers.media.HfVisionFamily"
    return "transformers.audio.HfAudioFamily" if takes_audio else None
