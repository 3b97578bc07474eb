"""The state of one client request, which the engine core serves as child requests."""

from abc import ABC, abstractmethod
from functools import partial

from despina.engine.inputs.input_processor import ChildInput
from despina.engine.inputs.job import InputJob
from despina.engine.outputs.output import Output, OutputCallback
from despina.engine.outputs.prompt_scores import ScoringCallback
from despina.engine.outputs.request_state import IntervalState, RequestState
from despina.engine.outputs.writer import OutputWriter
from despina.engine.request import Abort, NewToken, PromptResult, Request

MAX_OPEN_INPUTS = 8  # a long recording's later windows are decoded as earlier ones finish


class ParentRequest(ABC):
    """Tracks one request's children. It sends nothing: messages for the engine core collect in `to_core`."""

    def __init__(self, job: InputJob, callback: OutputCallback) -> None:
        self.job = job
        self.callback = callback
        self.to_core: list[Request | Abort] = []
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
        job.inputs = job.inputs and map(partial(_start_parsers, writers), job.inputs)
        self._choices: dict[int, RequestState] | None = None  # the unfinished, by request id
        # The further choices start at the first token, and then find their prompt in the prefix cache.
        self._siblings: list[Request] = []

    @property
    def is_finished(self) -> bool:
        return self._choices == {}

    def add_input(self, child_input: ChildInput | None) -> None:
        if child_input is None:
            return
        (first, *self._siblings), self._choices = child_input.requests, {}
        self.to_core.append(first)
        for request, writer in zip(child_input.requests, self._writers, strict=True):
            self._choices[request.id] = self._new_state(writer, request.prompt.token_ids)
            writer.coordinate_scale = request.prompt.coordinate_scale

    def add_prompt(self, result: PromptResult) -> None:
        if self._choices and result.request_id in self._choices:
            self._choices[result.request_id].writer.note_start(result)
        if result.logprobs and isinstance(self.callback, ScoringCallback):
            self.callback.scores = result.logprobs
            result = result._replace(logprobs=[])
        for writer in () if self.has_started else self._writers:
            writer.add_prompt(result)

    def add_tokens(self, request_id: int, tokens: list[NewToken]) -> None:
        if self._choices and (choice := self._choices.get(request_id)):
            choice.tokens += tokens
            self.to_core += self._siblings
            self.has_started = True
            self._siblings = []

    def waits_for(self, request_id: int) -> bool:
        return request_id in (self._choices or ())

    def take_deltas(self, joins_tokens: bool) -> list[Output]:
        deltas = list[Output]()
        choices = self._choices or {}
        for request_id, choice in list(choices.items()):
            has_ended = bool(choice.tokens and choice.tokens[-1].finish_reason)
            deltas += (own := choice.take_deltas(joins_tokens))
            if own and own[-1].finish_reason:
                del choices[request_id]
                self.to_core += [] if has_ended else [Abort(request_id)]
        return deltas

    def abort(self) -> None:
        self.to_core += map(Abort, self._choices or ())
        self._choices = {}

    def _new_state(self, writer: OutputWriter, prompt_ids: list[int]) -> RequestState:
        if self._stream_interval > 1:
            return IntervalState(writer, prompt_ids, interval=self._stream_interval)
        return RequestState(writer, prompt_ids)
