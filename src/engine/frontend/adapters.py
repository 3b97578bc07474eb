"""The names of a model's LoRA adapters, which may change while it serves.

Each load gets a new number. A request keeps the number that it began with. An adapter is freed once it has no
name, no request and no open change.
"""

import hashlib
import itertools
import logging
import threading
import uuid
from collections import Counter
from dataclasses import dataclass

from despina.engine.config.runtime_lora import read_adapter_files
from despina.engine.executor.supervisor import Supervisor
from despina.engine.runner.commands import AddAdapter, RemoveAdapter
from despina.engine.system.memory import free_host_bytes
from despina.errors import EngineUnavailable, InvalidRequest, UnknownLoRA

logger = logging.getLogger(__name__)

_MAX_NAME_LENGTH = 256
_COPIES_PER_RANK = 6  # of an adapter's files, which the host may hold at the peak of a load
_CHANGE_SECONDS = 60  # after which a prepared change is cancelled, since its sender has probably died


@dataclass
class _Change:
    """A load that is under way. Where a model has several instances, all prepare it before any commits."""

    name: str
    number: int = 0  # 0 until the engine core has the adapter
    timer: threading.Timer | None = None


class AdapterRegistry:
    """Any thread may call its methods. They take the supervisor's lock, under which requests are made."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._lock = supervisor.lock
        self._settings = supervisor.load.settings
        self._first_names = list(supervisor.load.adapters)  # of those that the model started with
        self.numbers = {name: number for number, name in enumerate(self._first_names, 1)}
        self._new_numbers = itertools.count(len(self.numbers) + 1)
        self._num_users = Counter(self.numbers.values())  # by number: its name, requests and changes
        self._held: dict[int, int] = {}  # numbers, by the id of the parent request
        self._changes: dict[str, _Change] = {}  # by ticket

    def hold(self, parent_id: int, name: str | None) -> None:
        """Keep the adapter `name` for a request. Call this under the lock in which the name was looked up."""
        if name is not None:
            number = self.numbers[name]
            self._held[parent_id] = number
            self._num_users[number] += 1

    def release(self, parent_id: int) -> None:
        """Note that a request has ended. The engine core must have been sent its aborts."""
        number = self._held.pop(parent_id, None)
        if number is not None:
            with self._lock:
                self._let_go(number)

    def load(self, name: str, path: str, may_replace: bool, digest: str | None = None) -> None:
        """Load an adapter in one go. With a `digest` from `prepare`, its files must still be the same."""
        ticket = uuid.uuid4().hex
        found_digest = self.prepare(ticket, name, path, may_replace)
        if digest is not None and found_digest != digest:
            self.cancel(ticket)
            raise InvalidRequest(f"the files in {path!r:.200} have changed since they were loaded")
        self.commit(ticket)

    def unload(self, name: str) -> None:
        self._folder()  # which raises if the adapters are fixed
        with self._lock:
            self._refuse_if_changing(name)
            if name not in self.numbers:
                raise UnknownLoRA(f"The lora adapter {name!r:.300} cannot be found.")
            self._let_go(self.numbers.pop(name))
        logger.info("Unloaded the LoRA adapter %r", name)

    def prepare(self, ticket: str, name: str, path: str, may_replace: bool) -> str:
        """Give the engine core the adapter at `path`, still without a name. Return a digest of its files."""
        folder = self._folder()
        change = _Change(name)
        with self._lock:
            self._check_name(name, may_replace)
            if ticket in self._changes:
                raise InvalidRequest("another load has this ticket")
            self._changes[ticket] = change
        try:
            num_copies = _COPIES_PER_RANK * self._settings.tensor_parallel_size
            files = read_adapter_files(folder, path, max_bytes=free_host_bytes() / num_copies)
            digests = [hashlib.sha256(content.data).hexdigest() for content in files.values()]
            command = AddAdapter(next(self._new_numbers), name, path, files)
            self._add(ticket, change, command)
        except BaseException:
            self.cancel(ticket)
            raise
        return " ".join(digests)

    def commit(self, ticket: str) -> bool:
        """Give the prepared adapter its name. Return False if none is prepared under `ticket`."""
        with self._lock:
            change = self._close(ticket)
            if change is None:
                return False
            replaced = self.numbers.get(change.name)
            self.numbers[change.name] = change.number
            if replaced:
                self._let_go(replaced)
        logger.info("Loaded the LoRA adapter %r", change.name)
        return True

    def cancel(self, ticket: str) -> None:
        """End a change that has not been committed, at any stage."""
        with self._lock:
            change = self._close(ticket)
            if change:
                self._let_go(change.number)

    def _close(self, ticket: str) -> _Change | None:
        """Forget a change, and return it if it was prepared. One that is under way cleans up by itself."""
        change = self._changes.pop(ticket, None)
        if change is None or change.timer is None:
            return None
        change.timer.cancel()
        return change

    def _folder(self) -> str:
        if self._settings.runtime_lora_dir is None:
            raise InvalidRequest("this model's adapters are fixed; set `runtime_lora_dir` to change them")
        return self._settings.runtime_lora_dir

    def _check_name(self, name: str, may_replace: bool) -> None:
        if not (0 < len(name) <= _MAX_NAME_LENGTH and name.isprintable()):
            raise InvalidRequest(f"`lora_name` must have 1 to {_MAX_NAME_LENGTH} printable characters")
        self._refuse_if_changing(name)
        if name in self.numbers and not may_replace:
            raise InvalidRequest(
                f"The lora adapter {name!r} has already been loaded. To replace it, set `load_inplace`"
            )

    def _refuse_if_changing(self, name: str) -> None:
        if any(change.name == name for change in self._changes.values()):
            raise InvalidRequest(f"the LoRA adapter {name!r} is being loaded; try again once that is done")

    def _add(self, ticket: str, change: _Change, command: AddAdapter) -> None:
        """Give the engine core an adapter, wait for its answer, and mark `change` as prepared."""
        supervisor = self._supervisor
        with self._lock:
            num_restarts = supervisor.num_restarts
            answer = supervisor.control(command)
        try:
            refusal = answer.result()
            if refusal:
                raise InvalidRequest(f"the LoRA adapter {change.name!r} cannot be used: {refusal}")
            with self._lock:
                if supervisor.num_restarts != num_restarts:
                    raise EngineUnavailable("the engine restarted while the adapter was loaded; try again")
                if self._changes.get(ticket) is not change:
                    raise InvalidRequest("the load of the adapter was called off")
                commands = [*supervisor.load.commands, command]  # which a restarted core is given
                supervisor.load = supervisor.load._replace(commands=commands)
                self._num_users[command.number] = 1
                change.number = command.number
                change.timer = threading.Timer(_CHANGE_SECONDS, self.cancel, (ticket,))
                change.timer.daemon = True
                change.timer.start()
        except BaseException:
            supervisor.control(RemoveAdapter(command.number))  # the core may have it all the same
            raise

    def _let_go(self, number: int) -> None:
        """Count one user less. After the last, free the adapter, and leave it out of any restart."""
        self._num_users[number] -= 1
        if self._num_users[number]:
            return
        del self._num_users[number]
        load = self._supervisor.load
        commands = [command for command in load.commands if command.number != number]
        folders = dict(load.adapters)
        if number <= len(self._first_names):
            folders[self._first_names[number - 1]] = ""  # the later ones keep their numbers
        self._supervisor.load = load._replace(adapters=folders, commands=commands)
        self._supervisor.control(RemoveAdapter(number))
