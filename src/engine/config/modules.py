"""Reads modules.json, in which sentence-transformers lists the stages of a model."""

import json
from pathlib import Path, PurePosixPath

import msgspec

MODEL_MODULES = ("Transformer", "CLIPModel")  # one of these comes first
_HEAD_MODULES = ("Pooling", "Dense", "LayerNorm", "Normalize", "Dropout", "LogitScore", "MultiVectorMask")
_IS_MODULAR = "is a sentence-transformers model (modules.json)"
GENERATE_ALONE = 'If it also generates text, `"runner": "generate"` serves that alone'


class Module(msgspec.Struct, frozen=True):
    """An entry of modules.json."""

    type: str  # a class, with the path of its Python module
    path: str = ""  # the folder of its files

    @property
    def name(self) -> str:
        """The class's name. That of the library's own goes without its path, which varies by version."""
        if self.type.startswith("sentence_transformers."):
            return self.type.rpartition(".")[2]
        return self.type


class Obstacle(Exception):
    """Why a checkpoint cannot be pooled as its files ask. The message has no subject."""


def lacking(what: str) -> Obstacle:
    """Return the obstacle of a checkpoint that has `what`."""
    return Obstacle(f"{_IS_MODULAR} with {what}, which is not supported")


def broken(cause: object) -> Obstacle:
    """Return the obstacle of a checkpoint whose files are at fault. `cause` goes on from "but"."""
    return Obstacle(f"{_IS_MODULAR}, but {cause}")


def read_modules(root: Path) -> list[Module]:
    """Return the modules of the checkpoint in the folder `root`. One of transformers alone has none."""
    file = root / "modules.json"
    try:
        if not file.is_file():
            return []
        modules = msgspec.convert(json.loads(file.read_bytes()), list[Module])
    except (OSError, ValueError) as error:
        raise broken(f"we cannot read {file}: {error}") from error
    for module in modules:
        path = PurePosixPath(module.path)
        if path.is_absolute() or ".." in path.parts:
            raise broken(f"the path {module.path!r} in {file} leaves the checkpoint's folder")
    return modules


def supported_modules(root: Path) -> list[Module]:
    """As `read_modules`, but refuse by name those that we lack."""
    modules = read_modules(root)
    names = dict.fromkeys(module.name for module in modules)
    unknown = [f"a {name} module" for name in names if name not in MODEL_MODULES + _HEAD_MODULES]
    if unknown:
        raise lacking(" and ".join(unknown))
    return modules


def model_subfolder(modules: list[Module]) -> str:
    """Return the folder that holds the model itself. It is empty but for early versions."""
    if not modules or modules[0].name not in MODEL_MODULES:
        return ""
    return "/".join(PurePosixPath(modules[0].path).parts)
