"""The state of a request to Whisper: hands its windows to a transcript for each choice."""

import itertools

from despina.engine.inputs.input_processor import CHILD_BITS, ChildInput
from despina.engine.inputs.job import InputJob
from despina.engine.outputs.output import Output, OutputCallback
from despina.engine.outputs.parent_request import MAX_OPEN_INPUTS, ParentRequest
from despina.engine.outputs.writer import OutputWriter
from despina.engine.request import Abort, NewToken, PromptResult
from despina.engine.transcription.transcript import Transcript


class TranscriptionRequest(ParentRequest):
    def __init__(self, job: InputJob, writers: list[OutputWriter], callback: OutputCallback) -> None:
        super().__init__(job, callback)
        ids = itertools.count((job.parent_id + 1 << CHILD_BITS) - 1, -1)  # the input processor's count up
        self._choices = {
            at: Transcript(writer, ids, self.to_core.append) for at, writer in enumerate(writers)
        }
        self._has_all_inputs, self._num_reserved = False, MAX_OPEN_INPUTS  # which a worker has yet to post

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
        if choice := self._choice_of(result.request_id):
            choice.add_prompt(result)

    def add_tokens(self, request_id: int, tokens: list[NewToken]) -> None:
        self.has_started = True
        if choice := self._choice_of(request_id):
            choice.add_tokens(request_id, tokens)

    def waits_for(self, request_id: int) -> bool:
        return self._choice_of(request_id) is not None

    def take_deltas(self, joins_tokens: bool) -> list[Output]:
        deltas: list[Output] = []
        for index, choice in list(self._choices.items()):
            deltas += (own := list(choice.take_deltas(joins_tokens)))
            if own and own[-1].finish_reason:
                self.to_core += map(Abort, self._choices.pop(index).children)
            else:
                choice.decide_languages()
        return deltas

    def reserve_inputs(self) -> int:
        if self._has_all_inputs or self._num_reserved:
            return 0
        self._num_reserved = MAX_OPEN_INPUTS - max(choice.num_open for choice in self._choices.values())
        return self._num_reserved

    def abort(self) -> None:
        self.to_core += [Abort(child) for choice in self._choices.values() for child in choice.children]
        self._choices.clear()

    def _choice_of(self, request_id: int) -> Transcript | None:
        return next((choice for choice in self._choices.values() if request_id in choice.children), None)
