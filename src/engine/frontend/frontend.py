"""Takes questions from any thread, and calls back with the pieces of their answers."""

import itertools
import os
import random
import re
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial

from despina.engine.config.checkpoint import Checkpoint
from despina.engine.config.settings import Settings
from despina.engine.executor.messages import Load
from despina.engine.executor.supervisor import Supervisor
from despina.engine.frontend.admission import AdmissionController
from despina.engine.frontend.embedding import Embedding
from despina.engine.frontend.output import OutputWriter
from despina.engine.frontend.parent_request import Choices
from despina.engine.frontend.request_state import Answer, OutputCallback, Wiring, Writer, answer_id_of
from despina.engine.inputs.input_processor import InputProcessor
from despina.engine.inputs.prompt import ChildPrompt, Parts, RawInput
from despina.engine.inputs.sampling_params import SamplingParams
from despina.engine.models.registry import load_family
from despina.engine.scheduler.request import EngineCoreOutputs, LogitsProcessors, NewToken, Request
from despina.errors import DespinaError, EngineUnavailable, InvalidRequest, LoadError, describe

_NUM_FETCHERS = 16
_LONG_TEXT = 1 << 16  # from here on, a text is treated as media are
_MEDIA_PART = re.compile(rb'"(image_url|input_audio)"')
_MEDIA_NICENESS = 10


def _yield_to_the_step_loop() -> None:
    os.nice(_MEDIA_NICENESS)  # on Linux, of this thread alone


