"""Serves the endpoints behind a worker's `/v1/loras`, by which Dynamo loads and unloads LoRA adapters."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any
from urllib.parse import unquote

import msgspec

from despina.dynamo.model_card import ModelCard
from despina.engine.frontend.adapters import AdapterRegistry
from despina.errors import DespinaError, InvalidRequest

Answer = dict[str, Any]
Handler = Callable[[Any], AsyncIterator[Answer]]

_SCHEME = "file://"


class _Source(msgspec.Struct, forbid_unknown_fields=True):
    uri: str


class _Unload(msgspec.Struct, forbid_unknown_fields=True):
    lora_name: str


class _Load(_Unload):
    source: _Source


class AdapterEndpoints:
    """Keeps the front end's list of models in step with the engine's adapters."""

    def __init__(self, registry: AdapterRegistry, card: ModelCard) -> None:
        self._registry = registry
        self._card = card
        self._uris: dict[str, str] = {}  # of the adapters that were loaded here, by name
        self._lock = asyncio.Lock()

    def handlers(self) -> dict[str, Handler]:
        """Return the endpoints by Dynamo's names for them."""
        actions = {"load_lora": self._load, "unload_lora": self._unload, "list_loras": self._list}
        return {name: self._as_handler(action) for name, action in actions.items()}

    async def register_first(self) -> None:
        """Register the adapters that the model started with."""
        for name, number in list(self._registry.numbers.items()):
            self._refuse_base_name(name)
            await self._card.register_adapter(name, number)

    def _as_handler(self, action: Callable[[Any], Awaitable[Answer]]) -> Handler:
        async def handle(request: Any) -> AsyncIterator[Answer]:
            try:
                async with self._lock:
                    answer = {"status": "success", **await action(request)}
            except (DespinaError, msgspec.ValidationError) as error:
                answer = {"status": "error", "message": str(error)}
            yield answer

        return handle

    def _refuse_base_name(self, name: str) -> None:
        if name in self._card.names:
            raise InvalidRequest(f"the LoRA adapter {name!r} has the name of the base model")

    async def _load(self, request: Any) -> Answer:
        asked = msgspec.convert(request, _Load)
        name = asked.lora_name
        uri = asked.source.uri
        self._refuse_base_name(name)
        if not uri.startswith(_SCHEME):
            raise InvalidRequest(f"`source.uri` must start with {_SCHEME}, since adapters are not downloaded")
        if self._uris.get(name) != uri:  # Kubernetes' operator repeats its requests
            path = unquote(uri.removeprefix(_SCHEME))
            await asyncio.to_thread(self._registry.load, name, path, may_replace=False)
            try:
                await self._card.register_adapter(name, self._registry.numbers[name])
            except DespinaError:
                self._registry.unload(name)
                raise
            self._uris[name] = uri
        return {"lora_name": name, "lora_id": self._registry.numbers[name]}

    async def _unload(self, request: Any) -> Answer:
        name = msgspec.convert(request, _Unload).lora_name
        self._registry.unload(name)
        self._uris.pop(name, None)
        await self._card.unregister_adapter(name)
        return {"lora_name": name}

    async def _list(self, _request: Any) -> Answer:
        numbers = dict(self._registry.numbers)
        return {"loras": numbers, "count": len(numbers)}
