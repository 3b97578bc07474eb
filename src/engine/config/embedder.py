"""Refuses a sentence-transformers model whose vectors are not ours: the last token's state, normalised."""

from pathlib import Path
from typing import Any

import msgspec

from despina.engine.config.checkpoint import Checkpoint
from despina.errors import LoadError

# LogitScore ends a reranker, whose score a client reads from the log-probabilities of one token.
_SERVED_MODULES = ("Transformer", "Pooling", "Normalize", "LogitScore")


class _Module(msgspec.Struct):
    """An entry of modules.json."""

    type: str  # a class, with the path of its Python module
    path: str = ""  # the folder of its files

    @property
    def name(self) -> str:
        """The class's name. That of the library's own goes without its path, which varies by version."""
        if self.type.startswith("sentence_transformers."):
            return self.type.rpartition(".")[2]
        return self.type


def _read_modules(file: Path) -> list[_Module]:
    try:
        return msgspec.json.decode(file.read_bytes(), type=list[_Module])
    except (OSError, msgspec.DecodeError) as error:
        raise LoadError(f"cannot read {file}: {error}") from error


def _pooling_modes(config: dict[str, Any]) -> list[str]:
    """Return the modes that a Pooling module joins. Older versions wrote a switch for each."""
    modes = config.get("pooling_mode")
    if modes:
        return [modes] if isinstance(modes, str) else list(modes)
    switches = [key for key, is_on in config.items() if key.startswith("pooling_mode_") and is_on]
    return [key.removeprefix("pooling_mode_") for key in switches] or ["mean"]


def _other_pooling(checkpoint: Checkpoint, pooling: _Module) -> list[str]:
    file_name = str(Path(pooling.path, "config.json"))
    config = checkpoint.read_json(file_name)
    if config is None:
        return [f"unknown pooling (it lacks {file_name})"]
    modes = _pooling_modes(config)
    if modes == ["lasttoken"]:
        return []
    return [f"pooling by {' and '.join(modes)}"]


def _other_steps(checkpoint: Checkpoint, is_normalised: bool) -> list[str]:
    """Name what the library would do to the text before the modules, or to the vector after them."""
    model = checkpoint.read_json("config_sentence_transformers.json") or {}
    transformer = checkpoint.read_json("sentence_bert_config.json") or {}
    prompts = model.get("prompts") or {}
    default_prompt = prompts.get(model.get("default_prompt_name"))
    similarity = model.get("similarity_fn_name") or "cosine"
    modalities = transformer.get("modality_config") or ()
    is_asked = {
        "a prompt before every text (`default_prompt_name`)": default_prompt,
        "shorter vectors (`truncate_dim`)": model.get("truncate_dim"),
        f"vectors of any length, compared by {similarity}": similarity != "cosine" and not is_normalised,
        "lower-case text (`do_lower_case`)": transformer.get("do_lower_case"),
        "text in the chat template (`modality_config`)": "message" in modalities,
    }
    return [step for step, value in is_asked.items() if value]


def embedding_obstacle(checkpoint: Checkpoint) -> str | None:
    """Say why we cannot make the vectors that the checkpoint's modules.json asks for, or return None.

    The reason has no subject, so that the caller can put the checkpoint's name before it.
    """
    file = checkpoint.folder / "modules.json"
    if not file.is_file():
        return None
    modules = {module.name: module for module in _read_modules(file)}
    unserved = [f"a {name} module" for name in modules if name not in _SERVED_MODULES]
    pooling = modules.get("Pooling")
    if pooling:
        unserved += _other_pooling(checkpoint, pooling)
        unserved += _other_steps(checkpoint, is_normalised="Normalize" in modules)
    if not unserved:
        return None
    return (
        f"is a sentence-transformers model (modules.json) with {', '.join(unserved)}, "
        "which is not supported: an embedding here is the last token's hidden state, normalised"
    )


def refuse_other_embedders(checkpoint: Checkpoint) -> None:
    """Raise if `checkpoint` is an embedder that we cannot serve, and is not loaded to generate text."""
    if checkpoint.is_for_generation:
        return
    obstacle = embedding_obstacle(checkpoint)
    if obstacle:
        remedy = 'If it also generates text, `"runner": "generate"` serves that alone'
        raise LoadError(f"{checkpoint.name} {obstacle}. {remedy}")
