"""Connects the instances of one model, so that a message which reaches one of them can reach all.

Triton gives a request to any one instance, and each instance is a process of its own. During a reload, the
old instances also live on until their requests end. So each listens on a Unix socket whose name holds the
server and the model. The names are abstract: they vanish with their process, however it ends.
"""

import contextlib
import hashlib
import os
import re
import socket
import threading
from collections.abc import Callable
from pathlib import Path

from despina.engine.system.peers import trusted_peer


def name_prefix(model: str) -> str:
    """Return how the sockets' names start for the instances of `model` in this server."""
    # Containers that share a network can have equal process ids, but never an equal namespace for them.
    namespace = os.stat("/proc/self/ns/pid").st_ino
    model_digest = hashlib.sha256(os.fsencode(model)).hexdigest()[:16]
    return f"despina-{namespace}-{os.getppid()}-{model_digest}-"


def _send_all(connection: socket.socket, message: bytes) -> None:
    connection.sendall(message)
    connection.shutdown(socket.SHUT_WR)


def _receive_all(connection: socket.socket) -> bytes:
    with connection.makefile("rb") as stream:
        return stream.read()


class Siblings:
    """This instance's socket, and its way to the other instances' sockets."""

    def __init__(self, model: str, answer: Callable[[bytes], bytes]) -> None:
        self._answer = answer
        self._prefix = name_prefix(model)
        self._own_name = f"{self._prefix}{os.getpid()}"
        self._listener = socket.create_server(f"\0{self._own_name}", family=socket.AF_UNIX)
        threading.Thread(target=self._accept, name="despina-siblings", daemon=True).start()

    def ask_all(self, message: bytes) -> list[bytes]:
        """Return every instance's answer to `message`, ours first. One that ends meanwhile gives none."""
        answers = [self._answer(message)]
        for name in self._other_names():
            with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
                connection.connect(f"\0{name}")
                if trusted_peer(connection) is not None:
                    _send_all(connection, message)
                    answers.append(_receive_all(connection))
        return [answer for answer in answers if answer]

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)  # which wakes the thread in `accept`
        self._listener.close()

    def _other_names(self) -> list[str]:
        sockets = Path("/proc/net/unix").read_text(errors="replace")
        names = set(re.findall(rf"@({self._prefix}\d+)$", sockets, re.MULTILINE))
        return sorted(names - {self._own_name})

    def _accept(self) -> None:
        with contextlib.suppress(OSError):  # the listener is closed
            while True:
                connection, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[connection], daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError), connection:
            if trusted_peer(connection) is not None:
                _send_all(connection, self._answer(_receive_all(connection)))