class Frontend:
    def __init__(
        self,
        settings: Settings,
        device: str,
        supervisor: Supervisor,
        adapters: Mapping[str, str] | None = None,
        num_instances: int = 1,
        joins_tokens: bool = False,
    ) -> None:
        """With `joins_tokens`, the tokens that wait for a listener reach it as one piece."""
        self.supervisor, self._joins_tokens = supervisor, joins_tokens
        self.room = AdmissionController(settings)
        self._answers: dict[int, Answer] = {}  # the open ones
        self.media_seconds = 0.0
        self._ids = itertools.count()
        self._seeds = random.Random(settings.seed)
        try:
            self._load(settings, device, dict(adapters or {}), num_instances)
        except BaseException as error:
            self.supervisor.close()
            if isinstance(error, Exception) and not isinstance(error, DespinaError):
                raise LoadError(f"cannot load {settings.model}: {describe(error)}") from error
            raise
        # Apart, so that a short text waits neither for a large image nor for the network.
        num_decoders = max(2, len(os.sched_getaffinity(0)) // 2)
        self._workers = {
            "text": ThreadPoolExecutor(2, "despina-text"),
            "media": ThreadPoolExecutor(min(num_decoders, 8), "despina-media", _yield_to_the_step_loop),
            "urls": ThreadPoolExecutor(_NUM_FETCHERS, "despina-urls", _yield_to_the_step_loop),
        }

    def _load(self, settings: Settings, device: str, adapters: dict[str, str], num_instances: int) -> None:
        checkpoint = Checkpoint.open(settings)
        self._family = load_family(checkpoint)
        self._maker = maker = InputProcessor(self._family, settings, list(adapters))
        vocabulary = (maker.prompts.tokenizer.to_json(), maker.defaults.end_token_ids)
        load = Load(settings, checkpoint, device, adapters, num_instances, *vocabulary)
        self.core = self.supervisor.start(load, self._deliver, lambda: list(self._answers.values()))

    @property
    def is_healthy(self) -> bool:
        return self.supervisor.end_cause is None

    def submit(
        self, raw_input: RawInput, params: SamplingParams, callback: OutputCallback
    ) -> Callable[[], None]:
        """Returns at once, with what cancels the work. After that, the listener hears nothing more."""
        prompts = self._maker.prompts
        has_media = raw_input.images or raw_input.audio or _MEDIA_PART.search(raw_input.messages)
        sizes = [
            len(raw_input.text),
            len(raw_input.messages),
            *map(len, [*raw_input.images, *raw_input.audio]),
        ]
        return self._open(
            partial(prompts.build, raw_input, params, self.core.context_length),
            list(map(OutputWriter(prompts.tokenizer, params).for_choice, range(params.n))),
            params,
            callback,
            sum(sizes),
            workers="urls" if prompts.may_fetch(raw_input) else "media" if has_media else "text",
        )

    def embed(
        self, request_json: bytes, lora_name: str | None, callback: OutputCallback
    ) -> Callable[[], None]:
        """As `submit`. The one piece's text is the vector, as JSON."""
        if self._family.transcribes:
            raise InvalidRequest("this model transcribes speech, and makes no embeddings")
        embedding = Embedding(request_json, self._maker.embedding_size)
        parts = partial(embedding.parts, self._maker.prompts, self.core.context_length)
        params = SamplingParams(max_tokens=1, temperature=0, lora_name=lora_name)
        return self._open(parts, [embedding], params, callback, len(request_json), "text")

    def close(self) -> None:
        """Open requests get an error."""
        self.supervisor.close()
        for workers in self._workers.values():
            workers.shutdown(cancel_futures=True)

    def _open(
        self,
        new_parts: Callable[[], Parts],
        writers: list[Writer],
        params: SamplingParams,
        callback: OutputCallback,
        num_bytes: int,
        workers: str,
    ) -> Callable[[], None]:
        self._maker.check(params)
        if workers == "text":
            workers, num_bytes = ("media", num_bytes) if num_bytes >= _LONG_TEXT else ("text", 0)
        wiring = Wiring(
            self.supervisor.send,
            partial(self._run_on, workers),
            self._answers.pop,
            self.room,
            holds_pixels=workers != "text",
            joins_tokens=self._joins_tokens,
        )
        # Without prefix caching, a salt of their own still lets the choices share their prompt's blocks.
        salt = os.urandom(16) if len(writers) > 1 and not self.core.limits.prefix_caching else b""
        embeds = isinstance(writers[0], Embedding)
        rules_for = cache(partial(self._maker.logits_processors, params))  # once for all choices

        def make_request(index: int, spare_seed: int, request_id: int, part: ChildPrompt) -> Request:
            request = self._maker.request(request_id, part, params, self.core, spare_seed, index)
            processors = LogitsProcessors(part.filters) if part.is_probe else rules_for(part.filters)
            return replace(request, logits_processors=processors, embeds=embeds, cache_salt=salt)

        with self.supervisor.lock:
            if cause := self.supervisor.end_cause:
                raise EngineUnavailable(cause)
            ids = list(itertools.islice(self._ids, len(writers)))
            self.room.enter(ids[0], num_bytes)
            choices = Choices(callback, partial(self.room.leave, ids[0]))
            for index, (answer_id, writer) in enumerate(zip(ids, writers, strict=True)):
                if len(writers) == 1 or self._family.transcribes:
                    parts = new_parts()
                else:
                    parts = choices.following() if index else choices.leading(new_parts())
                maker = partial(make_request, index, self._seeds.getrandbits(63))
                answer = Answer(answer_id, parts, maker, writer, choices.hear, wiring, choices.lock)
                self._answers[answer_id] = answer
                choices.answers.append(answer)
            first = choices.answers[0]
        first.start()
        return choices.end

    def _run_on(self, workers: str, work: Callable[[], None]) -> None:
        def timed() -> None:
            start = time.thread_time()
            work()
            spent = time.thread_time() - start
            self.media_seconds += spent

        self._workers[workers].submit(work if workers == "text" else timed)

    def _deliver(self, steps: list[EngineCoreOutputs]) -> None:
        by_request: defaultdict[int, list[NewToken]] = defaultdict(list)
        for step in steps:
            for token in step.tokens:
                by_request[token.request_id].append(token)
        for request_id, tokens in by_request.items():
            if answer := self._answers.get(answer_id_of(request_id)):
                answer.take(request_id, tokens)
        for step in steps:
            for request_id, error in step.failures.items():
                if answer := self._answers.get(answer_id_of(request_id)):
                    answer.end(error)
