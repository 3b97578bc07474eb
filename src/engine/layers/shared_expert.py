"""A mixture of experts with a shared one, which every token passes and which has a gate of its own."""

from dataclasses import replace

import torch.distributed as dist
from torch import Tensor, nn

from despina.engine.layers.experts import ALIGNMENT, FusedExperts, Matrix
from despina.engine.layers.linear import Linear, RowParallelLinear
from despina.engine.layers.spec import DecoderSpec, ExpertsSpec
from despina.engine.layers.transformer import Mlp
from despina.engine.ops.interface import Gate, Ops

_SHARED_GATE = "shared_expert_gate"


class RouterLinear(Linear):
    """Gives the routed experts' logits, and then the shared expert's."""

    is_quantizable = False

    def __init__(self, in_size: int, num_experts: int) -> None:
        super().__init__(in_size, {"gate": num_experts, _SHARED_GATE: 1}, bias=False)

    def _rows(self, height: int, name: str) -> slice:
        """Pad the last matrix, since cuBLAS has its fast kernels only for aligned rows of results."""
        return slice(0, ALIGNMENT if name == _SHARED_GATE else height)


class UnjoinedLinear(RowParallelLinear):
    """Gives only this rank's part of the sum."""

    def join_ranks(self, output: Tensor) -> Tensor:
        return output


class _Experts(FusedExperts):
    """Takes a copy of the shared expert as its last one, if that has the sizes and the form of the others."""

    has_shared = False

    def __init__(self, spec: DecoderSpec, experts: ExpertsSpec, shared: Mlp) -> None:
        gate = Gate(spec.activation)
        super().__init__(experts.router.num_experts, spec.hidden_size, experts.mlp_size, gate, spec.shard)
        self._shared_layers = (shared.in_proj, shared.down_proj)

    def pack(self, like: Tensor) -> None:
        assert self.ops is not None
        saves_launches = self.ops.record is None
        if saves_launches:
            up, down = (layer.method.loaded_matrices(layer) for layer in self._shared_layers)
            self.has_shared = self._take(up, down)
        super().pack(like)

    def _take(self, up: list[Matrix], down: list[Matrix]) -> bool:
        if not (self.up.can_append(up) and self.down.can_append(down)):
            return False
        self.up.append(up)
        self.down.append(down)
        return True


class SharedExpertMlp(nn.Module):
    """The router names the shared expert as each token's last. One all-reduce joins all of the experts."""

    def __init__(self, spec: DecoderSpec, experts: ExpertsSpec, ops: Ops) -> None:
        super().__init__()
        self.ops = ops
        self.router = experts.router
        self._num_ranks = spec.shard.num_ranks
        shared = Mlp(replace(spec, mlp_size=experts.shared_size), ops)
        shared.down_proj = UnjoinedLinear(experts.shared_size, spec.hidden_size, bias=False, shard=spec.shard)
        # Modules are packed in this order, so the experts find the shared one's matrices as they were read.
        self.experts = _Experts(spec, experts, shared)
        self.experts.prepare(ops, self.router.top_k)
        self.shared_expert = shared
        self.gates_proj = RouterLinear(spec.hidden_size, self.router.num_experts)

    def forward(self, x: Tensor) -> Tensor:
        logits = self.gates_proj(x)
        ids, scores = self.ops.route(logits, None, self.router)
        if self.experts.has_shared and not self._has_adapters:
            output = self.experts.own_part(x, ids, scores)
        else:
            output = self._with_shared_apart(x, logits, ids, scores)
        if self._num_ranks > 1:
            dist.all_reduce(output)
        return output

    @property
    def _has_adapters(self) -> bool:
        """Whether LoRA has wrapped a layer of the shared expert. The experts' copy of it has no adapters."""
        return not all(isinstance(layer, Linear) for layer in self.shared_expert.children())

    def _with_shared_apart(self, x: Tensor, logits: Tensor, ids: Tensor, scores: Tensor) -> Tensor:
        if self.experts.has_shared:
            ids = ids[:, :-1].contiguous()
            scores = scores[:, :-1].contiguous()
        routed = self.experts.own_part(x, ids, scores)
        shared_logits = logits[:, self.router.num_experts, None]
        return self.ops.sigmoid_gate(self.shared_expert(x), shared_logits, routed)
