"""Sends the outputs of a CPU's quick steps together.

On its way to a client, each message takes over half a millisecond from the cores that the model runs on. That
is a fifth of a small model's step.
"""

import time
from collections.abc import Callable

from despina.engine.executor.messages import FromCore, Steps
from despina.engine.request import EngineCoreOutputs

HOLD_SECONDS = 0.025  # the longest that a token is meant to wait


def _starts_or_ends_a_request(output: EngineCoreOutputs) -> bool:
    return bool(output.prompts or output.failures) or any(token.finish_reason for token in output.tokens)


class HeldSteps:
    """Holds a step's outputs if the next step should end in time. First and last tokens are never held."""

    def __init__(self, send: Callable[[FromCore], None], hold_seconds: float) -> None:
        self._send = send
        self._hold_seconds = hold_seconds
        self._outputs: list[EngineCoreOutputs] = []
        self._deadline = 0.0

    def add(self, output: EngineCoreOutputs, step_seconds: float) -> None:
        """Send or hold `output`. The next step is expected to take as long as its own."""
        now = time.monotonic()
        if not self._outputs:
            self._deadline = now + self._hold_seconds
        if output.rows or output.failures or output.block_events:
            self._outputs.append(output)
        if now + step_seconds >= self._deadline or _starts_or_ends_a_request(output):
            self.flush()

    def flush(self) -> None:
        outputs = self._outputs
        self._outputs = []
        if len(outputs) == 1:
            self._send(outputs[0])
        elif outputs:
            self._send(Steps(outputs))
