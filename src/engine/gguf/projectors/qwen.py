"""The mmproj files of Qwen2-VL, Qwen2.5-VL, Qwen3-VL and Qwen3.5.

The files do not say how large an image may be or how a video is timed. Those values are the published ones.
"""

from abc import abstractmethod
from typing import ClassVar

import numpy as np

from despina.engine.gguf.file import GgufFile
from despina.engine.gguf.projectors.base import Config, Projector
from despina.engine.gguf.vocabulary import Vocabulary
from despina.engine.gguf.weight import Weight

_TOWER = "model.visual"
_FRAMES_A_PATCH = 2
_FIRST_FRAME = "v.patch_embd.weight"  # the converter cuts the patches' convolution into one for each frame
_SECOND_FRAME = "v.patch_embd.weight.1"
_NUM_AXES = 3  # of M-RoPE. The file lists a fourth section, which is empty
_TOKENS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}
_ATTENTION_NAMES = {
    "ln1": "norm1",
    "ln2": "norm2",
    "attn_qkv": "attn.qkv",
    "attn_out": "attn.proj",
    # Some files have that matrix in three parts, into which our family would cut it anyway.
    "attn_q": "attn.q_proj",
    "attn_k": "attn.k_proj",
    "attn_v": "attn.v_proj",
}
# For each text architecture: the model's type, and the start of its class's name.
_QWEN3_MODELS = {
    "qwen3vl": ("qwen3_vl", "Qwen3VL"),
    "qwen3vlmoe": ("qwen3_vl_moe", "Qwen3VLMoe"),
    "qwen35": ("qwen3_5", "Qwen3_5"),
    "qwen35moe": ("qwen3_5_moe", "Qwen3_5Moe"),
}


def _stack_frames(*frames: np.ndarray) -> np.ndarray:
    return np.stack(frames, axis=2)


class _Qwen(Projector):
    """A tower that takes an image at its own size, and gives its tokens positions in three axes."""

    layers_prefix = f"{_TOWER}.blocks"
    processor_class: ClassVar[str]
    video_processor_class: ClassVar[str] = "Qwen2VLVideoProcessor"
    # The least and the most tokens that the processors make of an image, and of a video.
    image_tokens: ClassVar[tuple[int, int]] = (4, 16384)
    video_tokens: ClassVar[tuple[int, int]] = (4, 16384)
    rope_entries: ClassVar[Config] = {}
    unused_tensors: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def model_names(self, model: GgufFile) -> tuple[str, str]:
        """Return the model's type, and the start of its class's name."""

    @abstractmethod
    def tower_config(self, model: GgufFile) -> Config:
        """Return the entries of `vision_config` that the generations do not share."""

    @property
    def _merge_size(self) -> int:
        return int(self.get("spatial_merge_size", 2))

    def config(self, model: GgufFile, text_config: Config, vocabulary: Vocabulary) -> Config:
        model_type, class_prefix = self.model_names(model)
        sections = model.require(f"{model.architecture}.rope.dimension_sections")
        rope = text_config["rope_parameters"] | self.rope_entries | {"mrope_section": sections[:_NUM_AXES]}
        config: Config = {
            "architectures": [f"{class_prefix}ForConditionalGeneration"],
            "model_type": model_type,
            "text_config": text_config | {"model_type": f"{model_type}_text", "rope_parameters": rope},
            "vision_config": {
                "depth": self.num_layers,
                "num_heads": self.num_heads,
                "hidden_act": self.activation,
                "patch_size": self.patch_size,
                "temporal_patch_size": _FRAMES_A_PATCH,
                "spatial_merge_size": self._merge_size,
                **self.tower_config(model),
            },
        }
        for key, token in _TOKENS.items():
            config[key] = self.token_id(vocabulary, token)
        return config

    def _size(self, tokens: tuple[int, int]) -> Config:
        """What these processors call edges are areas."""
        pixels_a_token = (self.patch_size * self._merge_size) ** 2
        least, most = tokens
        return {"shortest_edge": least * pixels_a_token, "longest_edge": most * pixels_a_token}

    def processor_files(self, vocabulary: Vocabulary) -> dict[str, Config]:
        shared = {
            "patch_size": self.patch_size,
            "temporal_patch_size": _FRAMES_A_PATCH,
            "merge_size": self._merge_size,
            **self.pixel_statistics,
        }
        published = self._size(self.image_tokens)
        image_size = {
            "shortest_edge": self.get("image_min_pixels", published["shortest_edge"]),
            "longest_edge": self.get("image_max_pixels", published["longest_edge"]),
        }
        return {
            "processor_config.json": {"processor_class": self.processor_class},
            "preprocessor_config.json": {
                "image_processor_type": "Qwen2VLImageProcessor",
                "size": image_size,
                **shared,
            },
            "video_preprocessor_config.json": {
                "video_processor_type": self.video_processor_class,
                "size": self._size(self.video_tokens),
                **shared,
            },
        }

    def weights(self) -> list[Weight]:
        frames = (self.tensor(_FIRST_FRAME), self.tensor(_SECOND_FRAME))
        weights = [Weight(f"{_TOWER}.patch_embed.proj.weight", frames, restore=_stack_frames)]
        for name, tensor in self.file.tensors.items():
            if tensor not in frames and name not in self.unused_tensors:
                weights.append(self.weight(tensor))
        return weights


class Qwen2VL(_Qwen):
    """Qwen2-VL, which has a plain MLP."""

    text_types = ("qwen2vl",)
    output_tensor = "mm.2.weight"
    processor_class = "Qwen2VLProcessor"
    unused_tensors = ("v.position_embd.weight",)  # early files have zeros there, as llama.cpp once needed
    layer_names: ClassVar = _ATTENTION_NAMES | {"ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"}
    other_names: ClassVar = {
        "v.post_ln": f"{_TOWER}.merger.ln_q",
        "mm.0": f"{_TOWER}.merger.mlp.0",
        "mm.2": f"{_TOWER}.merger.mlp.2",
    }

    def model_names(self, model: GgufFile) -> tuple[str, str]:
        return "qwen2_vl", "Qwen2VL"

    def tower_config(self, model: GgufFile) -> Config:
        mlp_ratio, rest = divmod(self.mlp_size, self.width)
        if rest:
            raise self.refusal(f"has an MLP of {self.mlp_size} in a tower of {self.width}")
        return {"embed_dim": self.width, "mlp_ratio": mlp_ratio, "hidden_size": self.output_size}


class Qwen25VL(Qwen2VL):
    """Qwen2.5-VL, in which all layers but each few attend within windows."""

    processor_class = "Qwen2_5_VLProcessor"
    layer_names: ClassVar = _ATTENTION_NAMES | {
        "ffn_gate": "mlp.gate_proj",
        "ffn_up": "mlp.up_proj",
        "ffn_down": "mlp.down_proj",
    }

    def model_names(self, model: GgufFile) -> tuple[str, str]:
        return "qwen2_5_vl", "Qwen2_5_VL"

    def tower_config(self, model: GgufFile) -> Config:
        period = self.require("n_wa_pattern")
        return {
            "hidden_size": self.width,
            "intermediate_size": self.mlp_size,
            "out_hidden_size": self.output_size,
            "fullatt_block_indexes": list(range(period - 1, self.num_layers, period)),
            "window_size": self.get("window_size", 112),
            "tokens_per_second": 2,
        }


class Qwen3VL(_Qwen):
    """Qwen3-VL, and Qwen3.5, which has its tower without the deep stack."""

    text_types = tuple(_QWEN3_MODELS)
    output_tensor = "mm.2.weight"
    processor_class = "Qwen3VLProcessor"
    video_processor_class = "Qwen3VLVideoProcessor"
    image_tokens = (64, 16384)
    video_tokens = (4, 24576)
    rope_entries: ClassVar = {"mrope_interleaved": True}
    layer_names: ClassVar = _ATTENTION_NAMES | {"ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2"}
    other_names: ClassVar = {
        "v.patch_embd": f"{_TOWER}.patch_embed.proj",
        "v.position_embd": f"{_TOWER}.pos_embed",
        "v.post_ln": f"{_TOWER}.merger.norm",
        "mm.0": f"{_TOWER}.merger.linear_fc1",
        "mm.2": f"{_TOWER}.merger.linear_fc2",
    }
    _MERGER_NAMES: ClassVar = {"norm": "norm", "fc1": "linear_fc1", "fc2": "linear_fc2"}

    @property
    def _deepstack_layers(self) -> list[int]:
        return np.flatnonzero(self.get("is_deepstack_layers", [])).tolist()

    def model_names(self, model: GgufFile) -> tuple[str, str]:
        return _QWEN3_MODELS[model.architecture]

    def tower_config(self, model: GgufFile) -> Config:
        layers = self._deepstack_layers
        num_expected = model.metadata.get(f"{model.architecture}.n_deepstack_layers", 0)
        if len(layers) != num_expected:
            raise self.refusal(f"has {len(layers)} deep-stack layers for a model that takes {num_expected}")
        return {
            "hidden_size": self.width,
            "intermediate_size": self.mlp_size,
            "out_hidden_size": self.output_size,
            "num_position_embeddings": self.tensor("v.position_embd.weight").shape[0],
            "deepstack_visual_indexes": layers,
        }

    def checkpoint_name(self, stem: str) -> str:
        """The file numbers a deep-stack merger by its layer, and the checkpoint by its place among them."""
        for index, layer in enumerate(self._deepstack_layers):
            part = stem.removeprefix(f"v.deepstack.{layer}.")
            if part in self._MERGER_NAMES:
                return f"{_TOWER}.deepstack_merger_list.{index}.{self._MERGER_NAMES[part]}"
        return super().checkpoint_name(stem)
