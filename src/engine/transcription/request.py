"""The state of a request for a transcript."""

import itertools

from despina.engine.inputs.input_processor import CHILD_BITS, ChildInput
from despina.engine.inputs.job import InputJob
from despina.engine.outputs.output import Output, OutputCallback
from despina.engine.outputs.parent_request import MAX_OPEN_INPUTS, ParentRequest
from despina.engine.outputs.writer import OutputWriter
from despina.engine.request import Abort, NewToken, PromptResult
from despina.engine.transcription.plain_transcript import PlainTranscript
from despina.engine.transcription.transcript import Transcript

_Choice = Transcript | PlainTranscript


class TranscriptionRequest(ParentRequest):
    """Hands a recording's windows to a transcript for each choice, and asks for more as they finish."""

    def __init__(
        self, job: InputJob, writers: list[OutputWriter], callback: OutputCallback, is_whisper: bool
    ) -> None:
        super().__init__(job, callback)
        # The input processor numbers its children upwards, so the further ones count down from the top.
        next_parents_first_id = (job.parent_id + 1) << CHILD_BITS
        new_ids = itertools.count(next_parents_first_id - 1, step=-1)
        self._choices: dict[int, _Choice] = {}  # the unfinished ones, by index
        for index, writer in enumerate(writers):
            if is_whisper:
                self._choices[index] = Transcript(writer, new_ids, send=self.to_core.append)
            else:
                self._choices[index] = PlainTranscript(writer, send=self.to_core.append)
        self._has_all_inputs = False
        self._num_reserved = MAX_OPEN_INPUTS  # the inputs that a worker has yet to post

    @property
    def is_finished(self) -> bool:
        return not self._choices

    def add_input(self, child_input: ChildInput | None) -> None:
        if child_input is None:
            self._has_all_inputs = True
            for choice in self._choices.values():
                choice.has_all_windows = True
            return
        self._num_reserved -= 1
        for index, request in enumerate(child_input.requests):
            if index in self._choices:
                self._choices[index].add_window(request, child_input.origin)
            else:
                self.to_core.append(Abort(request.id))  # which releases its features

    def add_prompt(self, result: PromptResult) -> None:
        choice = self._choice_of(result.request_id)
        if choice:
            choice.add_prompt(result)

    def add_tokens(self, request_id: int, tokens: list[NewToken]) -> None:
        self.has_started = True
        choice = self._choice_of(request_id)
        if choice:
            choice.add_tokens(request_id, tokens)

    def waits_for(self, request_id: int) -> bool:
        return self._choice_of(request_id) is not None

    def take_deltas(self, joins_tokens: bool) -> list[Output]:
        deltas = []
        for index, choice in list(self._choices.items()):
            own_deltas = choice.take_deltas(joins_tokens)
            deltas += own_deltas
            if own_deltas and own_deltas[-1].finish_reason:
                self._drop_choice(index)
            elif isinstance(choice, Transcript):
                choice.decide_languages()
        return deltas

    def reserve_inputs(self) -> int:
        if self._has_all_inputs or self._num_reserved:
            return 0
        num_open = max(choice.num_open for choice in self._choices.values())
        self._num_reserved = MAX_OPEN_INPUTS - num_open
        return self._num_reserved

    def abort(self) -> None:
        for index in list(self._choices):
            self._drop_choice(index)

    def _drop_choice(self, index: int) -> None:
        choice = self._choices.pop(index)
        self.to_core += [Abort(request_id) for request_id in choice.children]

    def _choice_of(self, request_id: int) -> _Choice | None:
        for choice in self._choices.values():
            if request_id in choice.children:
                return choice
        return None
