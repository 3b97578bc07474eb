"""Qwen3-ASR, which only transcribes. It names the language first, unless its prompt has done so."""

from typing import Any

from despina.engine.models.transcriber import Transcriber, TranscriptForm
from despina.engine.models.transformers.audio import HfAudioFamily
from despina.errors import InvalidRequest, LoadError

_HEADER_END = "<asr_text>"


class Qwen3Asr(HfAudioFamily, Transcriber):
    """Qwen3-ASR. Its system message is context, and its chat template drops a user's text."""

    takes_context = True

    def load_config(self) -> Any:
        if "thinker_config" in self.checkpoint.read_config():  # for which transformers would take defaults
            raise LoadError(
                f"{self.checkpoint.name} is in the layout of Qwen's own package; "
                "use the checkpoint for transformers, whose name ends in -hf"
            )
        return super().load_config()

    def transcript_form(self, context: str, language: str | None, translates: bool) -> TranscriptForm:
        if translates:
            raise InvalidRequest("this model transcribes speech, and cannot translate it")
        if language is None:
            return TranscriptForm(system=context, header_end=_HEADER_END)
        return TranscriptForm(system=context, reply_start=f"language {_name_of(language)}{_HEADER_END}")


def _name_of(language: str) -> str:
    from transformers.models.qwen3_asr.processing_qwen3_asr import LANGUAGE_CODE_TO_NAME

    for code, name in LANGUAGE_CODE_TO_NAME.items():
        if language.lower() in (code, name.lower()):
            return name
    raise InvalidRequest(
        f"`language` {language!r:.50} is not one of this model's: {', '.join(LANGUAGE_CODE_TO_NAME)}"
    )
