"""Tiny language models that hear, saved as their makers publish them, and what transformers makes of them."""

import base64
import io
import json
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
import transformers as hf
from torch import nn
from transformers import audio_utils

from tests.support.checkpoints import DECODER, decoder_config
from tests.support.document_models import AREAS, ROPE
from tests.support.mistral_format import SPECIALS, write_tekken
from tests.support.oracle import Oracle
from tests.support.sound import RATE, samples_of, wav_of
from tests.support.tokenizers import byte_level

WIDTH = DECODER["hidden_size"]
_MELS = 16
_QWEN_TOWER = {"d_model": 32, "encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 48}
_QWEN_TOWER |= {"num_mel_bins": _MELS, "downsample_hidden_size": 8, "output_dim": WIDTH}
_QWEN_AUDIO = {
    "audio_bos_token": "<|audio_start|>",
    "audio_token": "<|audio_pad|>",
    "audio_eos_token": "<|audio_end|>",
}
_QWEN_VISION = {
    "vision_bos_token": "<|vision_start|>",
    "image_token": "<|image_pad|>",
    "vision_eos_token": "<|vision_end|>",
}
_QWEN_CLIP = "".join(_QWEN_AUDIO.values())
_ANSWER = "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"


@contextmanager
def standing_in_for_sound_packages():
    """Let transformers and mistral-common work without torchaudio and soundfile, which we do not install."""
    from mistral_common.tokens.tokenizers.audio import Audio
    from transformers.models.granite_speech import feature_extraction_granite_speech as granite

    torchaudio = SimpleNamespace(transforms=SimpleNamespace(MelSpectrogram=_MelSpectrogram))
    audio_methods = {
        "_check_valid": lambda _: None,
        "from_bytes": lambda data, **_: Audio(samples_of(data), RATE, "wav"),
        "from_base64": lambda text, **_: Audio.from_bytes(base64.b64decode(text.rpartition(",")[2])),
        "to_base64": _as_base64,
    }
    with (
        patch.multiple(granite, create=True, torchaudio=torchaudio, requires_backends=lambda *_: None),
        patch.multiple(Audio, **audio_methods),
    ):
        yield


def _as_base64(audio, *_):
    return base64.b64encode(wav_of(audio.audio_array)).decode()


class _MelSpectrogram(nn.Module):
    """torchaudio's transform at its defaults, by the NumPy functions that transformers has for that."""

    def __init__(self, sample_rate, n_fft, win_length, hop_length, n_mels):
        super().__init__()
        self.of_clip = partial(
            audio_utils.spectrogram,
            window=audio_utils.window_function(win_length, "hann", frame_length=n_fft),
            frame_length=n_fft,
            hop_length=hop_length,
            power=2.0,
            mel_filters=audio_utils.mel_filter_bank(n_fft // 2 + 1, n_mels, 0, sample_rate // 2, sample_rate),
        )

    def forward(self, clips):
        return torch.from_numpy(np.stack([self.of_clip(clip.numpy()) for clip in clips]))


class _VoxtralFiles:
    """Voxtral has a tekken.json and the config of its feature extractor, and no other file of a processor."""

    def save_pretrained(self, folder):
        file = write_tekken(folder)
        content = json.loads(file.read_text())
        specials = [*SPECIALS, "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"]
        specials += [f"<SPECIAL_{rank}>" for rank in range(20, 24)]
        specials += ["[AUDIO]", "[BEGIN_AUDIO]", "[TRANSCRIBE]"]
        content["special_tokens"] = [
            {"rank": rank, "token_str": token, "is_control": True} for rank, token in enumerate(specials)
        ]
        sizes = {"default_num_special_tokens": 27, "default_vocab_size": len(content["vocab"]) + 27}
        content["config"] |= sizes | {"version": "v7"}
        del content["multimodal"]
        mels = {"num_mel_bins": _MELS, "hop_length": 160, "window_size": 400}
        content["audio"] = {"sampling_rate": RATE, "frame_rate": 12.5, "chunk_length_s": 2.0}
        content["audio"]["audio_encoding_config"] = mels
        file.write_text(json.dumps(content))
        hf.WhisperFeatureExtractor(feature_size=_MELS, chunk_length=2).save_pretrained(folder)


def voxtral():
    """Its window is 2 s."""
    tower = {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = hf.VoxtralConfig(
        audio_config=tower | {"num_mel_bins": _MELS, "max_source_positions": 100},
        text_config=hf.LlamaConfig(**DECODER, vocab_size=288, head_dim=16),
        audio_token_id=24,
    )
    return hf.VoxtralForConditionalGeneration(config), _VoxtralFiles()


def granite_speech():
    """Its chat template takes only strings."""
    tokenizer = byte_level(["<|start_of_role|>", "<|end_of_role|>", "<|audio|>"], adds_bos=False)
    tokenizer.chat_template = (
        "{% for message in messages %}"
        "{{ '<|start_of_role|>' + message['role'] + '<|end_of_role|>' + message['content'] + eos_token }}"
        "{% endfor %}<|start_of_role|>assistant<|end_of_role|>"
    )
    with standing_in_for_sound_packages():
        processor = hf.GraniteSpeechProcessor(hf.GraniteSpeechFeatureExtractor(), tokenizer)
    processor.chat_template = tokenizer.chat_template
    scales = {"embedding_multiplier": 2.0, "logits_scaling": 0.5, "attention_multiplier": 0.3}
    projector = {"hidden_size": 32, "encoder_hidden_size": 32, "intermediate_size": 48}
    projector |= {"num_hidden_layers": 1, "num_attention_heads": 2, "cross_attention_frequency": 1}
    config = hf.GraniteSpeechConfig(
        text_config=decoder_config(hf.GraniteConfig, tokenizer, **scales),
        encoder_config={"num_layers": 2, "hidden_dim": 32, "num_heads": 2, "context_size": 20},
        projector_config=projector,
        audio_token_index=tokenizer.convert_tokens_to_ids("<|audio|>"),
        has_lora_adapter=False,
    )
    return hf.GraniteSpeechForConditionalGeneration(config), processor


def _qwen_tokenizer(**named):
    specials = ["<|im_start|>", *named.values()]
    return byte_level(specials, eos="<|im_end|>", adds_bos=False, extra_special_tokens=named)


def qwen3_asr():
    """Like the published template, its own always writes a system message, and never a user's text."""
    tokenizer = _qwen_tokenizer(**_QWEN_AUDIO)
    tokenizer.add_tokens(["<asr_text>"])
    template = (
        "{% macro text(content) %}{{ content if content is string else content[0]['text'] }}{% endmacro %}"
        "<|im_start|>system\n{% if messages[0].role == 'system' %}{{ text(messages[0].content) }}{% endif %}"
        "<|im_end|>\n<|im_start|>user\n{% for message in messages if message.content is not string %}"
        "{% for part in message.content if part.type == 'audio' %}" + _QWEN_CLIP + "{% endfor %}{% endfor %}"
        "<|im_end|>\n{% if messages[-1].role == 'assistant' %}"
        "<|im_start|>assistant\n{{ text(messages[-1].content) }}<|im_end|>{% endif %}" + _ANSWER
    )
    processor = hf.Qwen3ASRProcessor(hf.Qwen3ASRFeatureExtractor(feature_size=_MELS), tokenizer, template)
    config = hf.Qwen3ASRConfig(
        audio_config=_QWEN_TOWER,
        text_config=decoder_config(hf.Qwen3Config, tokenizer, head_dim=16),
        audio_token_id=processor.audio_token_id,
        pad_token_id=tokenizer.pad_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    return hf.Qwen3ASRForConditionalGeneration(config), processor


def qwen3_omni_moe():
    """The whole model, with a layer in place of its talker."""
    tokenizer = _qwen_tokenizer(**_QWEN_AUDIO, **_QWEN_VISION, video_token="<|video_pad|>")
    template = (
        "{% for message in messages %}<|im_start|>{{ message.role }}\n{% for part in message.content %}"
        "{% if part.type == 'image' %}" + "".join(_QWEN_VISION.values()) + ""
        "{% elif part.type == 'audio' %}" + _QWEN_CLIP + "{% else %}{{ part.text }}{% endif %}"
        "{% endfor %}<|im_end|>\n{% endfor %}" + _ANSWER
    )
    processor = hf.Qwen3OmniMoeProcessor(
        hf.Qwen2VLImageProcessor(size=AREAS, patch_size=8),
        hf.Qwen2VLVideoProcessor(size=AREAS, patch_size=8),
        hf.WhisperFeatureExtractor(feature_size=_MELS),
        tokenizer,
        template,
    )
    text = {"head_dim": 16, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    text["rope_parameters"] = ROPE | {"mrope_section": [4, 2, 2]}
    tower = {"depth": 2, "num_heads": 2, "hidden_size": 32, "intermediate_size": 48, "patch_size": 8}
    tower |= {"out_hidden_size": WIDTH, "num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]}
    ids = {
        f"{name}_token_id": tokenizer.convert_tokens_to_ids(f"<|{name}|>")
        for name in ("audio_start", "vision_start")
    }
    ids |= {
        f"{name}_token_id": getattr(processor, f"{name}_token_id") for name in ("audio", "image", "video")
    }
    thinker = hf.Qwen3OmniMoeThinkerConfig(
        audio_config=_QWEN_TOWER,
        vision_config=tower,
        text_config=decoder_config(hf.Qwen3OmniMoeTextConfig, tokenizer, **text),
        **ids,
    )
    config = hf.Qwen3OmniMoeConfig(thinker_config=thinker, enable_audio_output=False)
    model = hf.Qwen3OmniMoeForConditionalGeneration(config)
    model.talker = nn.ModuleDict({"model": nn.ModuleDict({"layers": nn.ModuleList([nn.Linear(4, 4)])})})
    model.get_output_embeddings = model.thinker.get_output_embeddings
    return model, processor


SPEECH_MODELS = {make.__name__: make for make in (voxtral, granite_speech, qwen3_asr, qwen3_omni_moe)}


class SpeechOracle(Oracle):
    """Asks each model as its card does. A case with clips and no question is a request for a transcript."""

    def __init__(self, source):
        with standing_in_for_sound_packages():
            super().__init__(source)

    def load_processor(self, source, config):
        if self.kind != "voxtral":
            return hf.AutoProcessor.from_pretrained(source)
        features = hf.WhisperFeatureExtractor.from_pretrained(source)
        return hf.VoxtralProcessor(features, hf.MistralCommonBackend.from_pretrained(source))

    def inputs(self, case):
        with standing_in_for_sound_packages():
            if self.kind == "voxtral" and case.audio:
                return self._voxtral_inputs(case)
            if self.kind == "qwen3_asr" and case.audio:
                clip = samples_of(case.audio[0])
                return self.processor.apply_transcription_request(clip, case.language, case.text or None)
            if self.kind == "granite_speech" and case.audio:
                message = {"role": "user", "content": "<|audio|>" * len(case.audio) + case.text}
                text = self.processor.apply_chat_template([message], add_generation_prompt=True)
                return self.processor(text, [samples_of(clip) for clip in case.audio], return_tensors="pt")
            return super().inputs(case)

    def _voxtral_inputs(self, case):
        features = self.processor.feature_extractor
        sizes = {"pad_to_multiple_of": features.n_samples, "max_source_positions": features.nb_max_frames}
        window = {"audio_kwargs": sizes}
        if case.text:
            content = [{"type": "audio", "base64": base64.b64encode(clip).decode()} for clip in case.audio]
            message = {"role": "user", "content": [*content, {"type": "text", "text": case.text}]}
            return self.processor.apply_chat_template([message], processor_kwargs=window)
        with patch(f"{hf.VoxtralProcessor.__module__}.load_audio_as", return_value=io.BytesIO(case.audio[0])):
            return self.processor.apply_transcription_request("clip", "voxtral", case.language, **window)
