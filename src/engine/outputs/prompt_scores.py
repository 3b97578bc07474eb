"""Adds a prompt's log-probabilities to its request's output, away from the output thread."""

from concurrent.futures import Executor
from dataclasses import replace

from despina.engine.outputs.output import Output, OutputCallback
from despina.engine.outputs.writer import decode_prompt_logprobs
from despina.engine.request import RankedToken
from despina.engine.tokenization.tokenizer import Tokenizer
from despina.errors import DespinaError, as_despina_error


class ScoringCallback:
    """Stands in for the callback of a request with `prompt_logprobs`, of which there may be millions.

    All of the request's outputs go through `thread`, an executor with one thread, and so stay in order.
    """

    def __init__(self, callback: OutputCallback, tokenizer: Tokenizer, thread: Executor) -> None:
        self.scores: list[list[RankedToken]] = []  # set before the first output
        self._callback = callback
        self._tokenizer = tokenizer
        self._thread = thread

    def __call__(self, event: Output | DespinaError) -> None:
        self._thread.submit(self._deliver, event)

    def _deliver(self, event: Output | DespinaError) -> None:
        try:
            if isinstance(event, Output) and event.prompt_logprobs is not None:
                prompt_logprobs = decode_prompt_logprobs(self.scores, self._tokenizer)
                event = replace(event, prompt_logprobs=prompt_logprobs)
                self.scores = []
            self._callback(event)
        except Exception as error:
            self._callback(as_despina_error(error))
