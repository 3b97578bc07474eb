"""Chooses how a model's prompts are built."""

from despina.engine.config.settings import Settings
from despina.engine.inputs.media_prompt import MediaPromptBuilder
from despina.engine.inputs.prompt_builder import PromptBuilder
from despina.engine.models.family import Family
from despina.engine.models.media_family import AudioFamily, MediaFamily
from despina.engine.models.transcriber import transcriber_of
from despina.engine.transcription.prompts import TranscriptionPromptBuilder
from despina.engine.transcription.speech_prompts import SpeechPromptBuilder


def prompt_builder(family: Family, settings: Settings) -> PromptBuilder:
    """Return the builder for what `family` takes: speech to transcribe, media with text, or only text."""
    if isinstance(family, AudioFamily) and family.transcribes:
        return TranscriptionPromptBuilder(family, settings)
    if isinstance(family, MediaFamily) and transcriber_of(family):
        return SpeechPromptBuilder(family, settings)
    if isinstance(family, MediaFamily):
        return MediaPromptBuilder(family, settings)
    return PromptBuilder(family, settings)
