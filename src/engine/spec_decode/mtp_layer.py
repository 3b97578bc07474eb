"""The layer for multi-token prediction (MTP), as DeepSeek-V3's report defines it."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from despina.engine.kv_cache.inputs import LayerCache
from despina.engine.layers.decoder import Obstacle, PagedDecoder
from despina.engine.layers.linear import Linear
from despina.engine.layers.transformer import StepInputs


class MtpDecoder(PagedDecoder):
    """Projects a token's embedding and the hidden state before it to one row, for a `block` of one layer."""

    def __init__(self, block: PagedDecoder, weights: Mapping[str, Tensor], eps: float, max_rows: int) -> None:
        """Wrap `block`. `weights` has the two parts' norms, `enorm` and `hnorm`, and their `eh_proj`."""
        super().__init__()
        self.block = block
        self.spec = block.spec
        self._weights = weights
        self._eps = eps
        self.capture_obstacle = block.capture_obstacle
        self.replay_obstacle = Obstacle("a CPU does not replay an MTP layer")
        # The hidden state for each row of the next step. Graphs read it here.
        self.previous = weights["eh_proj"].new_zeros(max_rows, block.spec.hidden_size)
        self.share_vocabulary(block)

    def share_vocabulary(self, owner: PagedDecoder) -> None:
        """Use the embeddings and the head of `owner`."""
        self._embed = owner.embed
        self._logits = owner.logits

    def embed(self, token_ids: Tensor) -> Tensor:
        return self._embed(token_ids)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._logits(hidden)

    def forward(self, x: Tensor, inputs: StepInputs, caches: list[LayerCache]) -> Tensor:
        previous = self.previous[: len(x)]
        normed_tokens = self._normalise(x, "enorm").to(x.dtype)
        normed_states = self._normalise(previous, "hnorm").to(x.dtype)
        joined = torch.cat([normed_tokens, normed_states], dim=1)
        projected = F.linear(joined, self._weights["eh_proj"])
        return self.block(projected, inputs, caches)

    def _normalise(self, x: Tensor, weight_name: str) -> Tensor:
        weight = self._weights[weight_name]
        return F.rms_norm(x.float(), x.shape[1:], weight, self._eps)

    def lora_targets(self) -> dict[str, Linear]:
        return {}

    def set_kv_scales(self, scales: dict[int, tuple[float, float]]) -> None:
        self.block.set_kv_scales(scales)
