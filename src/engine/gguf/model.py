"""A GGUF model as a whole: its files, its language model's config, and all its weights."""

from dataclasses import dataclass
from typing import Self

from despina.engine.gguf.configs import Config, text_config
from despina.engine.gguf.file import GgufFile
from despina.engine.gguf.header import GgufTensor
from despina.engine.gguf.mmproj import vision_weights
from despina.engine.gguf.names import text_weights
from despina.engine.gguf.paths import GgufPaths
from despina.engine.gguf.weight import Weight
from despina.errors import LoadError

PLAIN_TYPES = ("F32", "F16", "BF16")
QUANTIZED_TYPES = (
    *("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1"),
    *("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"),
    *("IQ4_NL", "MXFP4"),
)


def _refuse_other_types(tensors: list[GgufTensor]) -> None:
    supported = PLAIN_TYPES + QUANTIZED_TYPES
    others = [tensor for tensor in tensors if tensor.type not in supported]
    if others:
        types = ", ".join(sorted({tensor.type for tensor in others}))
        raise LoadError(
            f"{others[0].file} has tensors in {types}, such as {others[0].name}, which is not supported; "
            f"choose a file with only these types: {', '.join(supported)}"
        )


@dataclass(frozen=True)
class GgufModel:
    """It holds no values, only where they lie."""

    file: GgufFile
    mmproj: GgufFile | None
    text_config: Config
    weights: list[Weight]

    @classmethod
    def open(cls, paths: GgufPaths) -> Self:
        file = GgufFile.open(paths.model)
        config = text_config(file)
        weights = text_weights(file, config)
        mmproj = None
        if paths.mmproj:
            mmproj = GgufFile.open([paths.mmproj])
            weights = vision_weights(mmproj, weights)
        model = cls(file, mmproj, config, weights)
        _refuse_other_types(model.tensors)
        return model

    @property
    def tensors(self) -> list[GgufTensor]:
        """The tensors, or parts of them, that the weights are made of."""
        return [tensor for weight in self.weights for tensor in weight.tensors]
