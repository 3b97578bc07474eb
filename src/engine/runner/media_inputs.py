"""Brings a step's media to the decoder: as embeddings among its tokens, or as keys for cross-attention."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from despina.engine.kv_cache.pool import KVPool
from despina.engine.layers.decoder import PagedDecoder
from despina.engine.ops.interface import Upload
from despina.engine.request import MediaItem
from despina.engine.runner.layout import PromptChunk
from despina.engine.runner.request_table import RequestTable
from despina.engine.scheduler.output import Admission
from despina.errors import DespinaError

_CROSS_KEYS_AT_ONCE = 1 << 14

Failures = dict[int, DespinaError]  # by request index
# Takes items with their request indices, and returns their embeddings by key.
Encode = Callable[[list[tuple[int, MediaItem]], Failures], dict[bytes, Tensor]]


def insert_media(
    decoder: PagedDecoder,
    embeddings: Tensor,
    prompt_chunks: list[PromptChunk],
    table: RequestTable,
    encode: Encode,
    upload: Upload,
    failures: Failures,
) -> Tensor:
    """Write the media's embeddings over their placeholders, among the `embeddings` of a step's tokens."""
    inline = [
        (chunk, item)
        for chunk in prompt_chunks
        for item in table.prompts[chunk.req_index].media
        if item.overlaps(chunk.start, chunk.end)
    ]
    # A request whose media fail goes through the step with the others, and the scheduler then drops it.
    encoded = encode([(chunk.req_index, item) for chunk, item in inline], failures)
    if decoder.spec.num_deepstack:
        embeddings = F.pad(embeddings, (0, decoder.spec.media_size - decoder.spec.hidden_size))
    for chunk, item in inline:
        if chunk.req_index not in failures:
            first, end = item.positions.searchsorted([chunk.start, chunk.end])
            rows = upload(item.positions[first:end] + chunk.row_offset)
            embeddings[rows] = encoded[item.key][first:end]
    return embeddings


def store_cross_keys(
    decoder: PagedDecoder,
    admissions: list[Admission],
    table: RequestTable,
    pool: KVPool,
    encode: Encode,
    with_adapters: Callable[[np.ndarray], AbstractContextManager[None]],
    upload: Upload,
    failures: Failures,
) -> None:
    """Store new requests' cross-attention KV a few items at a time: 64 images' embeddings take GBs."""
    wanted = [
        (req_index, item)
        for req_index, request, *_ in admissions
        if request.prompt.cross
        for item in request.prompt.cross.media
    ]
    while wanted:
        count = max(1, _CROSS_KEYS_AT_ONCE // len(wanted[0][1].positions))
        batch = wanted[:count]
        wanted = wanted[count:]
        encoded = encode(batch, failures)
        for req_index, item in batch:
            if req_index not in failures:
                slots = table.block_tables[pool.layout.cross_group].slots(req_index, item.positions)
                with with_adapters(np.full(len(slots), table.adapters[req_index])):
                    decoder.store_cross_keys(encoded[item.key], upload(slots), pool.layers)
