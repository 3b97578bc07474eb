"""How a language model that hears is asked for a transcript. Whisper has prompts of its own."""

from abc import abstractmethod
from typing import ClassVar, NamedTuple

from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from despina.engine.models.family import Family
from despina.engine.models.media_family import AudioFamily, MediaFamily
from despina.errors import InvalidRequest


class TranscriptForm(NamedTuple):
    """The texts around a clip in a conversation of one turn, whose answer is the clip's transcript."""

    instruction: str = ""  # after the clip
    system: str = ""
    reply_start: str = ""  # after all that the chat template writes
    header_end: str | None = None  # the token that ends what the model writes ahead of the transcript


class Transcriber(AudioFamily):
    """The audio part of a language model that was trained to transcribe."""

    takes_context: ClassVar[bool] = False  # a text beside a clip has names and spellings, and is no question

    @abstractmethod
    def transcript_form(self, context: str, language: str | None, translates: bool) -> TranscriptForm:
        """Return how to ask for the speech in `language`, as it is or in English. Raise if it cannot be."""


def transcriber_of(family: Family) -> Transcriber | None:
    """Return the part of `family` that transcribes, if it has one."""
    if not isinstance(family, MediaFamily):
        return None
    part = family.modalities.get("audio")
    return part if isinstance(part, Transcriber) else None


def language_code(language: str) -> str:
    """Return the code for `language`, which is a code or an English name."""
    code = TO_LANGUAGE_CODE.get(language.lower(), language.lower())
    if code not in LANGUAGES:
        raise InvalidRequest(f"`language` {language!r:.50} is not known; give a code, such as en, or a name")
    return code


def language_name(language: str) -> str:
    """Return the English name for `language`, which is a code or such a name."""
    return LANGUAGES[language_code(language)].title()
