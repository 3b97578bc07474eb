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
    *,
    decoder: PagedDecoder,
    embeddings: Tensor,
    prompt_chunks: list[PromptChunk],
    table: RequestTable,
    encode: Encode,
    upload: Upload,
    failures: Failures,
) -> Tensor:
    """Write the media's embeddings over their placeholders, among the `embeddings` of a step's tokens."""
    inline = []
    wanted = []
    for chunk in prompt_chunks:
        for item in table.prompts[chunk.req_index].media:
            if item.overlaps(chunk.start, chunk.end):
                inline.append((chunk, item))
                wanted.append((chunk.req_index, item))
    encoded = encode(wanted, failures)
    spec = decoder.spec
    if spec.num_deepstack:
        num_missing = spec.media_size - spec.hidden_size
        embeddings = F.pad(embeddings, (0, num_missing))
    for chunk, item in inline:
        # A request whose media fail goes through the step with the others, and the scheduler then drops it.
        if chunk.req_index in failures:
            continue
        first, end = item.positions.searchsorted([chunk.start, chunk.end])
        rows = item.positions[first:end] + chunk.row_offset
        embeddings[upload(rows)] = encoded[item.key][first:end]
    return embeddings


def store_cross_keys(
    *,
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
    wanted = []
    for admission in admissions:
        cross = admission.request.prompt.cross
        if cross:
            wanted += [(admission.req_index, item) for item in cross.media]
    while wanted:
        _, first_item = wanted[0]
        count = max(1, _CROSS_KEYS_AT_ONCE // len(first_item.positions))
        batch = wanted[:count]
        wanted = wanted[count:]
        encoded = encode(batch, failures)
        tables = table.block_tables[pool.layout.cross_group]
        for req_index, item in batch:
            if req_index in failures:
                continue
            slots = tables.slots(req_index, item.positions)
            adapters = np.full(len(slots), table.adapters[req_index])
            with with_adapters(adapters):
                decoder.store_cross_keys(encoded[item.key], upload(slots), pool.layers)
