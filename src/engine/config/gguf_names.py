"""Chooses a model and its mmproj among the names of GGUF files in a folder or a repository."""

import posixpath
import re
from collections.abc import Sequence

from despina.engine.gguf.paths import SPLIT, split_names
from despina.errors import LoadError

_DEFAULT_TAGS = ("Q4_K_M", "Q8_0")  # of a repository, as in llama.cpp
_MMPROJ_TAGS = ("BF16", "F16", "Q8_0", "F32")  # the best first
_NOT_A_MODEL = re.compile(r"mmproj|imatrix|^(mtp|dflash|eagle3|dspark)-", re.IGNORECASE)
_VARIANT = re.compile(r"mmproj|(?<![a-z0-9])(ud|i1|[it]?q\d\w*|b?fp?(16|32)|mxfp4\w*)(?![a-z0-9])")


def is_gguf(name: str) -> bool:
    """Say whether the file `name` has GGUF's ending."""
    return name.lower().endswith(".gguf")


def is_mmproj(name: str) -> bool:
    """Say whether the file `name` holds a vision model's tower."""
    return is_gguf(name) and "mmproj" in _stem(name)


def models_among(names: Sequence[str]) -> list[str]:
    """Return the first file of each model. One that is there both whole and split counts once."""
    parts = [name for name in names if is_gguf(name) and not _NOT_A_MODEL.search(posixpath.basename(name))]
    first_files = {split_names(name)[0] for name in parts}
    return sorted(name for name in first_files if _joined_name(name) not in first_files)


def _joined_name(name: str) -> str | None:
    """Return the name that a split model has as one file. Qwen publishes some in both forms."""
    split = SPLIT.fullmatch(name)
    return split["stem"] + split["suffix"] if split else None


def _stem(name: str) -> str:
    """Return the file's own name in small letters, without its ending and the number of its part."""
    name = posixpath.basename(name).lower()
    split = SPLIT.fullmatch(name)
    return split["stem"] if split else name.removesuffix(".gguf")


def _tagged(names: Sequence[str], tag: str) -> list[str]:
    """Return the names that have `tag` as a whole word. So F16 is not in BF16, nor Q6_K in Q6_K_L."""
    word = re.compile(rf"(^|[-./_]){re.escape(tag)}[-./]", re.IGNORECASE)
    found = [name for name in names if word.search(name)]
    plainest = [name for name in found if not re.search(rf"ud-{re.escape(tag)}", name, re.IGNORECASE)]
    return plainest or found


def choose_model(place: str, names: Sequence[str], choice: str | None, has_default: bool) -> str:
    """Return the first file of the model that `choice` means: a file's name, or a tag such as Q8_0."""
    models = models_among(names)
    found = models
    if choice and is_gguf(choice):
        found = [split_names(choice)[0]] if choice in names else []
    elif choice:
        found = _tagged(models, choice)
    elif has_default:
        by_default = (_tagged(models, tag) for tag in _DEFAULT_TAGS)
        found = next(filter(None, by_default), models)
    if len(found) == 1:
        return found[0]
    if found:
        raise LoadError(
            f"{place} has several GGUF models; name one of them after a colon: {', '.join(found)}"
        )
    wanted = f"GGUF model for {choice}" if choice else "GGUF model"
    others = f"; it has {', '.join(models)}" if models else ""
    raise LoadError(f"{place} has no {wanted}{others}")


def _model_name(name: str) -> str:
    """Return what all the variants of a model, and its mmproj, have in their names."""
    return re.sub(r"[^a-z0-9]", "", _VARIANT.sub("", _stem(name)))


def choose_mmproj(names: Sequence[str], model: str, is_one_model: bool) -> str | None:
    """Return the mmproj of `model`, beside it or in a folder above.

    It must have the model's name, unless the files are all of one model: `is_one_model`, or by their names.
    Then it may have no name. If both say so, and there is no other mmproj, it may have any.
    """
    candidates = []
    for name in sorted(names):
        is_in_reach = f"/{model}".startswith(posixpath.dirname(f"/{name}").rstrip("/") + "/")
        if is_mmproj(name) and is_in_reach:
            candidates.append(name)
    found = [name for name in candidates if _model_name(name) == _model_name(model)]
    has_one_name = len(set(map(_model_name, models_among(names)))) == 1
    if not found and (is_one_model or has_one_name):
        found = [name for name in candidates if _model_name(name) in ("", "model")]
    if not found and is_one_model and has_one_name and len(set(map(_model_name, candidates))) == 1:
        found = candidates
    by_type = (_tagged(found, tag) for tag in _MMPROJ_TAGS)
    best = next(filter(None, by_type), found)
    return best[0] if best else None
