"""Lets the runner drive an encoder of transformers as it does one of ours."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from despina.engine.layers.bert import positions_skipping_padding
from despina.engine.layers.transformer import StepInputs
from despina.engine.models.transformers.decoder import HfDecoder, wait_obstacle
from despina.engine.models.transformers.spec import HfSpec
from despina.engine.models.transformers.trace import Trace
from despina.engine.ops.interface import Ops


class HfEncoderDecoder(HfDecoder):
    """Runs a base model on all of a step's texts as one sequence. Only our attention tells them apart."""

    def __init__(self, model: Any, spec: HfSpec, trace: Trace, ops: Ops, padding_id: int | None) -> None:
        super().__init__(model, spec, trace, ops)
        self.capture_obstacle = wait_obstacle(trace)
        self._padding_id = padding_id
        self._has_segments = bool(getattr(model.config, "type_vocab_size", None))
        self._embedding_size = model.get_input_embeddings().weight.shape[1]

    def embed(self, token_ids: Tensor) -> Tensor:
        """Embed the tokens without their types, in rows that are as wide as a graph's buffer."""
        words = super().embed(token_ids % self.spec.vocab_size)
        num_missing = self.spec.hidden_size - self._embedding_size
        if num_missing < 0:
            raise RuntimeError("its embeddings are wider than its hidden states")
        return F.pad(words, (0, num_missing)) if num_missing else words

    def embeddings_and_inputs(self, x: Tensor, inputs: StepInputs) -> tuple[Tensor, dict[str, Tensor]]:
        """Take each token's type out of its id, to which `type * vocab_size` has been added."""
        vocab_size = self.spec.vocab_size
        token_ids = inputs.token_ids % vocab_size
        positions = inputs.positions
        if self._padding_id is not None:
            positions = positions_skipping_padding(token_ids, positions, self._padding_id)
        rows = {"input_ids": token_ids, "position_ids": positions}
        if self._has_segments:
            rows["token_type_ids"] = inputs.token_ids // vocab_size
        words = x[:, : self._embedding_size]
        return words, {name: row[None].long() for name, row in rows.items()}

    def logits(self, hidden: Tensor) -> Tensor:
        raise NotImplementedError("an encoder has no logits")
