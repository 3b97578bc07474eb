"""Runs the heats of peers.py, in which the engines take turns."""

import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from benchmarks import peers_servers
from benchmarks.peers_engines import PROGRAMS, Engine, heats
from benchmarks.peers_models import MODELS, VISION_MODEL, model_of
from benchmarks.peers_process import Server
from benchmarks.peers_record import Record, Result, Results
from benchmarks.peers_rows import ROWS, Row, Schedule, send
from benchmarks.peers_servers import Launch, Setup
from despina.bench.load import Client, Run
from despina.bench.workload import Job, Workload
from despina.errors import DespinaError

# Templates and first tokens differ a little among the engines. Another tile of an image would add more.
_SPARE_INPUT_TOKENS = 16


@dataclass(frozen=True)
class Plan:
    """What a run measures."""

    engines: list[Engine]
    rows: list[str]
    is_smoke: bool = False
    is_thorough: bool = False
    weighs: bool = True


@dataclass(frozen=True)
class Heat:
    rows: list[str]
    engines: list[Engine]


def _speculates(engine: Engine, has_bfloat16: bool) -> bool:
    """Return whether the engine stands for its program in the rows with speculation."""
    if engine.program == "llama.cpp":
        return engine.weights == ("BF16" if has_bfloat16 else "F16")
    return engine.program in PROGRAMS and engine.precision == "" and not engine.is_float32


def plan_heats(plan: Plan, size: str, has_bfloat16: bool) -> list[Heat]:
    """Return the heats for a model: those of plain text, then of images, then with speculation."""
    model = MODELS[size]
    engines = plan.engines
    rows = [row for row in plan.rows if ROWS[row].num_rounds(model) or plan.is_smoke]
    text_rows = [row for row in rows if not ROWS[row].has_images and not ROWS[row].prompts]
    image_rows = [row for row in rows if ROWS[row].has_images and not model.is_large]
    real_rows = [row for row in rows if ROWS[row].prompts]
    if size == "hybrid":
        engines = [engine for engine in engines if engine.program != "openvino"]  # it cannot read the file
        real_rows = []  # random weights write no real text
    seeing = [engine for engine in engines if not engine.reads_gguf]
    speculating = [engine for engine in engines if _speculates(engine, has_bfloat16)]
    planned = [Heat(text_rows, heat) for heat in heats(engines, model, has_bfloat16)]
    planned.append(Heat(image_rows, seeing))
    planned += [Heat(real_rows, heat) for heat in heats(speculating, model, has_bfloat16)]
    return [heat for heat in planned if heat.rows and heat.engines]


@dataclass(frozen=True)
class _Running:
    launch: Launch
    client: Client
    server: Server
    stack: ExitStack


