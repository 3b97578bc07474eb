"""Voxtral. Its processor takes only whole conversations, which it hands to mistral-common."""

from functools import cached_property

import numpy as np
from torch import Tensor
from transformers import WhisperFeatureExtractor

from despina.engine.models.transcriber import Transcriber, TranscriptForm, language_code
from despina.engine.models.transformers.audio import PartwiseAudioFamily, ProcessorParts
from despina.engine.tokenization.tekken import load_tekken
from despina.engine.tokenization.tokenizer import Tokenizer
from despina.errors import LoadError

_AUDIO = "[AUDIO]"
_BEGIN_AUDIO = "[BEGIN_AUDIO]"
_MAX_CLIP_SECONDS = 600  # the tower encodes a clip in one go, and a GPU sets memory aside for the longest


class Voxtral(PartwiseAudioFamily, Transcriber):
    """Voxtral. A clip is padded to whole windows of Whisper's, and each gives as many tokens."""

    @cached_property
    def processor(self) -> ProcessorParts:
        folder = self.checkpoint.folder
        if not (folder / "tekken.json").is_file():
            raise FileNotFoundError(f"{self.checkpoint.name} lacks tekken.json")
        tokenizer = load_tekken(folder)
        if not tokenizer.chat_template:
            raise LoadError("Voxtral needs Despina's `mistral` extra: pip install -U mistral-common")
        # mistral-common's template knows a clip by OpenAI's name for it, and we give it transformers'.
        template = tokenizer.chat_template.replace("'input_audio'", "'input_audio', 'audio'")
        features = WhisperFeatureExtractor.from_pretrained(folder)
        return ProcessorParts(features, tokenizer, _AUDIO, template)

    @property
    def max_samples(self) -> int:
        return _MAX_CLIP_SECONDS * self.sample_rate

    def tokenize(self, text: str, tokenizer: Tokenizer) -> list[int]:
        """A clip's tokens bring their mark along, so a text that has it too must not give a second."""
        return super().tokenize(text.replace(_BEGIN_AUDIO + _AUDIO, _AUDIO), tokenizer)

    def clip_inputs(self, clip: np.ndarray) -> tuple[str, dict[str, Tensor]]:
        extractor = self.processor.feature_extractor
        output = extractor(
            clip,
            sampling_rate=self.sample_rate,
            padding=True,
            truncation=False,
            pad_to_multiple_of=extractor.n_samples,
            return_tensors="pt",
        )
        (features,) = output["input_features"]
        windows = features.unflatten(1, (-1, extractor.nb_max_frames)).transpose(0, 1)
        tower = self.config.audio_config
        rows_per_token = tower.intermediate_size // tower.hidden_size
        num_tokens = len(windows) * tower.max_source_positions // rows_per_token
        return _BEGIN_AUDIO + _AUDIO * num_tokens, {"input_features": windows.contiguous()}

    def transcript_form(self, context: str, language: str | None, translates: bool) -> TranscriptForm:
        if translates:
            return TranscriptForm("Translate this audio into English.")
        hint = f"lang:{language_code(language)}" if language else ""
        return TranscriptForm(reply_start=f"{hint}[TRANSCRIBE]")
