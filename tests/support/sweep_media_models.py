"""Shrinks any of transformers' image-text and audio-text models, and gives it its real processor class."""

import inspect
import re
import sys

import torch
import transformers as hf
from transformers.models.auto import (
    feature_extraction_auto,
    image_processing_auto,
    modeling_auto,
    processing_auto,
    video_processing_auto,
)

from tests.support.checkpoints import MEDIA_MODELS, randomise, save_checkpoint
from tests.support.hf_media_models import HF_MEDIA_MODELS
from tests.support.mixer_models import MIXER_MODELS
from tests.support.speech_models import standing_in_for_sound_packages
from tests.support.sweep_models import MAX_WEIGHTS, NUM_LAYERS, _shrunk
from tests.support.sweep_recipes import RECIPES, Recipe
from tests.support.tokenizers import byte_level

# These take only text, proteins or video, or they write sound or a robot's actions.
_OTHER_KINDS = ("dia", "evolla", "instructblipvideo", "mistral4", "pi0", "pi05", "pop2piano", "vibevoice")
_OTHER_KINDS += ("whisper",)  # whose transcripts take more than one `generate`, and have tests of their own
_VOCAB_SIZE = 384
_WIDTHS = """out_hidden_size text_hidden_size encoder_hidden_size projector_hidden_size projection_hidden_size
    vision_hidden_size projection_dim projection_intermediate_size output_dim hidden_dim mlp_dim
    output_channels downsample_hidden_size moe_hidden_size share_expert_dim image_token_embed_dim
    adapter_in_dim adapter_out_dim adapter_input_size projection_hidden_dim latent_channels num_embeddings"""
_MEDIA_SIZES = dict.fromkeys(_WIDTHS.split(), 64) | {
    "depth": NUM_LAYERS,
    "num_blocks": 2,
    "dim_head": 16,
    "vocab_size": _VOCAB_SIZE,
    "vocab_size_per_layer_input": _VOCAB_SIZE,
    "max_position_embeddings": 2048,
    "deepstack_visual_indexes": [0, 1, 2],
    "fullatt_block_indexes": [1, 3],
    "global_attn_indexes": [1, 3],
}
_TOKEN_KEY = re.compile(r"(\w+)_token_(?:id|index)")
_TEXT_TOKENS = ("pad", "bos", "eos")
_LITERAL_TOKEN = re.compile(r"""["'](<[^<>\s"'{}\\]+>|\[[A-Z_]+\])""")


