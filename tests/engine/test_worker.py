"""The engine's process says why it exits."""

import socket
import subprocess
import sys

from despina.engine.executor.messages import Ended
from despina.engine.system.channel import Channel

LISTEN = """
import socket, sys, types
from despina.engine import worker

channel = worker.CoreChannel(socket.socket(fileno=int(sys.argv[1])))
worker._listen(channel, types.SimpleNamespace(receive=print))
"""


class Unreadable:
    def __reduce__(self):
        return int, ("no number",)


def test_an_unreadable_message_is_a_failure_with_its_cause():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        channel = Channel(ours)
        channel.send(Unreadable())
        command = [sys.executable, "-c", LISTEN, str(theirs.fileno())]
        finished = subprocess.run(command, pass_fds=[theirs.fileno()], capture_output=True, timeout=180)
        assert finished.returncode == 1 and b"Traceback" in finished.stderr
        ended = channel.receive()
    assert isinstance(ended, Ended)
    assert "could not take a message: ValueError" in ended.cause and "no number" in ended.cause
