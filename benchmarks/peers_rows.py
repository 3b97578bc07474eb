"""The rows of peers.py: their requests, and the figure that each measures."""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from pydoc_data.topics import topics

from benchmarks.peers_models import Model
from despina.bench.load import Client, Run, run_load
from despina.bench.report import summarise
from despina.bench.workload import Job, Workload
from despina.errors import DespinaError

# Each round has its own text, since a server may remember the n-grams of earlier requests.
_PASSAGES = (" ".join(topics[name].split()[5:135]) for name in ("objects", "customization", "types"))
_EDITS = tuple(
    f'Copy this text, but replace the word "object" by "item". Give only the new text.\n\n{passage}'
    for passage in _PASSAGES
)
_FREE_WRITING = (
    "Write a short story about a lighthouse keeper.",
    "Explain to a child why the sky is blue, and why sunsets are red.",
    "What should I consider when I choose a first bicycle?",
)
_CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"  # SmolLM2's template


def output_rate(run: Run) -> float:
    return summarise(run)["tokens_per_second"]


def first_token_rate(run: Run) -> float:
    (trace,) = run.traces
    return 1 / (trace.times[0] - trace.start)


def input_rate(run: Run) -> float:
    return run.traces[0].input_tokens * first_token_rate(run)


def decode_rate(run: Run) -> float:
    """Return the tokens a second after the first response, so that the prompt's time is left out."""
    (trace,) = run.traces
    if len(trace.times) < 2:
        raise DespinaError("it sent all its tokens in one response")
    return sum(trace.counts[1:]) / (trace.times[-1] - trace.times[0])


@dataclass(frozen=True)
class Schedule:
    """The requests of a row in one heat."""

    warm_up: list[Job]
    trial: list[Job]  # a short round that shows which peers are clearly slower; it may be empty
    rounds: list[list[Job]]


@dataclass(frozen=True)
class Row:
    label: str
    figure: Callable[[Run], float]
    workload: Workload
    small_rounds: int  # 0 leaves the row out for such a model
    large_rounds: int
    concurrency: int = 1  # a round is this many requests, at once
    shorter: Workload | None = None  # for a large model, unless the run is thorough
    trial: Workload | None = None  # likewise
    prompts: tuple[str, ...] = ()  # real ones, which are answered with speculation

    @property
    def has_images(self) -> bool:
        return self.workload.media == "image"

    def num_rounds(self, model: Model) -> int:
        return self.large_rounds if model.is_large else self.small_rounds

    def _jobs(self, workload: Workload, count: int, heat: int) -> list[Job]:
        """Return jobs whose lengths are alike in every heat, but which no cache has seen."""
        jobs = workload.jobs(count, [_CHAT.format(prompt) for prompt in self.prompts])
        if self.prompts:
            return jobs
        shuffler = random.Random(heat)
        for index, job in enumerate(jobs):
            words = job.text.split()
            shuffler.shuffle(words)
            jobs[index] = replace(job, text=" ".join(words))
        return jobs

    def _warm_up(self, model: Model, count: int, heat: int) -> list[Job]:
        if model.is_large or count > 1:
            return Workload((2, 2), (3, 3), seed=100).jobs(count)
        workload = replace(self.workload, seed=self.workload.seed + 100)
        return _cut(self._jobs(workload, count, heat))

    def schedule(self, model: Model, heat: int, is_thorough: bool) -> Schedule:
        count = self.concurrency
        workload = self.workload
        trial = []
        if model.is_large and not is_thorough:
            workload = self.shorter or workload
            if self.trial:
                trial = self._jobs(self.trial, count, heat)
        jobs = self._jobs(workload, self.num_rounds(model) * count, heat)
        rounds = [jobs[first : first + count] for first in range(0, len(jobs), count)]
        return Schedule(self._warm_up(model, count, heat), trial, rounds)

    def smoke_schedule(self, heat: int) -> Schedule:
        jobs = self._jobs(self.workload, min(self.concurrency, 2), heat)
        return Schedule(warm_up=[], trial=[], rounds=[_cut(jobs, max_tokens=12)])


def _cut(jobs: list[Job], max_tokens: int = 4) -> list[Job]:
    return [replace(job, max_tokens=min(job.max_tokens, max_tokens)) for job in jobs]


# Each workload has its own seed, so that none finds another's prompts in a cache.
ROWS = {
    "one-stream": Row(
        "One stream, tok/s",
        output_rate,
        Workload((8, 8), (128, 128)),
        small_rounds=5,
        large_rounds=3,
        shorter=Workload((8, 8), (32, 32)),
    ),
    "prefill": Row(
        "Prefill of 1,000, tok/s",
        input_rate,
        Workload((1000, 1000), (1, 1), seed=2),
        small_rounds=5,
        large_rounds=2,
        trial=Workload((200, 200), (1, 1), seed=6),
    ),
    "32-streams": Row(
        "32 streams, tok/s",
        output_rate,
        Workload(seed=1),
        small_rounds=3,
        large_rounds=1,
        concurrency=32,
        shorter=Workload((16, 64), (16, 64), seed=1),
        trial=Workload((5, 5), (5, 5), seed=7),
    ),
    "new-image": Row(
        "New images a second",
        first_token_rate,
        Workload((8, 8), (1, 1), "image", seed=3),
        small_rounds=7,
        large_rounds=0,
    ),
    "edit": Row(
        "An edit with n-grams, tok/s",
        decode_rate,
        Workload(output_tokens=(96, 96)),
        small_rounds=0,
        large_rounds=len(_EDITS),
        prompts=_EDITS,
    ),
    "free-writing": Row(
        "Free writing with n-grams, tok/s",
        decode_rate,
        Workload(output_tokens=(48, 48)),
        small_rounds=0,
        large_rounds=len(_FREE_WRITING),
        prompts=_FREE_WRITING,
    ),
}


def send(client: Client, jobs: list[Job]) -> Run:
    """Send `jobs` at once. Raise DespinaError unless the server does just the work that they ask for."""
    run = run_load(client, jobs, concurrency=len(jobs))
    summary = summarise(run)
    wanted = sum(job.max_tokens for job in jobs)
    if summary["failed"] or summary["output_tokens"] != wanted:
        raise DespinaError(f"it made {summary['output_tokens']} of {wanted} tokens: {summary['errors']}")
    return run
