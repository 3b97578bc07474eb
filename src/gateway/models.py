"""The names that clients may give as `model`: Triton's own, each `served_model_name`, and LoRA adapters'."""

import asyncio
import contextlib
import time
from typing import Any, NamedTuple

import msgspec
from cachetools import TTLCache

from despina.gateway.calls import CallGroup
from despina.gateway.errors import ApiError
from despina.gateway.triton import Triton
from despina.gateway.watchdog import Watchdog

_FRESH_SECONDS = 2  # after a model is loaded or unloaded, its other names may be this late
_ANSWER_SECONDS = 2


class Target(NamedTuple):
    """The model and adapter that serve a name."""

    model: str  # Triton's name
    lora_name: str | None = None
    max_model_len: int | None = None
    loads_adapters: bool = False


class _Question(NamedTuple):
    """A question to a model about itself, which may still be open."""

    task: asyncio.Task[None]
    deadline: float  # after which no listing waits for the answer


async def query(calls: CallGroup, model: str, questions: list[dict[str, Any]]) -> list[Any]:
    """Send `model` each of `questions` as a `tokenizer_request`, and return the answers."""
    requests = [{"tokenizer_request": msgspec.json.encode(question)} for question in questions]
    answers = {}
    async for delta in calls.infer(model, requests):
        answers[delta.prompt_index] = delta.text
    return [msgspec.json.decode(answers[index]) for index in range(len(questions))]


async def query_one(calls: CallGroup, model: str, question: dict[str, Any]) -> Any:
    """Send `model` a single `tokenizer_request`. The empty one asks the model about itself."""
    (answer,) = await query(calls, model, [question])
    return answer


class ModelDirectory:
    """Finds what serves a name. It asks the models for their names, and remembers the answers briefly."""

    def __init__(self, triton: Triton, watchdog: Watchdog) -> None:
        self._triton = triton
        self._watchdog = watchdog
        self._known: dict[str, dict[str, Any]] = {}  # what each model last said of itself
        self.refresh()

    def refresh(self) -> None:
        """Let the next look-up ask anew. Those under way may have been answered before a change."""
        self._recent: TTLCache[str, Target] = TTLCache(1024, _FRESH_SECONDS)
        self._listing: asyncio.Task[dict[str, Target]] | None = None
        self._questions: dict[str, _Question] = {}

    async def find(self, name: str) -> Target:
        """Return what serves `name`. An unknown one is passed on, for Triton to say why it is not served."""
        recent = self._recent  # after a refresh, what is found here goes with the old cache
        target = recent.get(name)
        if target:
            return target
        if await self._triton.is_ready(name):
            target = Target(name)
        else:
            with contextlib.suppress(ApiError):
                targets = await self.list()
                target = targets.get(name)
        if target is None:
            return Target(name)
        recent[name] = target
        return target

    async def only(self) -> str:
        """Return the model for a request that names none. There must be exactly one."""
        models = await self._triton.streaming_models()
        if len(models) != 1:
            raise ApiError(400, f"`model` is required, since {len(models)} models are served", "model")
        return next(iter(models))

    async def list(self) -> dict[str, Target]:
        """Return every name. Requests that ask at the same time share one listing."""
        if self._listing is None or self._listing.done():
            self._listing = asyncio.create_task(self._list())
        return await asyncio.shield(self._listing)

    async def _list(self) -> dict[str, Target]:
        """Ask the models, and list their names. Of two equal names, Triton's own wins, or else the first."""
        models = await self._triton.streaming_models()
        ours = {model for model, kind in models.items() if kind.is_despinas}
        await asyncio.gather(*map(self._update, ours))
        for gone in self._known.keys() - ours:
            del self._known[gone]
        for gone in self._questions.keys() - ours:
            del self._questions[gone]

        targets: dict[str, Target] = {}
        for model in models:
            facts = self._known.get(model, {})
            # Clients cut their texts by this, and an embedder may take fewer tokens than its context holds.
            length_name = "max_model_len" if facts.get("generates", True) else "max_input_tokens"
            own = Target(
                model,
                max_model_len=facts.get(length_name),
                loads_adapters=facts.get("loads_adapters", False),
            )
            for name in [*facts.get("served_model_names", ()), model]:
                if name == model or name not in models:
                    targets.setdefault(name, own)
            for name in facts.get("lora_names", ()):
                if name not in models:
                    targets.setdefault(name, own._replace(lora_name=name))
        return targets

    async def _update(self, model: str) -> None:
        """Ask `model` about itself. One that does not answer in time keeps the names that it had.

        It is not asked again while a question is open, so a dead model gathers no calls, and delays a listing
        only until that question's deadline. The watchdog ends the call.
        """
        question = self._questions.get(model)
        if question is None or question.task.done():
            task = self._triton.run_in_background(self._ask(model))
            question = _Question(task, deadline=time.monotonic() + _ANSWER_SECONDS)
            self._questions[model] = question
        seconds_left = max(0, question.deadline - time.monotonic())
        await asyncio.wait([question.task], timeout=seconds_left)

    async def _ask(self, model: str) -> None:
        with contextlib.suppress(ApiError):
            calls = CallGroup(self._triton, watchdog=self._watchdog)
            facts = await query_one(calls, model, question={})
            # After a refresh, a newer question may be out. This answer is then only better than none.
            latest = self._questions.get(model)
            is_outdated = latest is not None and latest.task is not asyncio.current_task()
            if not is_outdated or model not in self._known:
                self._known[model] = facts
