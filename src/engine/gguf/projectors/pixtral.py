"""The mmproj file of Pixtral."""

from typing import ClassVar

import numpy as np

from despina.engine.gguf.file import GgufFile
from despina.engine.gguf.header import GgufTensor
from despina.engine.gguf.projectors.base import Config, Projector
from despina.engine.gguf.vocabulary import Vocabulary
from despina.engine.gguf.weight import Weight

_TOWER = "model.vision_tower"
_PROJECTOR = "model.multi_modal_projector"
_BREAK_EMBEDDING = "v.token_embd.img_break"  # a copy of one of the text model's


class Pixtral(Projector):
    """A tower that takes an image at its own size."""

    text_types = ("llama",)
    output_tensor = "mm.2.weight"
    gelu = "gelu"
    layers_prefix = f"{_TOWER}.transformer.layers"
    layer_names: ClassVar = {
        "ln1": "attention_norm",
        "ln2": "ffn_norm",
        "attn_q": "attention.q_proj",
        "attn_k": "attention.k_proj",
        "attn_v": "attention.v_proj",
        "attn_out": "attention.o_proj",
        "ffn_gate": "feed_forward.gate_proj",
        "ffn_up": "feed_forward.up_proj",
        "ffn_down": "feed_forward.down_proj",
    }
    other_names: ClassVar = {
        "v.patch_embd": f"{_TOWER}.patch_conv",
        "v.pre_ln": f"{_TOWER}.ln_pre",
        "mm.1": f"{_PROJECTOR}.linear_1",
        "mm.2": f"{_PROJECTOR}.linear_2",
    }

    def __init__(self, file: GgufFile) -> None:
        super().__init__(file)
        if "mm.patch_merger.weight" in self.file.tensors:
            raise self.refusal("merges patches, as Mistral Small 3.1 does")

    def config(self, model: GgufFile, text_config: Config, vocabulary: Vocabulary) -> Config:
        self.token_id(vocabulary, "[IMG_BREAK]")
        self.token_id(vocabulary, "[IMG_END]")
        return {
            "architectures": ["LlavaForConditionalGeneration"],
            "model_type": "llava",
            "vision_config": {
                "model_type": "pixtral",
                "hidden_size": self.width,
                "intermediate_size": self.mlp_size,
                "num_hidden_layers": self.num_layers,
                "num_attention_heads": self.num_heads,
                "image_size": self.require("image_size"),
                "patch_size": self.patch_size,
                "hidden_act": self.activation,
            },
            "vision_feature_layer": -1,
            "multimodal_projector_bias": "mm.1.bias" in self.file.tensors,
            "image_token_index": self.token_id(vocabulary, "[IMG]"),
            "vision_feature_select_strategy": "full",
        }

    def processor_files(self, vocabulary: Vocabulary) -> dict[str, Config]:
        return {
            "processor_config.json": {
                "processor_class": "PixtralProcessor",
                "patch_size": self.patch_size,
            },
            "preprocessor_config.json": {
                "image_processor_type": "PixtralImageProcessor",
                "size": {"longest_edge": self.get("preproc_image_size", self.require("image_size"))},
                "patch_size": {"height": self.patch_size, "width": self.patch_size},
                **self.pixel_statistics,
            },
        }

    def weights(self) -> list[Weight]:
        tensors = self.file.tensors.values()
        return [self.weight(tensor) for tensor in tensors if tensor.name != _BREAK_EMBEDDING]

    def weight(self, tensor: GgufTensor) -> Weight:
        weight = super().weight(tensor)
        if not tensor.name.endswith((".attn_q.weight", ".attn_k.weight")):
            return weight
        # The file has the two numbers that turn together side by side, and transformers half a head apart.
        pairs = np.arange(self.width).reshape(self.num_heads, -1, 2)
        return weight._replace(rows=pairs.swapaxes(1, 2).flatten())
