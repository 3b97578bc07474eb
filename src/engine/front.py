"""Takes questions from any thread, and calls back with the pieces of their answers."""

import itertools
import logging
import random
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from despina.engine.checkpoint import Checkpoint
from despina.engine.core.request import Prompt, Request, StepOutput
from despina.engine.link import Link, ProcessLink, ThreadLink
from despina.engine.messages import Abort, Ended, Load, Log, Ready
from despina.engine.models.registry import load_family
from despina.engine.output import AnswerWriter, Output
from despina.engine.prompt import Question, prompt_builder
from despina.engine.sampling_params import GenerationDefaults, SamplingParams
from despina.engine.settings import Settings
from despina.errors import DespinaError, EngineError, EngineUnavailable, InvalidRequest, LoadError, describe

logger = logging.getLogger(__name__)

_NUM_WORKERS = 2
_RAW_PROMPT_MAX_TOKENS = 16  # vLLM's default

# Called on the engine's threads, so it must be quick. An error, or a piece with a finish reason, is the last.
Listener = Callable[[Output | DespinaError], None]


@dataclass
class _Open:
    listener: Listener
    writer: AnswerWriter | None = None  # once the prompt is built


class Front:
    def __init__(self, settings: Settings, device: str, own_process: bool) -> None:
        self._open: dict[int, _Open] = {}  # whoever removes a request from here tells it of its end
        self._lock = threading.Lock()  # so that no request opens after the engine has ended
        self._end_cause: str | None = None
        self._ids = itertools.count()
        self._seeds = random.Random(settings.seed)
        self._link: Link = ProcessLink() if own_process else ThreadLink()
        try:
            self._load(settings, device)
        except BaseException as error:
            self._link.close()
            if isinstance(error, Exception) and not isinstance(error, DespinaError):
                raise LoadError(f"cannot load {settings.model}: {describe(error)}") from error
            raise
        self._workers = ThreadPoolExecutor(_NUM_WORKERS, thread_name_prefix="despina-prompt")
        self._reader = threading.Thread(target=self._read, name="despina-output", daemon=True)
        self._reader.start()

    def _load(self, settings: Settings, device: str) -> None:
        checkpoint = Checkpoint.open(settings)
        family = load_family(checkpoint)
        self._vocab_size = family.decoder_spec().vocab_size
        self._prompts = prompt_builder(family, settings)
        self._defaults = GenerationDefaults(family, settings, self._prompts.tokenizer.eos_id)
        self._link.send(Load(settings, checkpoint, device))
        message = self._receive()
        if not isinstance(message, Ready):
            raise LoadError(message.cause if isinstance(message, Ended) else "the engine did not start")
        self._context_length, self._limits = message

    @property
    def is_healthy(self) -> bool:
        return self._end_cause is None

    def submit(self, question: Question, params: SamplingParams, listener: Listener) -> int:
        """Returns at once, with an id for `cancel`."""
        with self._lock:
            if self._end_cause is not None:
                raise EngineUnavailable(self._end_cause)
            request_id = next(self._ids)
            self._open[request_id] = _Open(listener)
            self._workers.submit(self._start, request_id, question, params, self._seeds.getrandbits(63))
        return request_id

    def cancel(self, request_id: int) -> None:
        """Stop the work. The listener gets no end, though a piece that is on its way may still arrive."""
        if self._open.pop(request_id, None):
            self._link.send(Abort(request_id))

    def close(self) -> None:
        """Open requests get an error."""
        self._end("the engine was closed")
        self._link.close()
        self._workers.shutdown(cancel_futures=True)
        self._reader.join()

    def _start(self, request_id: int, question: Question, params: SamplingParams, spare_seed: int) -> None:
        if (entry := self._open.get(request_id)) is None:
            return
        try:
            request = self._request(request_id, question, params, spare_seed)
            entry.writer = AnswerWriter(self._prompts.tokenizer, request, params)
            self._link.send(request)
        except Exception as error:
            self._fail(request_id, error)
        if request_id not in self._open:  # cancelled meanwhile, and that Abort may have overtaken it
            self._link.send(Abort(request_id))

    def _request(
        self, request_id: int, question: Question, params: SamplingParams, spare_seed: int
    ) -> Request:
        if (largest := max(params.stop_token_ids, default=0)) >= self._vocab_size:
            raise InvalidRequest(
                f"`stop_token_ids` holds {largest}, outside the vocabulary of {self._vocab_size}"
            )
        built = self._prompts.build(question, params.mm_processor_kwargs, self._context_length)
        room = self._room_after(built.prompt)
        max_tokens = (
            params.max_tokens
            or self._defaults.max_tokens
            or (_RAW_PROMPT_MAX_TOKENS if built.as_sent else room)
        )
        stop_ids = frozenset(params.stop_token_ids).union(
            () if params.ignore_eos else self._defaults.end_token_ids
        )
        sampling = self._defaults.sampling(params, spare_seed)
        return Request(
            request_id, built.prompt, min(max_tokens, room), sampling, stop_ids, params.repetition_limit
        )

    def _room_after(self, prompt: Prompt) -> int:
        num_cross_blocks = self._limits.num_cross_blocks(prompt)
        room = min(self._context_length, self._limits.max_tokens_with(num_cross_blocks)) - len(
            prompt.token_ids
        )
        if room < 1:
            raise InvalidRequest(
                f"the request can never fit the KV pool of {self._limits.num_blocks} blocks: "
                f"its media need {num_cross_blocks}, and it has {len(prompt.token_ids)} tokens besides"
            )
        return room

    def _receive(self) -> Ready | StepOutput | Ended:
        while isinstance(message := self._link.receive(), Log):
            logging.getLogger(message.logger_name).log(message.level, "%s", message.text)
        return message

    def _read(self) -> None:
        while not isinstance(message := self._receive(), Ended):
            if isinstance(message, StepOutput):
                self._deliver(message)
        if self.is_healthy:
            logger.error("The engine has stopped: %s", message.cause)
        self._end(message.cause)

    def _deliver(self, output: StepOutput) -> None:
        for request_id, cause in output.failures.items():
            self._fail(request_id, EngineError(cause))
        for token in output.tokens:
            if (entry := self._open.get(token.request_id)) is None or entry.writer is None:
                continue
            try:
                piece = entry.writer.add(token)
            except Exception as error:
                self._fail(token.request_id, error)
                self._link.send(Abort(token.request_id))
                continue
            if piece.finish_reason and not token.finish_reason:  # a stop string
                self._link.send(Abort(token.request_id))
            if not piece.finish_reason or self._open.pop(token.request_id, None) is not None:
                entry.listener(piece)

    def _fail(self, request_id: int, error: Exception) -> None:
        if not isinstance(error, DespinaError):
            logger.error("A request failed", exc_info=error)
            error = EngineError(describe(error))
        if entry := self._open.pop(request_id, None):
            entry.listener(error)

    def _end(self, cause: str) -> None:
        with self._lock:
            self._end_cause = self._end_cause or cause
        for request_id in list(self._open):
            self._fail(request_id, EngineUnavailable(self._end_cause))
