"""A scheduler output's wire format between ranks: typed MessagePack, so no network data is unpickled."""

from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from despina.engine.request import Prompt, Request
from despina.engine.scheduler.output import Admission, Chunk, Premise, SchedulerOutput


class _Admission(msgspec.Struct, array_like=True):
    req_index: int
    prompt: Prompt  # without pixels
    adapter: int
    num_prompt_logprobs: int | None  # all ranks take part in the logits
    output_ids: list[int]
    block_ids: list[list[int]]


class _Step(msgspec.Struct, array_like=True):
    freed_indices: list[int]
    rewound: list[int]
    admissions: list[_Admission]
    new_blocks: list[tuple[int, int, int]]
    chunks: list[Chunk]
    proposals: dict[int, list[int]]
    unsettled: dict[int, int]
    premises: dict[int, Premise]


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise NotImplementedError(type(value))


_ENCODER = msgspec.msgpack.Encoder(enc_hook=_plain)
_DECODER = msgspec.msgpack.Decoder(_Step, dec_hook=lambda _, numbers: np.array(numbers, np.int64))


def encode_step(scheduled: SchedulerOutput) -> bytes:
    admissions = []
    for req_index, request, output_ids, block_ids in scheduled.admissions:
        prompt = request.prompt.with_media(lambda item: replace(item, inputs={}))
        admission = _Admission(
            req_index, prompt, request.adapter, request.num_prompt_logprobs, output_ids, block_ids
        )
        admissions.append(admission)
    step = _Step(
        freed_indices=scheduled.freed_indices,
        rewound=scheduled.rewound,
        admissions=admissions,
        new_blocks=scheduled.new_blocks,
        chunks=scheduled.chunks,
        proposals=scheduled.proposals,
        unsettled=scheduled.unsettled,
        premises=scheduled.premises,
    )
    return _ENCODER.encode(step)


def decode_step(data: bytes) -> SchedulerOutput:
    scheduled = _DECODER.decode(data)
    admissions = []
    for one in scheduled.admissions:
        request = Request(0, one.prompt, 1, adapter=one.adapter, num_prompt_logprobs=one.num_prompt_logprobs)
        admission = Admission(one.req_index, request, one.output_ids, one.block_ids)
        admissions.append(admission)
    return SchedulerOutput(
        freed_indices=scheduled.freed_indices,
        rewound=scheduled.rewound,
        admissions=admissions,
        new_blocks=scheduled.new_blocks,
        chunks=scheduled.chunks,
        proposals=scheduled.proposals,
        unsettled=scheduled.unsettled,
        premises=scheduled.premises,
    )
