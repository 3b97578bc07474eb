"""A tensor-parallel rank's runner. Rank 0 alone schedules, encodes and samples, then broadcasts."""

from enum import IntEnum

import torch
import torch.distributed as dist
from torch import Tensor

from despina.engine.parallel.wire import decode_step, encode_step
from despina.engine.request import MediaItem
from despina.engine.runner.media_inputs import Failures
from despina.engine.runner.model_runner import DecodedRows, ModelRunner
from despina.engine.runner.sampling.sampler import SamplerOutput
from despina.engine.runner.step import Step, StepResult
from despina.engine.scheduler.output import SchedulerOutput

# A message is its length and its data, padded to one frame. What overflows it takes a second broadcast.
_FRAME_BYTES = 8 << 10  # holds a decode step of some 700 requests
_LENGTH_BYTES = 8


class Signal(IntEnum):
    """What rank 0 may send in place of a step, as a length that no step has. See commands.py."""

    PREPARE_COMMAND = -1
    APPLY_COMMAND = -2


def _broadcast_message(length: int, data: bytes) -> None:
    header = length.to_bytes(_LENGTH_BYTES, "little", signed=True)
    padded = bytearray(header + data).ljust(_FRAME_BYTES, b"\0")
    message = torch.frombuffer(padded, dtype=torch.uint8)
    dist.broadcast(message[:_FRAME_BYTES], 0)
    if len(message) > _FRAME_BYTES:
        dist.broadcast(message[_FRAME_BYTES:], 0)


def broadcast_signal(signal: Signal) -> None:
    """Send `signal` from rank 0, in place of a step."""
    _broadcast_message(signal, b"")


def broadcast_step(scheduled: SchedulerOutput) -> None:
    """Send `scheduled` from rank 0. Only long new prompts need a second broadcast."""
    data = encode_step(scheduled)
    _broadcast_message(len(data), data)


def _receive(num_bytes: int) -> bytes:
    buffer = torch.empty(num_bytes, dtype=torch.uint8)
    dist.broadcast(buffer, 0)
    return buffer.numpy().tobytes()


def receive_step() -> SchedulerOutput | Signal:
    """Wait for rank 0's next step or signal."""
    message = _receive(_FRAME_BYTES)
    header = message[:_LENGTH_BYTES]
    length = int.from_bytes(header, "little", signed=True)
    if length < 0:
        return Signal(length)
    end = _LENGTH_BYTES + length
    if end > _FRAME_BYTES:
        message += _receive(end - _FRAME_BYTES)
    return decode_step(message[_LENGTH_BYTES:end])


class RankRunner(ModelRunner):
    """Runs one shard of a model. Every rank must launch the same steps, in the same order."""

    @property
    def _is_first_rank(self) -> bool:
        return self.model.shard.rank == 0

    def launch(self, step: Step) -> StepResult:
        # Rank 0 may have waited for the outcome of the last step's proposals, and scheduled on from there.
        # No one collects a further rank's steps, so it has to catch up by itself.
        is_behind = self.request_table.unsettled and not step.scheduled.unsettled
        if is_behind and not self._is_first_rank:
            self._await_last_step()
        return super().launch(step)

    def _share_drafts(self, drafts: Tensor) -> None:
        dist.broadcast(drafts, 0)

    def _encode(self, wanted: list[tuple[int, MediaItem]], failures: Failures) -> dict[bytes, Tensor]:
        """Encode `wanted` on rank 0 and broadcast it. A failed item is zeros; rank 0 drops its request."""
        encoded = {}
        if self._is_first_rank:
            encoded = super()._encode(wanted, failures)
        width = self.model.decoder.spec.media_size
        items = {item.key: item for _, item in wanted}
        for key, item in items.items():
            if key in encoded:
                encoded[key] = encoded[key].contiguous()
            else:
                encoded[key] = self.model.like.new_zeros(len(item.positions), width)
            dist.broadcast(encoded[key], 0)
        return encoded

    def _run_sampler(self, logits: Tensor, decoded: DecodedRows, failures: Failures) -> SamplerOutput:
        num_rows = len(decoded.req_indices)
        if self._is_first_rank:
            output = super()._run_sampler(logits, decoded, failures)
        else:
            token_ids = logits.new_empty(num_rows, dtype=torch.int64)
            output = SamplerOutput(token_ids, ranking=[])
        if num_rows:
            dist.broadcast(output.token_ids, 0)
        return output
