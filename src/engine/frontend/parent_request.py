"""The state of one client request, which the engine core serves as child requests.

There is a child for each of the `n` choices, and for each window of a transcription. Whisper's language
detection is a child too: its one token is not output, but goes into the prompts after it.
"""

from collections import deque
from dataclasses import replace

from despina.engine.executor.messages import Abort
from despina.engine.frontend.input_workers import InputJob
from despina.engine.frontend.output import Output, OutputCallback, OutputWriter
from despina.engine.frontend.request_state import Child, RequestState
from despina.engine.inputs.input_processor import ChildInput
from despina.engine.scheduler.request import NewToken, PromptResult, Request

MAX_OPEN_CHILDREN = 8  # of a choice; a long recording's later windows are decoded as earlier ones finish


class ParentRequest:
    """Tracks one request's children. It sends nothing: messages for the engine core collect in `to_core`."""

    def __init__(self, job: InputJob, writers: list[OutputWriter], callback: OutputCallback) -> None:
        self.job, self.callback = job, callback
        self.choices = {index: RequestState(writer) for index, writer in enumerate(writers)}  # the unfinished
        self.to_core: list[Request | Abort] = []
        self.has_started = self._has_all_inputs = False
        self._choice_of: dict[int, RequestState] = {}  # by request id
        self._inputs: deque[ChildInput] = deque()  # these wait for the detected language
        self._num_reserved = MAX_OPEN_CHILDREN  # inputs that a worker has yet to post
        self._detection_id: int | None = None
        self._language_token = 0
        # The further choices start at the first token, and then find their prompt in the prefix cache.
        self._siblings: list[Request] = []

    def add_input(self, child_input: ChildInput | None) -> None:
        if child_input is None:
            self._has_all_inputs = True
        else:
            self._num_reserved -= 1
            self._inputs.append(child_input)
            self._start_children()

    def add_prompt(self, result: PromptResult) -> None:
        """Note the first prompt's `result`. The further choices then find that prompt in the cache."""
        if not self.has_started and result.request_id != self._detection_id:
            for choice in self.choices.values():
                choice.writer.add_prompt(result)

    def add_tokens(self, request_id: int, tokens: list[NewToken]) -> None:
        if request_id == self._detection_id:
            self._detection_id, self._language_token = None, tokens[0].token_id
            self._start_children()
        elif child := self._choice_of[request_id].children.get(request_id):
            child.tokens.extend(tokens)
            if not self.has_started:
                self.to_core += self._siblings
                self.has_started, self._siblings = True, []

    def waits_for(self, request_id: int) -> bool:
        """Return whether the child `request_id` still matters. Its choice may have ended on a stop string."""
        return request_id == self._detection_id or any(
            request_id in one.children for one in self.choices.values()
        )

    def take_deltas(self, joins_tokens: bool) -> list[Output]:
        """Collect the deltas that are ready, and drop the choices that they finish."""
        has_all = self._has_all_inputs and not self._inputs
        deltas = [
            one for choice in self.choices.values() for one in choice.take_deltas(has_all, joins_tokens)
        ]
        for delta in deltas:
            if delta.finish_reason:
                self._drop(delta.index)
        return deltas

    def reserve_inputs(self) -> int:
        """Return how many more inputs a worker should make, and count them as pending."""
        if self._has_all_inputs or self._num_reserved:
            return 0
        num_open = len(self._inputs) + max(len(choice.children) for choice in self.choices.values())
        self._num_reserved = MAX_OPEN_CHILDREN - num_open
        return self._num_reserved

    def abort(self) -> None:
        for index in list(self.choices):
            self._drop(index)
        self.to_core += [Abort(child_input.requests[0].id) for child_input in self._inputs]
        self.to_core += [] if self._detection_id is None else [Abort(self._detection_id)]

    def _drop(self, index: int) -> None:
        children = self.choices.pop(index).children
        self.to_core += map(Abort, children)
        children.clear()

    def _start_children(self) -> None:
        while self._inputs and self._detection_id is None:
            requests, detects_language, language_position, reply = self._inputs.popleft()
            if detects_language:
                self._detection_id = requests[0].id
                self.to_core.append(requests[0])
                return
            prompt = requests[0].prompt
            if language_position is not None:
                prompt = replace(prompt, token_ids=list(prompt.token_ids))
                prompt.token_ids[language_position] = self._language_token
            for index, request in enumerate(requests):
                if (choice := self.choices.get(index)) is None:
                    self.to_core.append(Abort(request.id))  # which releases its pixels
                    continue
                self._choice_of[request.id] = choice
                if reply:
                    choice.writer.parse_as(reply)
                choice.children[request.id] = Child(prompt.token_ids, [])
                queue = self._siblings if index and not self.has_started else self.to_core
                queue.append(replace(request, prompt=prompt))
