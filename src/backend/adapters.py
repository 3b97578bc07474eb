"""The control messages that load and unload LoRA adapters. gateway/adapters.py sends them."""

import contextlib
import logging
import threading
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, TypeVar

import msgspec

from despina.backend.adapter_record import AdapterRecord, Entry
from despina.backend.control import Handler
from despina.engine.config.settings import Settings
from despina.engine.frontend.adapters import AdapterRegistry
from despina.errors import DespinaError, InvalidRequest, UnknownLoRA

logger = logging.getLogger(__name__)

_Body = TypeVar("_Body")


class _Prepare(msgspec.Struct):
    ticket: str
    name: str
    path: str
    may_replace: bool


class _Commit(msgspec.Struct):
    """The second half of a load. It repeats the first, for an instance that has started in between."""

    ticket: str
    name: str
    path: str
    digest: str


class AdapterChanges:
    """Keeps one instance's adapters equal to those of the model's other instances, past and present."""

    def __init__(
        self, registry: AdapterRegistry, model: str, settings: Settings, listed_folders: Mapping[str, str]
    ) -> None:
        self._registry = registry
        self._model = model
        self._settings = settings
        self._listed_folders = listed_folders
        self._has_caught_up = threading.Event()

    def handlers(self) -> dict[str, Handler]:
        return {
            "prepare_adapter": self._handler(_Prepare, self._prepare),
            "commit_adapter": self._handler(_Commit, self._commit),
            "cancel_adapter": self._handler(str, self._registry.cancel),
            "unload_adapter": self._handler(str, self._unload),
        }

    def catch_up(self) -> None:
        """Redo the recorded changes. Call this once messages arrive, so that no change falls in between."""
        try:
            if self._settings.runtime_lora_dir:
                for entry in self._record.read():
                    self._redo(entry)
        finally:
            self._has_caught_up.set()

    @cached_property
    def _record(self) -> AdapterRecord:
        return AdapterRecord([self._model, self._settings.model, self._settings.revision])

    def _handler(self, body_type: type[_Body], act: Callable[[_Body], str | None]) -> Handler:
        """Make a handler that checks its body, and then calls `act` with it.

        An unknown name is answered and not raised, since the gateway gives it a status of its own.
        """

        def handle(body: Any) -> dict[str, str | None]:
            self._has_caught_up.wait()
            try:
                checked_body = msgspec.convert(body, body_type)
                return {"result": act(checked_body)}
            except msgspec.ValidationError as error:
                raise InvalidRequest(f"the control message is not valid: {error}") from error
            except UnknownLoRA as error:
                return {"not_found": str(error)}

        return handle

    def _prepare(self, body: _Prepare) -> str:
        return self._registry.prepare(body.ticket, body.name, body.path, body.may_replace)

    def _commit(self, body: _Commit) -> None:
        if not self._registry.commit(body.ticket):
            self._load_or_drop(body.name, body.path, body.digest)
        listed_folder = self._listed_folders.get(body.name)
        self._record.write(Entry(body.name, listed_folder, body.path, body.digest))

    def _unload(self, name: str) -> None:
        entry = Entry(name, self._listed_folders.get(name))
        try:
            self._registry.unload(name)
        except UnknownLoRA:  # it may be one that could not be loaded again
            self._record.write(entry)
            raise
        self._record.write(entry)

    def _redo(self, entry: Entry) -> None:
        if entry.listed_folder != self._listed_folders.get(entry.name):
            logger.warning("multi_lora.json has changed for %r, and overrides its last change", entry.name)
        elif entry.path is None:
            self._registry.unload(entry.name)
        else:
            try:
                self._load_or_drop(entry.name, entry.path, entry.digest)
            except InvalidRequest as error:
                logger.error("%s", error)

    def _load_or_drop(self, name: str, path: str, digest: str) -> None:
        """Give `name` the weights that it has elsewhere, or else none, so that no request gets others."""
        try:
            self._registry.load(name, path, may_replace=True, digest=digest)
        except DespinaError as error:
            with contextlib.suppress(UnknownLoRA):
                self._registry.unload(name)
            raise InvalidRequest(
                f"A new instance does not serve the LoRA adapter {name!r} until it is loaded again: {error}"
            ) from error
