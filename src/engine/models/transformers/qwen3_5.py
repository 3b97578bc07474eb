"""Qwen3.5 or Qwen4: its language model in transformers' code, behind our Qwen3-VL tower."""

from dataclasses import replace

from despina.engine.models.native.qwen3_vl import QWEN3_TOWER_RENAMES, Qwen3VL
from despina.engine.models.transformers.family import HfFamily
from despina.engine.models.transformers.spec import HfSpec
from despina.engine.models.unread_keys import check_own_towers


class Qwen35(HfFamily, Qwen3VL):
    """It processes its media as Qwen3-VL does, and takes the same positions in time, height and width."""

    weight_renames = (*QWEN3_TOWER_RENAMES, (r"^(?!encoder\.)", "decoder.model."))
    replaced_tower = "model.visual"

    def decoder_spec(self) -> HfSpec:  # type: ignore[override]
        check_own_towers(self.config)
        return replace(super().decoder_spec(), has_mrope=True)
