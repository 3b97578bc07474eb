"""What all kinds of mmproj file share: their keys, their layers' tensors and the fit with a text model."""

import re
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np

from despina.engine.gguf.file import GgufFile
from despina.engine.gguf.header import GgufTensor
from despina.engine.gguf.vocabulary import Vocabulary
from despina.engine.gguf.weight import Weight
from despina.errors import LoadError

TEXT_ALONE = 'to serve text alone, set `limit_mm_per_prompt` to {"image": 0}'
_LAYER_TENSOR = re.compile(r"v\.blk\.(?P<layer>\d+)\.(?P<part>\w+)")
_SWAPPED = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}

Config = dict[str, Any]


class Projector(ABC):
    """Describes an mmproj file as a part of the checkpoint that it was converted from."""

    text_types: ClassVar[tuple[str, ...]]  # the GGUF architectures that it goes with
    output_tensor: ClassVar[str]  # the last matrix, whose rows are the text model's width
    gelu: ClassVar[str] = "gelu_pytorch_tanh"  # what the file means by `clip.use_gelu`
    # The checkpoint's names. Those of tensors are without `.weight` and `.bias`.
    text_prefix: ClassVar[str] = "model.language_model"
    layers_prefix: ClassVar[str]
    layer_names: ClassVar[dict[str, str]]
    other_names: ClassVar[dict[str, str]]

    def __init__(self, file: GgufFile) -> None:
        self.file = file
        self.width: int = self.require("embedding_length")
        self.num_layers: int = self.require("block_count")
        self.num_heads: int = self.require("attention.head_count")
        self.patch_size: int = self.require("patch_size")
        # Early converters gave the MLP's two matrices each other's names, and wrote no size or a wrong one.
        rows, columns = self.tensor("v.blk.0.ffn_up.weight").shape
        self._is_mlp_swapped = columns != self.width
        self.mlp_size = columns if self._is_mlp_swapped else rows

    @abstractmethod
    def config(self, model: GgufFile, text_config: Config, vocabulary: Vocabulary) -> Config:
        """Return config.json. Its `text_config` is the given one, unless it has another."""

    @abstractmethod
    def processor_files(self, vocabulary: Vocabulary) -> dict[str, Config]:
        """Return the files from which transformers builds the processor."""

    def require(self, key: str) -> Any:
        return self.file.require(f"clip.vision.{key}")

    def get(self, key: str, default: Any = None) -> Any:
        return self.file.metadata.get(f"clip.vision.{key}", default)

    def tensor(self, name: str) -> GgufTensor:
        if name not in self.file.tensors:
            raise LoadError(f"{self.file.path} lacks the tensor {name}")
        return self.file.tensors[name]

    def refusal(self, what: str) -> LoadError:
        return LoadError(f"{self.file.path} {what}, which is not supported; {TEXT_ALONE}")

    def token_id(self, vocabulary: Vocabulary, token: str) -> int:
        if token not in vocabulary.ids:
            raise LoadError(f"{self.file.path} is not this model's, which has no token {token}; {TEXT_ALONE}")
        return vocabulary.ids[token]

    @property
    def output_size(self) -> int:
        return self.tensor(self.output_tensor).shape[0]

    @property
    def activation(self) -> str:
        if self.file.metadata.get("clip.use_silu"):
            return "silu"
        return self.gelu if self.file.metadata.get("clip.use_gelu") else "quick_gelu"

    @property
    def pixel_statistics(self) -> Config:
        return {"image_mean": self.require("image_mean"), "image_std": self.require("image_std")}

    def weights(self) -> list[Weight]:
        """Return the weights of the tower and the projector."""
        return [self.weight(tensor) for tensor in self.file.tensors.values()]

    def weight(self, tensor: GgufTensor) -> Weight:
        stem, _, kind = tensor.name.rpartition(".")
        name = f"{self.checkpoint_name(stem)}.{kind}"
        if stem == "v.position_embd":  # a table that is read as a whole
            return Weight(name, (tensor,), restore=np.asarray)
        return Weight(name, (tensor,))

    def checkpoint_name(self, stem: str) -> str:
        """Return the checkpoint's name for the layer that the file calls `stem`."""
        if stem in self.other_names:
            return self.other_names[stem]
        match = _LAYER_TENSOR.fullmatch(stem)
        if not match or match["part"] not in self.layer_names:
            raise self.refusal(f"has a tensor {stem}")
        part = match["part"]
        if self._is_mlp_swapped:
            part = _SWAPPED.get(part, part)
        return f"{self.layers_prefix}.{match['layer']}.{self.layer_names[part]}"