class Race:
    """Runs the heats of one model, and adds their results to `record`."""

    def __init__(self, setup: Setup, plan: Plan, size: str, record: Record) -> None:
        self._setup = setup
        self._plan = plan
        self._size = size
        self._model = MODELS[size]
        self._results = record.by_size.setdefault(size, Results())
        self._errors = record.errors
        self._running: dict[Engine, _Running] = {}
        self._failed: set[Engine] = set()  # in this heat
        self._heat_number = 0
        self._input_tokens: dict[tuple[Job, ...], int] = {}

    def run(self, heat: Heat) -> None:
        """Run `heat`. An engine of the last heat stays loaded if this one needs it too."""
        self._heat_number += 1
        self._failed.clear()
        for row in heat.rows:
            launches = [self._launch(engine, ROWS[row]) for engine in heat.engines]
            self._load([launch for launch in launches if launch.engine not in self._failed])
            self._take_turns(row, [engine for engine in heat.engines if engine in self._running])

    def close(self) -> None:
        self._load([])

    def _launch(self, engine: Engine, row: Row) -> Launch:
        return Launch(
            self._setup,
            engine,
            model=VISION_MODEL if row.has_images else model_of(self._size, self._setup.folder),
            has_images=row.has_images,
            speculates=bool(row.prompts),
            has_one_slot=row.concurrency == 1 and self._setup.has_fixed_slots(engine),
        )

    def _load(self, launches: list[Launch]) -> None:
        """Leave just the servers of `launches` running."""
        for engine, running in list(self._running.items()):
            if running.launch not in launches:
                self._running.pop(engine).stack.close()
        for launch in launches:
            if launch.engine not in self._running:
                with self._noting_failure(launch.engine):
                    self._start(launch)

    def _start(self, launch: Launch) -> None:
        engine = launch.engine
        stack = ExitStack()
        client, server = stack.enter_context(peers_servers.start(launch))
        self._running[engine] = _Running(launch, client, server, stack)
        _say(f"{engine} started {launch.model} in {server.start_seconds:.1f} s")
        if engine.is_ours:
            server.wait_until_idle()
        else:
            server.pause()  # an idle peer may poll
        is_plain = not launch.has_images and not launch.speculates
        if self._plan.weighs and is_plain and engine not in self._results.engines("start"):
            self._weigh(engine, server)

    def _weigh(self, engine: Engine, server: Server) -> None:
        """Record the start, and the memory after one request."""
        length = 100 if self._model.is_large else 1000
        self._send(engine, Workload((length, length), (4, 4), seed=4).jobs(1))
        figures = {"start": server.start_seconds, "memory": server.gib()}
        if engine.is_ours:  # the peers reserve their KV caches, so what they use is not known
            bytes_per_value = 2 if self._running[engine].launch.uses_bfloat16 else 4
            figures["beyond-kv"] = (
                figures["memory"] - length * self._model.kv_values * bytes_per_value / 2**30
            )
        for name, figure in figures.items():
            self._results.results.append(Result(name, str(engine), self._heat_number, rounds=[figure]))

    def _send(self, engine: Engine, jobs: list[Job]) -> Run:
        running = self._running[engine]
        with running.server.awake():
            run = send(running.client, jobs)
        input_tokens = sum(trace.input_tokens or 0 for trace in run.traces)
        expected = self._input_tokens.setdefault(tuple(jobs), input_tokens)
        if abs(input_tokens - expected) > _SPARE_INPUT_TOKENS * len(jobs):
            raise DespinaError(f"it read {input_tokens} tokens where the first engine read {expected}")
        return run

    def _measure(self, row: str, engines: list[Engine], jobs: list[Job]) -> dict[Engine, float]:
        """Give each engine that still runs one turn."""
        figures = {}
        for engine in engines:
            if engine in self._running:
                with self._noting_failure(engine):
                    figures[engine] = ROWS[row].figure(self._send(engine, jobs))
        _say(f"{row}: " + ", ".join(f"{engine} {figure:.4g}" for engine, figure in figures.items()))
        return figures

    def _schedule(self, row: str) -> Schedule:
        if self._plan.is_smoke:
            return ROWS[row].smoke_schedule(self._heat_number)
        return ROWS[row].schedule(self._model, self._heat_number, self._plan.is_thorough)

    def _take_turns(self, row: str, engines: list[Engine]) -> None:
        """Run a row's rounds. The order flips in each, so that the machine's drift hits all alike."""
        schedule = self._schedule(row)
        results = {engine: Result(row, str(engine), self._heat_number) for engine in engines}
        newcomers = [engine for engine in engines if engine not in self._results.engines(row)]
        self._results.results += results.values()
        for engine in newcomers if schedule.warm_up else ():
            with self._noting_failure(engine):
                self._send(engine, schedule.warm_up)
        if schedule.trial:
            tried = [engine for engine in engines if not engine.is_ours or engine.reads_gguf]
            for engine, figure in self._measure(row, tried, schedule.trial).items():
                results[engine].trial = figure
        for jobs in schedule.rounds:
            engines = self._contenders(row, engines, newcomers)
            for engine, figure in self._measure(row, engines, jobs).items():
                results[engine].rounds.append(figure)
            engines.reverse()

    def _contenders(self, row: str, engines: list[Engine], newcomers: list[Engine]) -> list[Engine]:
        """Leave out the peers that are clearly slower, and those of ours that only ran again to meet them."""
        if self._plan.is_thorough:
            return list(engines)
        peers = [
            engine
            for engine in engines
            if not engine.is_ours and not self._results.is_clearly_slower(row, engine, self._plan.engines)
        ]
        ours = [
            engine
            for engine in engines
            if engine.is_ours and (engine in newcomers or any(map(engine.is_held_to, peers)))
        ]
        return [engine for engine in engines if engine in peers or engine in ours]

    @contextmanager
    def _noting_failure(self, engine: Engine) -> Iterator[None]:
        """Take an engine that fails out of the heat. The others' figures are still worth having."""
        try:
            yield
        except DespinaError as error:
            _say(f"{engine} failed: {error}")
            self._errors.setdefault(f"{engine} on {self._size}", str(error))
            self._failed.add(engine)
            if engine in self._running:
                self._running.pop(engine).stack.close()


def _say(message: str) -> None:
    print(time.strftime("%H:%M:%S"), message, file=sys.stderr, flush=True)
