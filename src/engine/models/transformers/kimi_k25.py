"""Kimi K2.5 and its successors. Their files are written for remote code, and use its names."""

from functools import cached_property
from typing import Any

import transformers

from despina.engine.models.family import Family
from despina.engine.models.transformers.media import HfVisionFamily
from despina.errors import LoadError

# transformers' name for each of the remote code's keys.
_MODEL_KEYS = {"media_placeholder_token_id": "image_token_id"}
_TOWER_KEYS = {
    "init_pos_emb_height": "pos_emb_height",
    "init_pos_emb_time": "pos_emb_time",
    "init_pos_emb_width": "pos_emb_width",
    "vt_hidden_size": "hidden_size",
    "vt_intermediate_size": "intermediate_size",
    "vt_num_attention_heads": "num_attention_heads",
    "vt_num_hidden_layers": "num_hidden_layers",
}
_PROJECTOR_KEYS = {
    "mm_hidden_size": "projection_hidden_size",
    "projector_ln_eps": "projection_layer_norm_eps",
}
_PROCESSOR_KEYS = {
    "image_mean": "image_mean",
    "image_std": "image_std",
    "in_patch_limit": "max_patches",
    "merge_kernel_size": "merge_size",
    "patch_size": "patch_size",
}


class KimiK25(HfVisionFamily):
    """Kimi K2.5. It takes no video, for which its vocabulary lacks the token that transformers expects."""

    video = None

    def load_config(self) -> Any:
        config = super().load_config()
        tower = config.vision_config
        _copy_keys(config, config, _MODEL_KEYS)
        _copy_keys(tower, tower, _TOWER_KEYS)
        _copy_keys(tower, config, _PROJECTOR_KEYS)
        return config

    @cached_property
    def processor(self) -> Any:
        """It is put together here, since transformers would cut words by another rule than Kimi's."""
        tokenizer = Family.load_tokenizer(self)
        return transformers.Kimi_K25Processor(
            image_processor=self._image_processor(),
            tokenizer=tokenizer,
            video_processor=transformers.Kimi_K25VideoProcessor(),
            chat_template=tokenizer.chat_template,
        )

    def _image_processor(self) -> Any:
        values = (self.checkpoint.read_json("preprocessor_config.json") or {}).get("media_proc_cfg")
        if not values:  # transformers has saved it
            return transformers.Kimi_K25ImageProcessor.from_pretrained(self.checkpoint.folder)
        if values.get("fixed_output_tokens"):
            raise LoadError("the processor's `fixed_output_tokens` is set, and only its remote code has that")
        options = {ours: values[theirs] for theirs, ours in _PROCESSOR_KEYS.items() if theirs in values}
        longest_side = values.get("patch_limit_on_one_side")
        if longest_side:
            options["size"] = {"max_height": longest_side, "max_width": longest_side}
        return transformers.Kimi_K25ImageProcessor(**options)


def _copy_keys(source: Any, target: Any, names: dict[str, str]) -> None:
    for theirs, ours in names.items():
        if hasattr(source, theirs):
            setattr(target, ours, getattr(source, theirs))
