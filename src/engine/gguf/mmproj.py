"""Joins a text model and its mmproj file, which holds a vision tower and a projector, as one checkpoint."""

from typing import Any

from despina.engine.gguf.file import GgufFile
from despina.engine.gguf.projectors import pixtral, qwen, vit
from despina.engine.gguf.projectors.base import TEXT_ALONE, Config, Projector
from despina.engine.gguf.vocabulary import Vocabulary
from despina.engine.gguf.weight import Weight
from despina.errors import LoadError

PROJECTORS: dict[str, type[Projector]] = {
    "gemma3": vit.Gemma3,
    "idefics3": vit.Idefics3,
    "mlp": vit.Llava,
    "pixtral": pixtral.Pixtral,
    "qwen2vl_merger": qwen.Qwen2VL,
    "qwen2.5vl_merger": qwen.Qwen25VL,
    "qwen3vl_merger": qwen.Qwen3VL,
}
# These describe the whole model, and transformers looks for them outside `text_config`.
_OUTER_KEYS = ("dtype", "tie_word_embeddings", "transformers_version", "quantization_config")
_NOT_INNER_KEYS = ("architectures", "quantization_config")


def _projector_type(mmproj: GgufFile) -> str | None:
    metadata = mmproj.metadata
    for key in ("clip.projector_type", "clip.vision.projector_type", "clip.audio.projector_type"):
        if key in metadata:
            return str(metadata[key])
    return "mlp" if metadata.get("clip.has_llava_projector") else None  # the first files name no type


def _open_projector(mmproj: GgufFile) -> Projector:
    name = _projector_type(mmproj)
    if name is None:
        raise LoadError(f"{mmproj.path} is no mmproj file: it names no projector")
    if name not in PROJECTORS:
        raise LoadError(
            f"{mmproj.path} has a projector of the type `{name}`, which is not supported; {TEXT_ALONE}. "
            f"The supported types are {', '.join(PROJECTORS)}"
        )
    if mmproj.metadata.get("clip.has_audio_encoder"):
        raise LoadError(f"{mmproj.path} has an audio encoder, which is not supported; {TEXT_ALONE}")
    return PROJECTORS[name](mmproj)


def _check_pair(projector: Projector, model: GgufFile, text_config: Config) -> None:
    hidden_size = text_config["hidden_size"]
    if model.architecture not in projector.text_types:
        cause = f"it is for the architecture {' or '.join(projector.text_types)}, not {model.architecture}"
    elif projector.output_size != hidden_size:
        cause = f"its embeddings have {projector.output_size} numbers, and the model's {hidden_size}"
    else:
        return
    raise LoadError(f"{projector.file.path} does not go with {model.path.name}: {cause}; {TEXT_ALONE}")


def vision_files(mmproj: GgufFile, model: GgufFile, text_config: Config) -> dict[str, Any]:
    """Return config.json, which holds `text_config`, and the processor's files.

    If there is a tokenizer_config.json among them, it has only entries to add to the tokenizer's own.
    """
    projector = _open_projector(mmproj)
    _check_pair(projector, model, text_config)
    vocabulary = Vocabulary(model.metadata)
    outer = {key: text_config[key] for key in _OUTER_KEYS if key in text_config}
    inner = {key: value for key, value in text_config.items() if key not in _NOT_INNER_KEYS}
    config = outer | {"text_config": inner} | projector.config(model, inner, vocabulary)
    return {"config.json": config, **projector.processor_files(vocabulary)}


def vision_weights(mmproj: GgufFile, text_weights: list[Weight]) -> list[Weight]:
    """Return all of the model's weights, under the names that they have beside a tower."""
    projector = _open_projector(mmproj)
    weights = []
    for weight in text_weights:
        name = weight.name
        if name.startswith("model."):
            name = projector.text_prefix + name.removeprefix("model")
        weights.append(weight._replace(name=name))
    return weights + projector.weights()
