"""The engine as a library."""

import operator
import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from queue import SimpleQueue
from typing import Any, Self

import msgspec

from despina.engine.config.settings import parse_settings
from despina.engine.executor.core_client import EngineCoreClient, InprocClient, MPClient
from despina.engine.executor.supervisor import Supervisor
from despina.engine.frontend.frontend import Frontend
from despina.engine.inputs.raw_input import RawInput
from despina.engine.inputs.sampling_params import SamplingParams, parse_sampling_params
from despina.engine.outputs.joining import join_outputs
from despina.engine.outputs.output import Output
from despina.engine.retrieval import Retrieval
from despina.errors import DespinaError, InvalidRequest, describe_bad_json

Media = Sequence[bytes | str]
Messages = Sequence[Mapping[str, Any]] | str | bytes


def _encode_messages(messages: Messages | None) -> bytes:
    if messages is None:
        return b""
    if isinstance(messages, bytes):
        return messages
    try:
        if isinstance(messages, str):
            return messages.encode()
        return msgspec.json.encode(messages)
    except (msgspec.EncodeError, RecursionError, TypeError, UnicodeError) as error:
        raise InvalidRequest(f"`messages` cannot be written as JSON: {describe_bad_json(error)}") from error


def _media_items(name: str, items: Media) -> Media:
    is_single = isinstance(items, bytes | str)
    if is_single or not all(isinstance(item, bytes | str) for item in items):
        raise InvalidRequest(f"`{name}` must be a list, each item a file's bytes or its base64")
    return tuple(items)


def _token_ids(values: Sequence[int]) -> list[int]:
    try:
        return list(map(operator.index, values))
    except TypeError as error:
        raise InvalidRequest(f"`prompt_token_ids` must be a list of integers: {error}") from error


class Stream(Iterator[Output]):
    """An iterator over one request's output deltas. Creating it submits the request."""

    def __init__(self, engine: "Engine", raw_input: RawInput, params: SamplingParams) -> None:
        self._engine = engine  # keeps it alive: an unreferenced engine closes
        self._events: SimpleQueue[Output | DespinaError | None] = SimpleQueue()
        self._is_finished = False
        if params.n > 1:
            raise InvalidRequest("the library gives one output for each call, so `n` must be 1")
        cancel = engine._frontend.submit(raw_input, params, self._events.put)
        self._cancel_request = weakref.finalize(self, cancel)  # also runs if the stream is dropped

    def __next__(self) -> Output:
        if self._is_finished:
            raise StopIteration
        event = self._events.get()
        if isinstance(event, Output):
            self._is_finished = event.finish_reason is not None
            return event
        self._is_finished = True
        if event is None:  # it was cancelled
            raise StopIteration
        try:
            raise event
        finally:
            del event  # or it and this frame would hold each other, and so the caller's files

    def result(self) -> Output:
        """Wait for the request to finish, and join the unread deltas into one output."""
        try:
            deltas = list(self)
        finally:
            self.cancel()  # after Ctrl-C
        if not deltas:
            raise DespinaError("this stream was cancelled, or has been read to its end")
        return join_outputs(deltas)

    def cancel(self) -> None:
        self._cancel_request()
        self._events.put(None)


def _new_client(own_process: bool) -> EngineCoreClient:
    if own_process:
        return MPClient()
    # Imported here, since a frontend with a child process needs no model runner.
    from despina.engine.startup.engine_core import load_requested_core

    return InprocClient(load_requested_core)


class Engine(Retrieval):
    """One loaded model. Requests that are open at the same time, from any threads, share its batches.

    `settings` are the keys of `model.json`. With `own_process`, the engine core runs in a child process.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        device: str = "auto",
        own_process: bool = False,
        **settings: Any,
    ) -> None:
        parsed = parse_settings({"model": os.fspath(model), **settings})
        supervisor = Supervisor(_new_client(own_process or parsed.tensor_parallel_size > 1))
        supervisor.begin(parsed, device, adapters={}, num_instances=1)
        self._frontend = Frontend(supervisor)
        self._close = weakref.finalize(self, self._frontend.close)

    def stream(
        self,
        text: str = "",
        *,
        images: Media = (),
        audio: Media = (),
        videos: Media = (),
        messages: Messages | None = None,
        prompt_token_ids: Sequence[int] = (),
        **sampling: Any,
    ) -> Stream:
        """Start a request. A media item is a file's bytes, its base64 or a data URL.

        `messages` are OpenAI-style chat messages, or their JSON, in place of the text and the media.
        """
        if not isinstance(text, str):
            raise InvalidRequest(f"`text` must be a string, not {type(text).__name__}; is it `messages`?")
        raw_input = RawInput(
            text=text,
            images=_media_items("images", images),
            audio=_media_items("audio", audio),
            videos=_media_items("videos", videos),
            token_ids=_token_ids(prompt_token_ids),
            messages=_encode_messages(messages),
        )
        return Stream(self, raw_input, parse_sampling_params(sampling))

    def generate(
        self,
        text: str = "",
        *,
        images: Media = (),
        audio: Media = (),
        videos: Media = (),
        messages: Messages | None = None,
        **sampling: Any,
    ) -> Output:
        """Run a request to its end, and return its whole output. It takes the arguments of `stream`."""
        stream = self.stream(text, images=images, audio=audio, videos=videos, messages=messages, **sampling)
        return stream.result()

    def load_lora_adapter(
        self, lora_name: str, lora_path: str | os.PathLike[str], *, load_inplace: bool = False
    ) -> None:
        """Serve the adapter at `lora_path`, which must lie in `runtime_lora_dir`, as `lora_name`."""
        self._frontend.adapters.load(lora_name, os.fspath(lora_path), may_replace=load_inplace)

    def unload_lora_adapter(self, lora_name: str) -> None:
        """Stop serving `lora_name`. Its open requests run to their end."""
        self._frontend.adapters.unload(lora_name)

    def close(self) -> None:
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
