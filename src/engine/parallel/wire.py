"""A scheduler output's wire format between ranks: typed MessagePack, so no network data is unpickled."""

from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from despina.engine.kv_cache.copy_jobs import CopyJob
from despina.engine.request import MediaItem, Pooling, Prompt, Request
from despina.engine.scheduler.output import Admission, Chunk, Premise, SchedulerOutput


class _Admission(msgspec.Struct, array_like=True):
    """An `Admission`, with only what a further rank needs of its request."""

    req_index: int
    prompt: Prompt  # without pixels
    adapter: int
    num_prompt_logprobs: int | None  # all ranks take part in the logits
    pooling: Pooling | None  # and all skip them together
    output_ids: list[int]
    block_ids: list[list[int]]


class _Step(msgspec.Struct, array_like=True):
    """The fields of `SchedulerOutput` that a further rank needs. To send another, add it here."""

    admissions: list[_Admission]
    freed_indices: list[int]
    rewound: list[int]
    new_blocks: list[tuple[int, int, int]]
    chunks: list[Chunk]
    proposals: dict[int, list[int]]
    unsettled: dict[int, int]
    premises: dict[int, Premise]
    copy_jobs: list[CopyJob]


_SENT_AS_THEY_ARE = [name for name in _Step.__struct_fields__ if name != "admissions"]


def _encode_array(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise NotImplementedError(type(value))


def _decode_array(_: type, numbers: list[int]) -> np.ndarray:
    return np.array(numbers, np.int64)


_ENCODER = msgspec.msgpack.Encoder(enc_hook=_encode_array)
_DECODER = msgspec.msgpack.Decoder(_Step, dec_hook=_decode_array)


def _without_inputs(item: MediaItem) -> MediaItem:
    return replace(item, inputs={})


def _pack(admission: Admission) -> _Admission:
    request = admission.request
    return _Admission(
        req_index=admission.req_index,
        prompt=request.prompt.with_media(_without_inputs),
        adapter=request.adapter,
        num_prompt_logprobs=request.num_prompt_logprobs,
        pooling=request.pooling,
        output_ids=admission.output_ids,
        block_ids=admission.block_ids,
    )


def _unpack(sent: _Admission) -> Admission:
    request = Request(
        id=0,
        prompt=sent.prompt,
        max_tokens=1,
        adapter=sent.adapter,
        num_prompt_logprobs=sent.num_prompt_logprobs,
        pooling=sent.pooling,
    )
    return Admission(sent.req_index, request, sent.output_ids, sent.block_ids)


def encode_step(scheduled: SchedulerOutput) -> bytes:
    """Encode what the further ranks need of `scheduled`."""
    admissions = [_pack(admission) for admission in scheduled.admissions]
    fields = {name: getattr(scheduled, name) for name in _SENT_AS_THEY_ARE}
    return _ENCODER.encode(_Step(admissions, **fields))


def decode_step(data: bytes) -> SchedulerOutput:
    """Decode a step. The fields that were not sent have their defaults."""
    step = _DECODER.decode(data)
    admissions = [_unpack(sent) for sent in step.admissions]
    fields = {name: getattr(step, name) for name in _SENT_AS_THEY_ARE}
    return SchedulerOutput(admissions=admissions, **fields)
