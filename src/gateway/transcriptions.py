"""/v1/audio/transcriptions and /v1/audio/translations."""

import html
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from typing import Any

from despina.gateway.calls import CallGroup
from despina.gateway.deltas import Delta, Usage
from despina.gateway.errors import ApiError
from despina.gateway.fields import Fields
from despina.gateway.lacking import Lacking

_Json = dict[str, Any]
_Reply = _Json | str | AsyncIterator[_Json]
_PLAIN_FORMATS = ("json", "text")
_TIMED_FORMATS = ("verbose_json", "srt", "vtt")
_MEASURES = ("start", "end", "text", "temperature", "avg_logprob", "compression_ratio", "no_speech_prob")
_LACKING = {
    "logprobs": Lacking([], "read `avg_logprob` in the `response_format` verbose_json"),
    "n": Lacking([1], "send one request for each transcript"),
    "prompt_logprobs": Lacking([]),
    "stream_continuous_usage_stats": Lacking([False], "the last event has the usage"),
    "stream_include_usage": Lacking([False, True]),  # the last event always has it
}


async def _events(deltas: AsyncIterator[Delta]) -> AsyncIterator[_Json]:
    texts: list[str] = []
    usage = Usage()
    async for delta in deltas:
        usage.add(delta)
        text = delta.text
        if not texts:
            text = text.lstrip()  # OpenAI's transcripts start with a word
        if text:
            texts.append(text)
            yield {"type": "transcript.text.delta", "delta": text}
    counts = {"type": "tokens", **usage.as_json("input_tokens", "output_tokens")}
    yield {"type": "transcript.text.done", "text": "".join(texts), "usage": counts}


def _clock(seconds: float, separator: str) -> str:
    whole_seconds, milliseconds = divmod(round(seconds * 1000), 1000)
    whole_minutes, second = divmod(whole_seconds, 60)
    hour, minute = divmod(whole_minutes, 60)
    return f"{hour:02}:{minute:02}:{second:02}{separator}{milliseconds:03}"


def subtitles(segments: Sequence[_Json], is_vtt: bool) -> str:
    """Write SubRip or WebVTT. A cue's text is one line, and can pass neither for a time nor for markup."""
    cues = ["WEBVTT\n\n"] if is_vtt else []
    separator = "." if is_vtt else ","
    for number, segment in enumerate(segments, 1):
        start = _clock(segment["start"], separator)
        end = _clock(segment["end"], separator)
        times = f"{start} --> {end}"
        text = " ".join(segment["text"].split())
        if is_vtt:
            cues.append(f"{times}\n{html.escape(text, quote=False)}\n\n")
        else:  # SubRip has no escapes, so an invisible character breaks such marks up
            text = text.replace("-->", "--\N{WORD JOINER}>").replace("<", "<\N{WORD JOINER}")
            cues.append(f"{number}\n{times}\n{text}\n\n")
    return "".join(cues)


def _main_language(segments: Sequence[_Json]) -> str:
    seconds: Counter[str] = Counter()
    for segment in segments:
        seconds[segment["language"] or ""] += segment["end"] - segment["start"]
    return max(seconds, key=seconds.__getitem__, default="")


def _verbose_segment(index: int, segment: _Json) -> _Json:
    head = {"id": index, "seek": round(100 * segment["start"]), "tokens": segment["token_ids"]}
    return head | {name: segment[name] for name in _MEASURES}


def _verbose(delta: Delta, segments: Sequence[_Json], task: str) -> _Json:
    seconds = round(delta.audio_seconds, 3)
    return {
        "task": task,
        "language": "english" if task == "translate" else _main_language(segments),
        "duration": seconds,
        "text": delta.text.lstrip(),
        "segments": [_verbose_segment(index, segment) for index, segment in enumerate(segments)],
        "usage": {"type": "duration", "seconds": seconds},
    }


def _response_format(fields: Fields, streams: bool) -> str:
    formats = _PLAIN_FORMATS if streams else _PLAIN_FORMATS + _TIMED_FORMATS
    shape = fields.take("response_format", str, "json")
    if shape not in formats:
        message = f"`response_format` {shape:.50} is not supported"
        if streams:
            message += " with `stream`"
        raise ApiError(
            400, f"{message}; use {', '.join(formats)}", "response_format", "unsupported_parameter"
        )
    name = "timestamp_granularities"
    if fields.peek(name) and shape not in _TIMED_FORMATS:
        raise ApiError(400, f"`{name}` needs the `response_format` verbose_json", name)
    if fields.take(name, list[str] | str, "segment") not in ("segment", ["segment"]):
        raise ApiError(
            400, f'`{name}` is not supported, except as ["segment"]', name, "unsupported_parameter"
        )
    return shape


async def transcribe(fields: Fields, calls: CallGroup, task: str | None = None) -> _Reply:
    """Serve /v1/audio/transcriptions."""
    if "file" not in fields.files:
        raise ApiError(400, "`file` is required, as an uploaded file", "file")
    streams = fields.take("stream", bool, default=False)
    shape = _response_format(fields, streams)
    fields.refuse_each(_LACKING)
    task = task or fields.take("task", str, None)
    target_languages = ["en"] if task == "translate" else []
    fields.refuse("to_language", target_languages, "/v1/audio/translations translates into English")
    max_tokens = fields.take("max_completion_tokens", int, None)
    context = fields.take("prompt", str, "")
    inputs = {"audio": fields.files["file"], "text_input": context.encode()}
    text_is_context = bool(context) or None
    parameters = fields.sampling_parameters(task=task, max_tokens=max_tokens, text_is_context=text_is_context)
    inputs |= {"stream": streams, "sampling_parameters": parameters}
    deltas = calls.infer(fields.model, [inputs])
    if streams:
        return _events(deltas)
    if shape in _PLAIN_FORMATS:
        *_, done = [event async for event in _events(deltas)]
        if shape == "text":
            return done["text"] + "\n"
        return {"text": done["text"], "usage": done["usage"]}
    (delta,) = [delta async for delta in deltas]
    if delta.segments is None or (delta.text.strip() and not delta.segments):
        message = f"`response_format` {shape} needs Whisper, with the output `segments` in config.pbtxt"
        raise ApiError(400, message, "response_format", "unsupported_parameter")
    if shape == "verbose_json":
        return _verbose(delta, delta.segments, task or "transcribe")
    return subtitles(delta.segments, is_vtt=shape == "vtt")


async def translate(fields: Fields, calls: CallGroup) -> _Reply:
    """Serve /v1/audio/translations."""
    return await transcribe(fields, calls, "translate")
