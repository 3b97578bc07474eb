"""Takes questions from any thread, and calls back with the pieces of their answers."""

import itertools
import logging
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from despina.engine.answer import Answer, Listener, Wiring, answer_id_of
from despina.engine.checkpoint import Checkpoint
from despina.engine.core.request import StepOutput
from despina.engine.link import Link, ProcessLink, ThreadLink
from despina.engine.messages import Ended, Load, Log, Ready
from despina.engine.models.registry import load_family
from despina.engine.output import AnswerWriter
from despina.engine.prompt import Question
from despina.engine.request_maker import RequestMaker
from despina.engine.sampling_params import SamplingParams
from despina.engine.settings import Settings
from despina.errors import DespinaError, EngineError, EngineUnavailable, LoadError, describe

logger = logging.getLogger(__name__)

_NUM_WORKERS = 2


class Front:
    def __init__(self, settings: Settings, device: str, own_process: bool) -> None:
        self._answers: dict[int, Answer] = {}  # the open ones
        self._lock = threading.Lock()  # so that none opens after the engine has ended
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
        self._wiring = Wiring(self._link.send, self._workers.submit, self._answers.pop)
        self._reader = threading.Thread(target=self._read, name="despina-output", daemon=True)
        self._reader.start()

    def _load(self, settings: Settings, device: str) -> None:
        checkpoint = Checkpoint.open(settings)
        family = load_family(checkpoint)
        self._maker = RequestMaker(family, settings)
        self._link.send(Load(settings, checkpoint, device))
        message = self._receive()
        if not isinstance(message, Ready):
            raise LoadError(message.cause if isinstance(message, Ended) else "the engine did not start")
        self._loop = message

    @property
    def is_healthy(self) -> bool:
        return self._end_cause is None

    def submit(self, question: Question, params: SamplingParams, listener: Listener) -> int:
        """Returns at once, with an id for `cancel`."""
        prompts = self._maker.prompts
        parts = prompts.parts(question, params, self._loop.context_length)
        writer = AnswerWriter(prompts.tokenizer, params)
        with self._lock:
            if self._end_cause is not None:
                raise EngineUnavailable(self._end_cause)
            answer_id, spare_seed = next(self._ids), self._seeds.getrandbits(63)
            make_request = partial(self._maker.request, params=params, spare_seed=spare_seed, loop=self._loop)
            answer = self._answers[answer_id] = Answer(
                answer_id, parts, make_request, writer, listener, self._wiring
            )
        answer.start()
        return answer_id

    def cancel(self, answer_id: int) -> None:
        """Stop the work. The listener hears nothing more."""
        if answer := self._answers.get(answer_id):
            answer.end()

    def close(self) -> None:
        """Open requests get an error."""
        self._end("the engine was closed")
        self._link.close()
        self._workers.shutdown(cancel_futures=True)
        self._reader.join()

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
            if answer := self._answers.get(answer_id_of(request_id)):
                answer.end(EngineError(cause))
        for token in output.tokens:
            if answer := self._answers.get(answer_id_of(token.request_id)):
                answer.take(token)

    def _end(self, cause: str) -> None:
        with self._lock:
            self._end_cause = self._end_cause or cause
        for answer in list(self._answers.values()):
            answer.end(EngineUnavailable(self._end_cause))