def _class_names():
    names = {}
    for model_type, name in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES.items():
        if model_type in processing_auto.PROCESSOR_MAPPING_NAMES:
            names[model_type] = name
    for task in ("SPEECH_SEQ_2_SEQ", "MULTIMODAL_LM", "IMAGE_TEXT_TO_TEXT"):
        names.update(getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES"))
    return {model_type: name for model_type, name in names.items() if model_type not in _OTHER_KINDS}


CLASS_NAMES = _class_names()
MEDIA_TYPES = sorted(CLASS_NAMES)


def _parts(values):
    """Yield a config's dict, and those of its parts at any depth."""
    yield values
    for value in values.values():
        if isinstance(value, dict):
            yield from _parts(value)


def _set(values, path, value):
    *parents, key = path.split(".")
    for parent in parents:
        values = values[parent]
    values[key] = value


def _token_keys(values):
    """Yield each key that holds a special token's id, with its part of the config and the token's name."""
    for part in _parts(values):
        for key in part:
            match = _TOKEN_KEY.fullmatch(str(key))
            if match:
                yield part, key, match[1]


def _source_of(some_class):
    return inspect.getsource(sys.modules[some_class.__module__])


def _small_values(model_class, config_class, recipe):
    values = _shrunk(config_class().to_dict())
    for part in _parts(values):
        for key in part.keys() & _MEDIA_SIZES.keys():
            if part[key] is not None:
                part[key] = _MEDIA_SIZES[key]
    text = values.get("thinker_config", values).get("text_config") or values
    rope = text.get("rope_parameters") or {}
    if "rope_theta" in rope:
        rope["rope_theta"] = 30.0  # so that the slowest frequencies turn within a small image
        if "mrope_section" in rope or "mrope_section" in _source_of(model_class):
            rope["mrope_section"] = [3, 3, 2]
    for path, value in recipe.config.items():
        _set(values, path, value)
    return values


def _tokenizer(processor_class, values, recipe):
    """Make a tokenizer with the special tokens that the processor's source and the config name."""
    source = _source_of(processor_class)
    read = set(re.findall(r"tokenizer\.(\w+)_token(?:_id)?\b", source))
    optional = set(re.findall(r'hasattr\((?:self\.)?tokenizer, "(\w+)_token"\)', source))
    names = sorted(read - optional - {*_TEXT_TOKENS, "unk"})
    named = {f"{name}_token": recipe.tokens.get(name, f"<{name}>") for name in names}
    specials = ["<unk>", *named.values(), *_LITERAL_TOKEN.findall(source), *recipe.tokens.values()]
    specials += recipe.token_keys.values()
    specials += [f"<{name}>" for _, _, name in _token_keys(values) if name not in _TEXT_TOKENS]
    return byte_level(
        list(dict.fromkeys(specials)), extra_special_tokens=named, unk_token="<unk>", adds_bos=recipe.adds_bos
    )


def _component(kind, model_type, recipe):
    """Return the image processor, the video processor or the feature extractor of a model type."""
    if kind == "image_processor":
        names = image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES
        options = recipe.images
    elif kind == "video_processor":
        names = video_processing_auto.VIDEO_PROCESSOR_MAPPING_NAMES
        options = {key: value for key, value in recipe.images.items() if key.endswith("patch_size")}
        options |= recipe.videos
    else:
        names = feature_extraction_auto.FEATURE_EXTRACTOR_MAPPING_NAMES
        options = recipe.sound
    name = recipe.classes.get(kind) or names.get(model_type) or names[recipe.like]
    if isinstance(name, dict):
        name = name.get("torchvision") or name["pil"]
    return getattr(hf, name)(**options)


def _processor(model_type, values, recipe):
    name = processing_auto.PROCESSOR_MAPPING_NAMES[recipe.like or model_type]
    processor_class = getattr(hf, name)
    components = {}
    for kind in processor_class.get_attributes():
        if kind.endswith("tokenizer"):
            components[kind] = _tokenizer(processor_class, values, recipe)
        else:
            components[kind] = _component(kind, model_type, recipe)
    return processor_class(**components, **recipe.processor)


def _token_id(name, processor, recipe):
    tokenizer = processor.tokenizer
    if name in recipe.tokens:
        return tokenizer.convert_tokens_to_ids(recipe.tokens[name])
    for owner in (processor, tokenizer):
        token_id = getattr(owner, f"{name}_token_id", None)
        token = getattr(owner, f"{name}_token", None)
        if token_id is not None:
            return token_id
        if token is not None:
            return tokenizer.convert_tokens_to_ids(str(token))
    return tokenizer.convert_tokens_to_ids(f"<{name}>")


def _chat_template(processor, values, recipe):
    image = str(getattr(processor, "image_token", ""))
    if "vision_start_token_id" in values:
        ids = [_token_id(name, processor, recipe) for name in ("vision_start", "vision_end")]
        image = image.join(processor.tokenizer.convert_ids_to_tokens(ids))
    if recipe.image is not None:
        image = recipe.image
    audio = recipe.audio or str(getattr(processor, "audio_token", ""))
    return (
        "{{ bos_token }}{% for message in messages %}USER: {% for part in message['content'] %}"
        "{% if part['type'] == 'image' %}" + image + "{% elif part['type'] == 'audio' %}" + audio + ""
        "{% elif part['type'] == 'video' %}"
        + recipe.video
        + "{% else %}{{ part['text'] }}{% endif %}{% endfor %}{% endfor %} ASSISTANT:"
    )


@torch.no_grad()
def tiny_media_model(model_type, **changes):
    """Return a random model and its processor. `changes` to the config are by dotted paths."""
    recipe = RECIPES.get(model_type, Recipe())
    model_class = getattr(hf, CLASS_NAMES[model_type])
    config_class = hf.CONFIG_MAPPING[model_type]
    values = _small_values(model_class, config_class, recipe)
    processor = _processor(model_type, values, recipe)
    processor.chat_template = _chat_template(processor, values, recipe)
    for part, key, name in _token_keys(values):
        part[key] = _token_id(name, processor, recipe)
    for path, token in recipe.token_keys.items():
        _set(values, path, processor.tokenizer.convert_tokens_to_ids(token))
    for path, value in changes.items():
        _set(values, path, value)
    config = config_class.from_dict(values)
    with torch.device("meta"):
        num_weights = sum(weight.numel() for weight in model_class(config).parameters())
    if num_weights > MAX_WEIGHTS:
        raise ValueError(f"it still has {num_weights} weights")
    torch.manual_seed(0)
    model = model_class(config)
    randomise(getattr(model, "thinker", model))
    return model.eval(), processor


def save_media_model(model_type, folder, **changes):
    """Save the tiny checkpoint that other tests use for this type, or else shrink one."""
    is_written_out = model_type in MEDIA_MODELS | HF_MEDIA_MODELS | MIXER_MODELS
    if is_written_out and model_type not in RECIPES:
        return save_checkpoint(model_type, folder)
    with standing_in_for_sound_packages():
        model, processor = tiny_media_model(model_type, **changes)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder
