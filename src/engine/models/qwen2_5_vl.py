"""Qwen2.5-VL: Qwen2-VL with another tower, most of whose layers attend within windows."""

from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VisionTransformerPretrainedModel

from despina.engine.models.qwen2_vl import Qwen2VL


class Qwen25VL(Qwen2VL):
    tower_class = Qwen2_5_VisionTransformerPretrainedModel
