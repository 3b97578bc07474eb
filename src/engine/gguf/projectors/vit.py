"""The mmproj files whose towers are SigLIP's or CLIP's: those of SmolVLM, Gemma 3 and LLaVA 1.5."""

from typing import ClassVar

import numpy as np

from despina.engine.gguf.file import GgufFile
from despina.engine.gguf.header import GgufTensor
from despina.engine.gguf.projectors.base import Config, Projector
from despina.engine.gguf.vocabulary import Vocabulary
from despina.engine.gguf.weight import Weight

_TOWER = "model.vision_tower.vision_model"
_PROJECTOR = "model.multi_modal_projector"
_TILES_A_SIDE = 4  # of the largest image, in each published Idefics3 and SmolVLM. Early files do not say


def _tower_names(tower: str) -> dict[str, str]:
    return {
        "v.patch_embd": f"{tower}.embeddings.patch_embedding",
        "v.position_embd": f"{tower}.embeddings.position_embedding",
        "v.post_ln": f"{tower}.post_layernorm",
    }


class _Vit(Projector):
    """A tower for square images of one size."""

    layers_prefix = f"{_TOWER}.encoder.layers"
    layer_names: ClassVar = {
        "ln1": "layer_norm1",
        "ln2": "layer_norm2",
        "attn_q": "self_attn.q_proj",
        "attn_k": "self_attn.k_proj",
        "attn_v": "self_attn.v_proj",
        "attn_out": "self_attn.out_proj",
        "ffn_up": "mlp.fc1",
        "ffn_down": "mlp.fc2",
    }

    @property
    def image_size(self) -> int:
        return int(self.require("image_size"))

    def tokens_an_image(self, scale_factor: int) -> int:
        return (self.image_size // self.patch_size // scale_factor) ** 2

    def tower_config(self, model_type: str) -> Config:
        return {
            "model_type": model_type,
            "hidden_size": self.width,
            "intermediate_size": self.mlp_size,
            "num_hidden_layers": self.num_layers,
            "num_attention_heads": self.num_heads,
            "image_size": self.image_size,
            "patch_size": self.patch_size,
            "hidden_act": self.activation,
            "layer_norm_eps": self.require("attention.layer_norm_epsilon"),
        }


class Idefics3(_Vit):
    """Idefics3 and SmolVLM. The file does not say whether the model knows video, so it takes images alone."""

    text_types = ("llama",)
    output_tensor = "mm.model.fc.weight"
    text_prefix = "model.text_model"
    layers_prefix = "model.vision_model.encoder.layers"
    other_names: ClassVar = {
        **_tower_names("model.vision_model"),
        "mm.model.fc": "model.connector.modality_projection.proj",
    }

    def config(self, model: GgufFile, text_config: Config, vocabulary: Vocabulary) -> Config:
        self.token_id(vocabulary, "<fake_token_around_image>")
        return {
            "architectures": ["Idefics3ForConditionalGeneration"],
            "model_type": "idefics3",
            "vision_config": self.tower_config("idefics3_vision"),
            "scale_factor": self.require("projector.scale_factor"),
            "image_token_id": self.token_id(vocabulary, "<image>"),
            "pad_token_id": vocabulary.id_of("padding"),
        }

    def processor_files(self, vocabulary: Vocabulary) -> dict[str, Config]:
        longest_edge = self.get("preproc_image_size", _TILES_A_SIDE * self.image_size)
        return {
            "processor_config.json": {
                "processor_class": "Idefics3Processor",
                "image_seq_len": self.tokens_an_image(self.require("projector.scale_factor")),
            },
            "preprocessor_config.json": {
                "image_processor_type": "Idefics3ImageProcessor",
                "size": {"longest_edge": longest_edge},
                "max_image_size": {"longest_edge": self.image_size},
                **self.pixel_statistics,
            },
        }


class Gemma3(_Vit):
    """Gemma 3, whose projector pools the patches."""

    text_types = ("gemma3",)
    output_tensor = "mm.input_projection.weight"
    other_names: ClassVar = _tower_names(_TOWER)

    @property
    def output_size(self) -> int:
        return self.tensor(self.output_tensor).shape[1]  # this matrix is stored transposed

    @property
    def _num_tokens(self) -> int:
        return self.tokens_an_image(self.get("projector.scale_factor", 4))

    def _named_tokens(self, vocabulary: Vocabulary) -> dict[str, str]:
        """Many files lack the token that an image's embeddings replace, and any other serves as well."""
        soft_token = "<image_soft_token>"
        return {
            "boi_token": "<start_of_image>",
            "eoi_token": "<end_of_image>",
            "image_token": soft_token if soft_token in vocabulary.ids else "<pad>",
        }

    def config(self, model: GgufFile, text_config: Config, vocabulary: Vocabulary) -> Config:
        config: Config = {
            "architectures": ["Gemma3ForConditionalGeneration"],
            "model_type": "gemma3",
            "vision_config": self.tower_config("siglip_vision_model") | {"vision_use_head": False},
            "mm_tokens_per_image": self._num_tokens,
        }
        for name, token in self._named_tokens(vocabulary).items():
            config[f"{name}_index"] = self.token_id(vocabulary, token)
        return config

    def processor_files(self, vocabulary: Vocabulary) -> dict[str, Config]:
        return {
            "processor_config.json": {
                "processor_class": "Gemma3Processor",
                "image_seq_length": self._num_tokens,
            },
            "preprocessor_config.json": {
                "image_processor_type": "Gemma3ImageProcessor",
                "size": {"height": self.image_size, "width": self.image_size},
                **self.pixel_statistics,
            },
            "tokenizer_config.json": {"extra_special_tokens": self._named_tokens(vocabulary)},
        }

    def weight(self, tensor: GgufTensor) -> Weight:
        if tensor.name == self.output_tensor:
            return Weight(f"{_PROJECTOR}.mm_input_projection_weight", (tensor,), restore=np.asarray)
        if tensor.name == "mm.soft_emb_norm.weight":  # the converter has added the 1 that Gemma's norms add
            return Weight(f"{_PROJECTOR}.mm_soft_emb_norm.weight", (tensor,), restore=lambda scale: scale - 1)
        return super().weight(tensor)


class Llava(_Vit):
    """LLaVA 1.5. The file holds CLIP's layers up to the one whose output is projected."""

    text_types = ("llama",)
    output_tensor = "mm.2.weight"
    gelu = "gelu"
    other_names: ClassVar = {
        **_tower_names(_TOWER),
        "v.pre_ln": f"{_TOWER}.pre_layrnorm",
        "mm.0": f"{_PROJECTOR}.linear_1",
        "mm.2": f"{_PROJECTOR}.linear_2",
    }

    def __init__(self, file: GgufFile) -> None:
        super().__init__(file)
        if self.get("image_grid_pinpoints") or "model.image_newline" in self.file.tensors:
            raise self.refusal("cuts images into tiles, as LLaVA 1.6 does")
        if "v.class_embd" not in self.file.tensors or "v.post_ln.weight" in self.file.tensors:
            raise self.refusal("has LLaVA's projector after a tower other than CLIP's")

    def _placeholder(self, vocabulary: Vocabulary) -> str:
        """LLaVA's own checkpoints have no token for an image, so the unknown token stands in."""
        return "<image>" if "<image>" in vocabulary.ids else "<unk>"

    def config(self, model: GgufFile, text_config: Config, vocabulary: Vocabulary) -> Config:
        return {
            "architectures": ["LlavaForConditionalGeneration"],
            "model_type": "llava",
            "vision_config": self.tower_config("clip_vision_model"),
            "vision_feature_layer": self.get("feature_layer", -1),
            "image_token_index": self.token_id(vocabulary, self._placeholder(vocabulary)),
            "image_seq_length": self.tokens_an_image(scale_factor=1),
        }

    def processor_files(self, vocabulary: Vocabulary) -> dict[str, Config]:
        return {
            "processor_config.json": {
                "processor_class": "LlavaProcessor",
                "image_token": self._placeholder(vocabulary),
                "patch_size": self.patch_size,
                "num_additional_image_tokens": 1,
                "vision_feature_select_strategy": "default",
            },
            "preprocessor_config.json": {
                "image_processor_type": "CLIPImageProcessor",
                "size": {"shortest_edge": self.image_size},
                "crop_size": {"height": self.image_size, "width": self.image_size},
                **self.pixel_statistics,
            },
        }

    def weight(self, tensor: GgufTensor) -> Weight:
        if tensor.name == "v.class_embd":
            return Weight(f"{_TOWER}.embeddings.class_embedding", (tensor,))
        return super().weight(tensor)

    def weights(self) -> list[Weight]:
        """The converter drops the tower's last norm. Nothing passes it, so any values can fill its place."""
        weights = super().weights()
        for kind in ("weight", "bias"):
            weights.append(Weight(f"{_TOWER}.post_layernorm.{kind}", (self.tensor(f"v.pre_ln.{kind}"),)))
        return weights
