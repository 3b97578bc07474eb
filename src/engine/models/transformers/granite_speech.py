"""Granite Speech. We compute its features ourselves, since its processor needs torchaudio for them."""

import math
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from transformers import AutoTokenizer, FeatureExtractionMixin
from transformers.audio_utils import mel_filter_bank

from despina.engine.models.family import LOADING_OPTIONS
from despina.engine.models.transcriber import Transcriber, TranscriptForm, language_code
from despina.engine.models.transformers.audio import PartwiseAudioFamily, ProcessorParts

_AUDIO = "<|audio|>"
_LEAST_POWER = 1e-10
_DECADES = 8.0  # of power that are kept, under the clip's peak
_MAX_CLIP_SECONDS = 600  # the tower encodes a clip in one go, and a GPU sets memory aside for the longest


@dataclass(frozen=True)
class _LogMels:
    """The feature extractor, with the names and the defaults of its config."""

    sampling_rate: int = 16000
    n_fft: int = 512
    win_length: int = 400
    hop_length: int = 160
    n_mels: int = 80

    def __call__(self, clip: np.ndarray) -> Tensor:
        """Return [rows, 2 * n_mels]: each row has two frames."""
        window = torch.hann_window(self.win_length)
        spectra = torch.stft(
            torch.tensor(clip), self.n_fft, self.hop_length, self.win_length, window, return_complex=True
        )
        powers = spectra.abs().square().T @ self._filters
        levels = powers.clamp(min=_LEAST_POWER).log10()
        levels = levels.clamp(min=levels.max() - _DECADES) / 4 + 1
        num_rows = len(levels) // 2
        return levels[: 2 * num_rows].reshape(num_rows, 2 * self.n_mels)

    @cached_property
    def _filters(self) -> Tensor:
        filters = mel_filter_bank(
            num_frequency_bins=self.n_fft // 2 + 1,
            num_mel_filters=self.n_mels,
            min_frequency=0,
            max_frequency=self.sampling_rate // 2,
            sampling_rate=self.sampling_rate,
        )
        return torch.from_numpy(filters).float()


class GraniteSpeech(PartwiseAudioFamily, Transcriber):
    """Granite Speech. Up to version 3.3, it hears only through a LoRA adapter that comes with it."""

    @cached_property
    def processor(self) -> ProcessorParts:
        folder = self.checkpoint.folder
        values, _ = FeatureExtractionMixin.get_feature_extractor_dict(folder)
        names = [field.name for field in fields(_LogMels)]
        features = _LogMels(**{name: values[name] for name in names if name in values})
        tokenizer = AutoTokenizer.from_pretrained(folder, **LOADING_OPTIONS)
        placeholder = getattr(tokenizer, "audio_token", _AUDIO)
        return ProcessorParts(features, tokenizer, placeholder, tokenizer.chat_template)

    @property
    def needs_adapter(self) -> bool:
        return bool(self.config.has_lora_adapter)

    @property
    def max_samples(self) -> int:
        return _MAX_CLIP_SECONDS * self.sample_rate

    def clip_inputs(self, clip: np.ndarray) -> tuple[str, dict[str, Tensor]]:
        rows = self.processor.feature_extractor(clip)
        num_windows = math.ceil(len(rows) / self.config.window_size)
        tokens_per_window = self.config.window_size // self.config.downsample_rate
        return self.placeholder * num_windows * tokens_per_window, {"input_features": rows[None]}

    def transcript_form(self, context: str, language: str | None, translates: bool) -> TranscriptForm:
        """It finds the language by itself, and has no way to be told."""
        if language:
            language_code(language)  # which refuses an unknown one
        if translates:
            return TranscriptForm("translate the speech to English.")
        return TranscriptForm("can you transcribe the speech into a written format?")
