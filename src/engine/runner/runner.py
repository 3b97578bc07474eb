"""Carries out one plan: inputs, media, decoder, sampler."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from despina.engine.core.plan import StepPlan, StepResult
from despina.engine.runner.device import upload
from despina.engine.runner.encoder_cache import EncoderCache
from despina.engine.runner.graphs import DecodeGraphs, Recorder
from despina.engine.runner.kv_pool import KVPool
from despina.engine.runner.layout import StepLayout
from despina.engine.runner.sampler import sample
from despina.engine.runner.seats import Seats
from despina.engine.runner.weights import Model
from despina.errors import describe

logger = logging.getLogger(__name__)


@contextmanager
def _failing_alone(seat: int, failures: dict[int, str]) -> Iterator[None]:
    """The seat's rows go through the step with the others, and the scheduler then drops them."""
    try:
        yield
    except Exception as error:
        failures[seat] = f"the media encoder failed: {describe(error)}"
        logger.exception("The media encoder failed")


class Runner:
    def __init__(
        self, model: Model, num_blocks: int, block_size: int, num_seats: int, context_length: int
    ) -> None:
        self.model = model
        self.pool = KVPool(model.decoder.spec, num_blocks, block_size, model.device, model.dtype)
        self.seats = Seats(num_seats, context_length, block_size)
        self.encoder_cache = EncoderCache(model)
        self.graphs: DecodeGraphs | None = None

    @torch.inference_mode()
    def capture_graphs(self, record: Recorder) -> None:
        num_seats, context_length = self.seats.token_ids.shape
        self.graphs = DecodeGraphs(self.model, self.pool, num_seats, context_length, record)

    @torch.inference_mode()
    def execute(self, plan: StepPlan) -> StepResult:
        result = StepResult()
        self._seat(plan, result.failures)
        if not plan.chunks:
            return result
        layout = StepLayout(plan.chunks, self.seats, self.pool.block_size, self.model.decoder.spec.window)
        hidden = self._forward(layout, result.failures)
        if len(seats := layout.sampled_seats):
            # Logits only for the rows that are sampled: a prompt's would take gigabytes.
            if len(seats) < len(hidden):
                hidden = hidden[upload(layout.sampled_rows, hidden.device)]
            sampled = sample(self.model.decoder.logits(hidden), self.seats, seats)
            token_ids = sampled.token_ids.cpu().numpy()  # the step's one wait for the device
            self.seats.append(seats, token_ids)
            result.token_ids = dict(zip(seats.tolist(), token_ids.tolist(), strict=True))
            ranked = sampled.ranked_tokens(self.seats.sampling["num_logprobs"][seats])
            result.logprobs = {int(seats[row]): tokens for row, tokens in ranked.items()}
        return result

    def _seat(self, plan: StepPlan, failures: dict[int, str]) -> None:
        self.seats.apply(plan)
        for seat, request, _, _, cross_block_ids in plan.admissions:
            self.seats.cross_pages.assign(seat, self.pool.cross_pages(cross_block_ids))
            with _failing_alone(seat, failures):
                for item in request.prompt.cross.media if request.prompt.cross else ():
                    slots = self.seats.cross_pages.slots(seat, item.positions, self.pool.block_size)
                    features = self.encoder_cache.embeddings_of(item)
                    self.model.decoder.store_cross_keys(
                        features, upload(slots, features.device), self.pool.layers
                    )

    def _forward(self, layout: StepLayout, failures: dict[int, str]) -> Tensor:
        if self.graphs and layout.is_plain_decode and layout.bounds.num_decodes <= self.graphs.max_rows:
            return self.graphs.run(layout.arrays)
        inputs = layout.inputs(self.model.device)
        embeddings = self.model.decoder.embed(inputs.token_ids)
        for chunk in layout.prompt_chunks:
            with _failing_alone(chunk.seat, failures):
                self.encoder_cache.overlay(embeddings, chunk, self.seats.prompts[chunk.seat])
        return self.model.decoder(embeddings, inputs, self.pool.layers)
