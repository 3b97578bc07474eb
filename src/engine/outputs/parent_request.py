"""The state of one client request, which the engine core serves as child requests."""

from abc import ABC, abstractmethod
from functools import partial

from despina.engine.inputs.input_processor import ChildInput
from despina.engine.inputs.job import InputJob
from despina.engine.outputs.output import Output, OutputCallback
from despina.engine.outputs.prompt_scores import ScoringCallback
from despina.engine.outputs.request_state import IntervalState, RequestState
from despina.engine.outputs.writer import OutputWriter
from despina.engine.request import Abort, NewToken, PromptResult, Request, RequestBatch

MAX_OPEN_INPUTS = 8  # a long recording's later windows are decoded as earlier ones finish


class ParentRequest(ABC):
    """Tracks one request's children. It sends nothing: messages for the engine core collect in `to_core`."""

    def __init__(self, job: InputJob, callback: OutputCallback) -> None:
        self.job = job
        self.callback = callback
        self.to_core: list[Request | RequestBatch | Abort] = []
        self.has_started = False

    @property
    @abstractmethod
    def is_finished(self) -> bool: ...

    @abstractmethod
    def add_input(self, child_input: ChildInput | None) -> None:
        """Take the next input from a worker. None follows the last."""

    @abstractmethod
    def add_prompt(self, result: PromptResult) -> None: ...

    @abstractmethod
    def add_tokens(self, request_id: int, tokens: list[NewToken]) -> None: ...

    @abstractmethod
    def waits_for(self, request_id: int) -> bool:
        """Return whether the child `request_id` still matters. Its choice may have ended on a stop string."""

    @abstractmethod
    def take_deltas(self, joins_tokens: bool) -> list[Output]:
        """Collect the deltas that are ready, and drop the choices that they finish."""

    @abstractmethod
    def abort(self) -> None: ...

    def reserve_inputs(self) -> int:
        """Return how many more inputs a worker should make, and count them as pending."""
        return 0


def _start_parsers(writers: list[OutputWriter], child_input: ChildInput) -> ChildInput:
    """Give each writer its parser. This runs on the input worker, since each reads the prompt's end."""
    if child_input.reply:
        for writer in writers:
            writer.parse_as(child_input.reply)
    return child_input


class GenerationRequest(ParentRequest):
    """A request with one prompt, and a child for each of its `n` choices."""

    def __init__(
        self, job: InputJob, writers: list[OutputWriter], callback: OutputCallback, stream_interval: int = 1
    ) -> None:
        super().__init__(job, callback)
        self._writers = writers
        self._stream_interval = stream_interval
        if job.inputs:
            job.inputs = map(partial(_start_parsers, writers), job.inputs)
        self._is_waiting_for_input = True
        self._choices: dict[int, RequestState] = {}  # the unfinished ones, by request id
        # The further choices start at the first token, and then find their prompt in the prefix cache.
        self._siblings: list[Request] = []

    @property
    def is_finished(self) -> bool:
        return not (self._choices or self._is_waiting_for_input)

    def add_input(self, child_input: ChildInput | None) -> None:
        if child_input is None:
            return
        requests = child_input.requests
        self._is_waiting_for_input = False
        self.to_core.append(requests[0])
        self._siblings = requests[1:]
        for request, writer in zip(requests, self._writers, strict=True):
            self._choices[request.id] = self._new_state(writer, request.prompt.token_ids)
            writer.coordinate_scale = request.prompt.coordinate_scale

    def add_prompt(self, result: PromptResult) -> None:
        choice = self._choices.get(result.request_id)
        if choice:
            choice.writer.note_start(result)
        if result.logprobs and isinstance(self.callback, ScoringCallback):
            self.callback.scores = result.logprobs  # it decodes them away from this thread
            result = result._replace(logprobs=[])
        if not self.has_started:  # every choice reports what the first one found in the cache
            for writer in self._writers:
                writer.add_prompt(result)

    def add_tokens(self, request_id: int, tokens: list[NewToken]) -> None:
        choice = self._choices.get(request_id)
        if choice is None:
            return
        choice.tokens += tokens
        if not self.has_started:
            self.has_started = True
            self.to_core += self._siblings
            self._siblings = []

    def waits_for(self, request_id: int) -> bool:
        return request_id in self._choices

    def take_deltas(self, joins_tokens: bool) -> list[Output]:
        deltas = []
        for request_id, choice in list(self._choices.items()):
            if not choice.tokens:
                continue
            core_has_ended_it = choice.tokens[-1].finish_reason is not None
            own_deltas = choice.take_deltas(joins_tokens)
            deltas += own_deltas
            if own_deltas and own_deltas[-1].finish_reason:
                del self._choices[request_id]
                if not core_has_ended_it:  # a stop string has
                    self.to_core.append(Abort(request_id))
        return deltas

    def abort(self) -> None:
        self.to_core += [Abort(request_id) for request_id in self._choices]
        self._choices = {}
        self._is_waiting_for_input = False

    def _new_state(self, writer: OutputWriter, prompt_ids: list[int]) -> RequestState:
        if self._stream_interval > 1:
            return IntervalState(writer, prompt_ids, interval=self._stream_interval)
        return RequestState(writer, prompt_ids)
