"""Lets the runner drive a transformers model as it does a decoder of ours."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from despina.engine.kv_cache.inputs import LayerCache
from despina.engine.layers.decoder import Obstacle, PagedDecoder
from despina.engine.layers.linear import Linear
from despina.engine.layers.transformer import StepInputs
from despina.engine.models.transformers.compat import (
    embedding_as,
    replacing_forward,
    running,
    set_attention,
    take_over_temperatures,
)
from despina.engine.models.transformers.deepstack import adding_features
from despina.engine.models.transformers.positions import num_position_axes, on_axes
from despina.engine.models.transformers.spec import HfSpec
from despina.engine.models.transformers.stand_ins import placeholder_stand_ins
from despina.engine.models.transformers.step import PAGED_ATTENTION, PagedStep
from despina.engine.models.transformers.trace import Trace
from despina.engine.ops.interface import Ops


class HfDecoder(PagedDecoder):
    """Runs `model` on all of a step's tokens as one sequence, with their positions and without a mask."""

    spec: HfSpec

    def __init__(self, model: Any, spec: HfSpec, trace: Trace, ops: Ops) -> None:
        super().__init__()
        self.model = model
        self.spec = spec
        self._step = PagedStep(ops, trace, take_over_temperatures(model))
        self._body = [trace.body]  # in a list, so that it does not become a second submodule
        self._output_type = type(trace.output)
        self.capture_obstacle = _capture_obstacle(model, spec, trace)
        if not trace.has_rows_by_token:
            self.replay_obstacle = Obstacle("it has a layer whose rows are not the step's tokens")
        set_attention(model, PAGED_ATTENTION)
        self._num_axes = num_position_axes(model)
        self._embedded_as = spec.embedded_as or placeholder_stand_ins(model)

        # What LoRA needs to know of the model's layers, by their paths.
        self.per_token_paths: list[str] = []  # the linear layers with a row for each token
        self.transposed_paths = []  # GPT-2's kind of linear layer
        self.traced_shapes = {}  # the outputs of the layers that a text goes through
        self.num_traced_tokens = trace.num_tokens
        for path, module in model.named_modules():
            if module in trace.shape_of:
                self.traced_shapes[path] = trace.shape_of[module]
            if isinstance(module, Conv1D):
                self.transposed_paths.append(path)

    def embed(self, token_ids: Tensor) -> Tensor:
        for token_id, stand_in in self._embedded_as:
            token_ids = token_ids.masked_fill(token_ids == token_id, stand_in)
        table = self.model.get_input_embeddings()
        one_sequence = token_ids[None].long()
        return table(one_sequence)[0]

    def forward(self, x: Tensor, inputs: StepInputs, caches: list[LayerCache]) -> Tensor:
        (body,) = self._body
        features: list[Tensor] = []
        if self.spec.num_deepstack:
            x, *features = x.split(self.spec.hidden_size, dim=1)
            x = x.contiguous()
        x, model_inputs = self.embeddings_and_inputs(x, inputs)
        step = self._step
        step.begin(x, inputs, caches)
        try:
            with embedding_as(self.model, x), adding_features(self.model, features), running(step):
                output = body(**model_inputs, use_cache=False)
        finally:
            step.end()
        if step.num_calls != len(caches):
            raise RuntimeError(f"the model ran {step.num_calls} of its {len(caches)} attention layers")
        return output.last_hidden_state[0]

    def embeddings_and_inputs(self, x: Tensor, inputs: StepInputs) -> tuple[Tensor, dict[str, Tensor]]:
        """Return what the model's lookup of the step's tokens gives, and the arguments of its body."""
        positions = on_axes(inputs.positions[None].long(), inputs.position_shifts, self._num_axes)
        return x, {"input_ids": inputs.token_ids[None].long(), "position_ids": positions}

    def logits(self, hidden: Tensor) -> Tensor:
        """Run the model around a body that returns `hidden`, so that its own head, scale and cap apply."""
        if not len(hidden):
            return hidden.new_empty((0, self.spec.vocab_size))
        (body,) = self._body
        output = self._output_type(last_hidden_state=hidden[None])
        token_ids = hidden.new_zeros((1, len(hidden)), dtype=torch.int64)
        with replacing_forward(body, lambda *_, **__: output):
            with_head = self.model(input_ids=token_ids, use_cache=False)
        logits = with_head.logits[0]
        num_missing = self.spec.vocab_size - logits.shape[1]  # tokens that it reads but never writes
        if num_missing > 0:
            return F.pad(logits, (0, num_missing), value=-torch.inf)
        return logits.contiguous()

    def set_kv_scales(self, scales: dict[int, tuple[float, float]]) -> None:
        self._step.kv_scales = dict(scales.items())

    def lora_targets(self) -> dict[str, Linear]:
        targets = {}
        for path in self.per_token_paths:
            targets[f"model.{path}"] = self.model.get_submodule(path)
        return targets


def wait_obstacle(trace: Trace) -> Obstacle | None:
    """Return the wait for the device that keeps the traced model from having graphs, if it has one."""
    if not trace.wait:
        return None
    cause = f"a step waits for a tensor's values, by {trace.wait.action} at {trace.wait.place}"
    return Obstacle(cause, is_fault=trace.wait.is_ours)


def _capture_obstacle(model: Any, spec: HfSpec, trace: Trace) -> Obstacle | None:
    if trace.wait:
        return wait_obstacle(trace)
    # A graph's buffer for the embeddings is as wide as the hidden states.
    embedding_size = model.get_input_embeddings().weight.shape[1]
    if embedding_size != spec.hidden_size:
        return Obstacle("its embeddings and its hidden states differ in width")
    return None
