"""The thinker of Qwen3-Omni or Qwen2.5-Omni: the part that sees, hears and writes text."""

from typing import Any

import transformers

from despina.engine.models.transcriber import Transcriber, TranscriptForm, language_name
from despina.engine.models.transformers.audio import HfAudioFamily, HfVisionAudioFamily
from despina.engine.models.transformers.family import HfFamily


class _Thinker(HfFamily):
    """Takes the thinker for the whole model. transformers finds its weights in either kind of checkpoint."""

    def load_config(self) -> Any:
        config = super().load_config()
        thinker = getattr(config, "thinker_config", config)
        thinker.dtype = thinker.dtype or config.dtype
        thinker.return_dict = True
        return thinker

    @property
    def model_class(self) -> Any:
        prefix = type(self.config).__name__.removesuffix("Config")
        return getattr(transformers, f"{prefix}ForConditionalGeneration")


class _ThinkersEars(_Thinker, HfAudioFamily, Transcriber):
    def transcript_form(self, context: str, language: str | None, translates: bool) -> TranscriptForm:
        audio = f"{language_name(language)} audio" if language else "audio"
        if translates:
            return TranscriptForm(f"Translate the {audio} into English text.")
        return TranscriptForm(f"Transcribe the {audio} into text.")


class QwenOmni(_Thinker, HfVisionAudioFamily):
    """It takes images and clips. A video's positions would follow its seconds, in fractions that we lack."""

    audio_class = _ThinkersEars
    video = None
