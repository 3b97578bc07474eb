"""Gives the rows of a runner's calls to the decoder their LoRA adapters."""

from contextlib import AbstractContextManager, nullcontext

import numpy as np
from torch import Tensor

from despina.engine.layers.decoder import PagedDecoder
from despina.engine.ops.interface import Upload
from despina.engine.runner.adapters import Adapters
from despina.engine.runner.request_table import RequestTable


class RowAdapters:
    """Calls the decoder's embeddings and head with each row's adapter, if any adapter changes them."""

    def __init__(
        self, decoder: PagedDecoder, manager: Adapters | None, table: RequestTable, upload: Upload
    ) -> None:
        self._decoder = decoder
        self._manager = manager
        self._table = table
        self._upload = upload
        self._changes_embeddings = manager is not None and manager.changes_embeddings
        self._changes_head = manager is not None and manager.changes_head

    def given(self, adapters: np.ndarray) -> AbstractContextManager[None]:
        """Return a context in which the decoder's layers apply `adapters`, which has one for each row."""
        if not (self._manager and adapters.any()):
            return nullcontext()
        present = set(adapters.tolist())
        return self._manager.selected(self._upload(adapters), present)

    def embed(self, token_ids: Tensor, adapters: np.ndarray) -> Tensor:
        if not self._changes_embeddings:
            return self._decoder.embed(token_ids)
        with self.given(adapters):
            return self._decoder.embed(token_ids)

    def logits(self, hidden: Tensor, req_indices: np.ndarray) -> Tensor:
        if not self._changes_head:
            return self._decoder.logits(hidden)
        with self.given(self._table.adapters[req_indices]):
            return self._decoder.logits(hidden)
