"""Follows the stubs of one Triton by their reports. `backend/lifeline.py` is the other end."""

import secrets
import socket
from contextlib import suppress
from dataclasses import dataclass

import msgspec

from despina.backend.lifeline import MAX_REPORT_BYTES, Report, State
from despina.engine.system.peers import trusted_peer


@dataclass
class Stub:
    """The process in which Triton runs one instance of one of our models."""

    process_id: int
    connection: socket.socket
    report: Report  # its latest
    has_ended: bool = False


class Stubs:
    """The socket on which the stubs report to `despina serve`, and those that have."""

    def __init__(self) -> None:
        self.address = f"despina-{secrets.token_hex(8)}"
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
        self._listener.bind("\0" + self.address)
        self._listener.listen()
        self._stubs: list[Stub] = []

    def update(self) -> list[Stub]:
        """Read all new reports without waiting, and return the stubs that have died since the last call."""
        self._accept()
        for stub in self._stubs:
            self._read(stub)
        dead = [stub for stub in self._stubs if stub.has_ended and stub.report.state != "unloading"]
        self._stubs = [stub for stub in self._stubs if not stub.has_ended]
        return dead

    def reports(self, *states: State) -> list[Report]:
        """Return the latest report of each living stub that is in one of `states`."""
        return [stub.report for stub in self._stubs if stub.report.state in states]

    def process_ids(self) -> set[int]:
        return {stub.process_id for stub in self._stubs}

    def hold_requests(self) -> bool:
        return any(stub.report.holds_requests for stub in self._stubs)

    def close(self) -> None:
        self._listener.close()
        for stub in self._stubs:
            stub.connection.close()

    def _accept(self) -> None:
        with suppress(BlockingIOError):
            while True:
                connection, _ = self._listener.accept()
                process_id = trusted_peer(connection)
                if process_id is not None:
                    self._stubs.append(Stub(process_id, connection, Report("", "loading")))
                else:
                    connection.close()

    def _read(self, stub: Stub) -> None:
        with suppress(BlockingIOError):
            while message := stub.connection.recv(MAX_REPORT_BYTES, socket.MSG_DONTWAIT):
                stub.report = msgspec.json.decode(message, type=Report)
            stub.has_ended = True
            stub.connection.close()
