"""transformers' `generate` as a client of the load generator, in this process."""

import asyncio
import io
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from peers_install import CORES
from peers_servers import ONE_TILE, Launch
from PIL import Image
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer
from transformers.generation.streamers import BaseStreamer

from despina.bench.load import Trace
from despina.bench.workload import Job


class _Recorder(BaseStreamer):
    def __init__(self, batch: list[tuple[Job, Trace]]) -> None:
        self._batch, self._step = batch, 0

    def put(self, _: torch.Tensor) -> None:
        for job, trace in self._batch:
            trace.add(int(0 < self._step <= job.max_tokens))  # step 0 is the prompt
        self._step += 1

    def end(self) -> None: ...


class GenerateClient:
    """Requests that are sent together form one padded batch, which runs until its longest answer ends."""

    def __init__(self, launch: Launch) -> None:
        torch.set_num_threads(CORES)
        self.model = launch.checkpoint
        network, processor = (
            (AutoModelForImageTextToText, AutoProcessor)
            if launch.has_images
            else (AutoModelForCausalLM, AutoTokenizer)
        )
        self._network = network.from_pretrained(self.model, dtype=torch.float32)
        self._processor = processor.from_pretrained(self.model, padding_side="left")
        self._waiting: list[tuple[Job, Trace]] = []

    async def open(self) -> None: ...

    async def close(self) -> None: ...

    async def stream(self, job: Job, trace: Trace) -> None:
        self._waiting.append((job, trace))
        await asyncio.sleep(0)  # the others join
        batch, self._waiting = self._waiting, []
        if batch:
            self._generate(batch)

    def _generate(self, batch: list[tuple[Job, Trace]]) -> None:
        jobs, options = [job for job, _ in batch], {}
        texts = [job.text for job in jobs]
        if jobs[0].media:
            contents = [[{"type": "image"}, {"type": "text", "text": text}] for text in texts]
            chats = [[{"role": "user", "content": content}] for content in contents]
            texts = self._processor.apply_chat_template(chats, add_generation_prompt=True)
            options = {"images": [[Image.open(io.BytesIO(job.file))] for job in jobs], **ONE_TILE}
        inputs = self._processor(text=texts, padding=True, return_tensors="pt", **options)
        for (_, trace), mask in zip(batch, inputs["attention_mask"], strict=True):
            trace.input_tokens = int(mask.sum())
        longest = max(job.max_tokens for job in jobs)
        self._network.generate(
            **inputs,
            do_sample=False,
            min_new_tokens=longest,
            max_new_tokens=longest,
            streamer=_Recorder(batch),
        )


@contextmanager
def start(launch: Launch) -> Iterator[tuple[GenerateClient, None]]:
    yield GenerateClient(launch), None
