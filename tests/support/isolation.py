"""Runs other people's programs in a network namespace, from which only one port of ours can be reached.

A Unix socket leads out of the namespace. This file is also the program that runs inside of it.
"""

import contextlib
import fcntl
import socket
import struct
import subprocess
import sys
import tempfile
import threading

_SET_INTERFACE_FLAGS = 0x8914
_UP_AND_RUNNING = 0x41
_SECONDS = 300


def _in_background(work, *arguments):
    threading.Thread(target=work, args=arguments, daemon=True).start()


def _copy(source, target):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_WR)


def _join(near, family, address):
    with near, socket.socket(family) as far:
        far.connect(address)
        _in_background(_copy, near, far)
        _copy(far, near)


def _forward(listener, family, address):
    with contextlib.suppress(OSError):  # the listener has been shut down
        while True:
            _in_background(_join, listener.accept()[0], family, address)


def run_isolated(command, port, environment, folder=None):
    """Run `command`, which must succeed, and return its output."""
    with tempfile.TemporaryDirectory() as place, socket.socket(socket.AF_UNIX) as listener:
        path = f"{place}/way-out"
        listener.bind(path)
        listener.listen()
        _in_background(_forward, listener, socket.AF_INET, ("127.0.0.1", port))
        inside = [sys.executable, "-I", __file__, path, str(port), *map(str, command)]
        try:
            finished = subprocess.run(
                ["unshare", "--map-root-user", "--net", *inside],
                env=environment,
                cwd=folder,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
            )
        finally:
            listener.shutdown(socket.SHUT_RDWR)
    assert finished.returncode == 0, finished.stdout[-3000:] + finished.stderr[-3000:]
    return finished.stdout


def bring_up_loopback():
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP_AND_RUNNING))


def _run_inside(path, port, *command):
    bring_up_loopback()
    _in_background(_forward, socket.create_server(("127.0.0.1", int(port))), socket.AF_UNIX, path)
    return subprocess.run(command, timeout=_SECONDS).returncode


if __name__ == "__main__":
    sys.exit(_run_inside(*sys.argv[1:]))
