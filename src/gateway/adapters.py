"""vLLM's routes that load and unload LoRA adapters. The backend decides what may be read."""

import asyncio
import contextlib
import uuid
from collections.abc import Coroutine
from functools import partial
from typing import Any

import msgspec

from despina.gateway.adapter_turns import AdapterTurns
from despina.gateway.calls import CallGroup
from despina.gateway.errors import ApiError
from despina.gateway.fields import Fields
from despina.gateway.models import ModelDirectory
from despina.gateway.triton import Triton
from despina.gateway.watchdog import Watchdog

_MAX_LENGTH = 4096  # of a name or a path; Linux takes no longer path


def _take_text(fields: Fields, key: str) -> str:
    text: str = fields.take(key, str)
    if not 0 < len(text) <= _MAX_LENGTH:
        raise ApiError(400, f"`{key}` must have 1 to {_MAX_LENGTH} characters", key)
    return text


class AdapterRoutes:
    """The routes that load and unload LoRA adapters, on every instance of a model or on none."""

    def __init__(self, triton: Triton, directory: ModelDirectory, watchdog: Watchdog) -> None:
        self._turns = AdapterTurns()
        self._triton = triton
        self._directory = directory
        self._watchdog = watchdog

    async def load(self, fields: Fields) -> str:
        name = _take_text(fields, "lora_name")
        path = _take_text(fields, "lora_path")
        may_replace = fields.take("load_inplace", bool, default=False)
        model_name = fields.take("model", str, None)
        fields.refuse("is_3d_lora_weight", [False])  # a layout of weights for routed experts
        fields.refuse_the_rest()
        model = await self._choose_model(model_name)
        await self._run_to_end(self._load(model, name, path, may_replace))
        return f"Success: LoRA adapter '{name}' added successfully."

    async def unload(self, fields: Fields) -> str:
        name = _take_text(fields, "lora_name")
        model_name = fields.take("model", str, None)
        fields.take("lora_int_id", int, None)  # vLLM goes by the name alone too
        fields.take("lora_path", str, None)  # some clients send the body that they loaded with
        fields.refuse_the_rest()
        model = await self._choose_model(model_name, adapter_name=name)
        await self._run_to_end(self._unload(model, name))
        return f"Success: LoRA adapter '{name}' removed successfully."

    def keep_lists_whole(self, fields: Fields, calls: CallGroup) -> None:
        """If the request in `fields` has an adapter, let no change come between the prompts of its list."""
        name = fields.peek("lora_name")
        if name is not None:
            with contextlib.suppress(msgspec.DecodeError, UnicodeError):  # the backend refuses such a name
                calls.list_turn = partial(self._turns.for_list, msgspec.json.decode(name, type=str))

    async def _choose_model(self, model_name: str | None, adapter_name: str | None = None) -> str:
        """Return Triton's name of the model that is meant. vLLM's bodies name none, as it serves one."""
        targets = await self._directory.list()
        if model_name is not None:
            if model_name not in targets:
                raise ApiError(404, f"no model `{model_name:.200}` is ready", "model", "model_not_found")
            return targets[model_name].model
        if not targets:
            raise ApiError(503, "no model is ready")
        models = sorted({target.model for target in targets.values() if target.loads_adapters})
        if not models:
            raise ApiError(404, "this route is off, since no ready model has the setting `runtime_lora_dir`")
        if adapter_name is not None:
            target = targets.get(adapter_name)
            return target.model if target else models[0]  # which then says that it has no such adapter
        if len(models) > 1:
            raise ApiError(400, f"`model` is required, since each of {models} loads adapters", "model")
        return models[0]

    async def _run_to_end(self, change: Coroutine[Any, Any, None]) -> None:
        """Run `change` whatever becomes of the HTTP request, so that it is never left half done."""
        await asyncio.shield(self._triton.run_in_background(change))

    async def _load(self, model: str, name: str, path: str, may_replace: bool) -> None:
        """Give the adapter to every instance, or to none: all read it before any gives it the name."""
        async with self._turns.for_change(name):
            taken = (await self._directory.list()).get(name)
            if taken and (taken.model, taken.lora_name) != (model, name):
                raise ApiError(
                    400, f"the name `{name:.200}` belongs to the model `{taken.model}`", "lora_name"
                )
            ticket = uuid.uuid4().hex
            load = {"ticket": ticket, "name": name, "path": path}
            try:
                answers = await self._control(model, "prepare_adapter", load | {"may_replace": may_replace})
                await self._control(model, "commit_adapter", load | {"digest": _common_digest(answers)})
            except ApiError:
                with contextlib.suppress(ApiError):  # an instance that misses this cancels by itself
                    await self._control(model, "cancel_adapter", ticket)
                raise
            finally:
                self._directory.refresh()

    async def _unload(self, model: str, name: str) -> None:
        async with self._turns.for_change(name):
            try:
                answers = await self._control(model, "unload_adapter", name)
            finally:
                self._directory.refresh()
        if all("not_found" in answer for answer in answers):  # an instance that is new may lack it
            raise ApiError(404, answers[0]["not_found"], "lora_name")

    async def _control(self, model: str, kind: str, body: Any) -> list[dict[str, str]]:
        """Send a control message, and wait for as long as the model lives."""
        death: asyncio.Future[ApiError] = asyncio.get_running_loop().create_future()

        def on_death(error: ApiError) -> None:
            if not death.done():
                death.set_result(error)

        answers = asyncio.create_task(self._triton.control(model, kind, body))
        outcomes: list[asyncio.Future[Any]] = [answers, death]
        with self._watchdog.watching(model, on_death):
            await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
        if answers.done():
            return answers.result()
        answers.cancel()
        raise death.result()


def _common_digest(answers: list[dict[str, str]]) -> str:
    """Return the digest of the files that the instances have read, which must be the same for all."""
    for answer in answers:
        if "not_found" in answer:
            raise ApiError(404, answer["not_found"], "lora_path")
    if len({answer["result"] for answer in answers}) > 1:
        raise ApiError(409, "the adapter's files changed while the model's instances read them", "lora_path")
    return answers[0]["result"]
