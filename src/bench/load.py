"""The load generator: sends jobs at a concurrency or a rate, and records when their tokens arrive."""

import asyncio
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from tqdm import tqdm

from despina.bench.workload import Job
from despina.errors import DespinaError, describe


@dataclass
class Trace:
    """The timings and token counts of one request. Times are from `time.perf_counter`."""

    start: float
    times: list[float] = field(default_factory=list)  # of each response that carried tokens
    counts: list[int] = field(default_factory=list)  # how many it carried
    input_tokens: int | None = None
    error: str | None = None

    def add(self, count: int) -> None:
        if count > 0:
            self.times.append(time.perf_counter())
            self.counts.append(count)


@dataclass(frozen=True)
class Run:
    """One finished run of a workload."""

    traces: list[Trace]  # in the order of the jobs
    start: float
    seconds: float
    client_cpu_seconds: float


class Client(Protocol):
    """What the load generator needs of a server's client."""

    model: str  # known after `open`

    async def open(self) -> None:
        """Connect to the server. Raise DespinaError if the server or the model is not there."""

    async def stream(self, job: Job, trace: Trace) -> None:
        """Request exactly `job.max_tokens` greedy tokens, and record them in `trace`. Raise on failure."""

    async def close(self) -> None: ...


def run_load(
    client: Client,
    jobs: Sequence[Job],
    *,
    concurrency: int = 1,
    rate: float | None = None,
    warm_up: int = 0,
    seed: int = 0,
    timeout: float = 600,
    progress: bool = False,
) -> Run:
    """Send `jobs`, and time all but the first `warm_up`. A `rate` (requests/s) replaces `concurrency`."""

    async def send(job: Job, semaphore: asyncio.Semaphore, bar: tqdm) -> Trace:
        trace = Trace(time.perf_counter())
        try:
            async with asyncio.timeout(timeout):
                await client.stream(job, trace)
            trace.error = None if trace.counts else "the answer had no tokens"
        except TimeoutError:
            trace.error = f"the answer took over {timeout:g} s"
        except Exception as error:
            trace.error = describe(error)
        semaphore.release()
        bar.update()
        return trace

    async def send_all(label: str, jobs: Sequence[Job], rate: float | None) -> Run:
        semaphore = asyncio.Semaphore(len(jobs) if rate else concurrency)
        gaps = random.Random(seed)
        tasks = []
        with tqdm(desc=label, total=len(jobs), unit="request", leave=False, disable=not progress) as bar:
            cpu_start = time.process_time()
            start = due = time.perf_counter()
            for job in jobs:
                if rate:  # by the clock, so that a slow server does not lower the rate
                    await asyncio.sleep(due - time.perf_counter())
                    due += gaps.expovariate(rate)
                await semaphore.acquire()
                tasks.append(asyncio.create_task(send(job, semaphore, bar)))
            traces = await asyncio.gather(*tasks)
            return Run(traces, start, time.perf_counter() - start, time.process_time() - cpu_start)

    async def main() -> Run:
        try:
            await client.open()
            warmed = await send_all("warm-up", jobs[:warm_up], None)
            if warmed.traces and all(trace.error for trace in warmed.traces):
                raise DespinaError(f"the warm-up failed: {warmed.traces[0].error}")
            return await send_all("measuring", jobs[warm_up:], rate)
        finally:
            await client.close()

    return asyncio.run(main())
