"""Reads modules.json, in which sentence-transformers lists the stages of a model."""

from pathlib import Path, PurePosixPath

import msgspec

from despina.errors import LoadError

MODEL_MODULES = ("Transformer", "CLIPModel")  # one of these comes first
_HEAD_MODULES = ("Pooling", "Dense", "LayerNorm", "Normalize", "Dropout", "LogitScore", "MultiVectorMask")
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


def read_modules(root: Path) -> list[Module]:
    """Return the modules of the checkpoint in the folder `root`. One of transformers alone has none."""
    file = root / "modules.json"
    try:
        if not file.is_file():
            return []
        modules = msgspec.json.decode(file.read_bytes(), type=list[Module])
    except (OSError, msgspec.DecodeError) as error:
        raise LoadError(f"cannot read {file}: {error}") from error
    for module in modules:
        path = PurePosixPath(module.path)
        if path.is_absolute() or ".." in path.parts:
            raise LoadError(f"cannot read {file}: the path {module.path!r} leaves the checkpoint's folder")
    return modules


def model_subfolder(root: Path) -> str:
    """Return the folder below `root` that holds the model itself. It is empty but for early versions."""
    modules = read_modules(root)
    if not modules or modules[0].name not in MODEL_MODULES:
        return ""
    return "/".join(PurePosixPath(modules[0].path).parts)


def unsupported(what: str) -> str:
    """Word the obstacle `what`. The sentence has no subject, so that a checkpoint's name can go before it."""
    return f"is a sentence-transformers model (modules.json) with {what}, which is not supported"


def lacking_modules(root: Path) -> str | None:
    """Name the checkpoint's modules that we lack, as an obstacle, if there are any."""
    names = dict.fromkeys(module.name for module in read_modules(root))
    lacking = [f"a {name} module" for name in names if name not in MODEL_MODULES + _HEAD_MODULES]
    if not lacking:
        return None
    return unsupported(" and ".join(lacking))
