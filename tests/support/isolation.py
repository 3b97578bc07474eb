"""Runs other people's programs in a network namespace, which has only loopback.

Unix sockets lead out of the namespace, to one port of ours, or into it. This file is also the program that
runs inside of it.
"""

import contextlib
import fcntl
import socket
import struct
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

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
        if far.connect_ex(address):
            return
        if family == socket.AF_INET:
            far.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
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


class Namespace:
    """A network for several programs. It and they end with this process at the latest."""

    def __init__(self):
        self.folder = tempfile.TemporaryDirectory()
        command = ["unshare", "--map-root-user", "--net", sys.executable, "-I", __file__, self.folder.name]
        self._keeper = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        # The kernel kills a program when the thread that started it ends, so one thread starts them all.
        self._starter = ThreadPoolExecutor(1)
        assert self._keeper.stdout.readline(), "`unshare --map-root-user --net` is not allowed"

    def start(self, command, **options):
        """Start `command` inside. The process that is returned is the command's own."""
        enter = ["nsenter", f"--target={self._keeper.pid}", "--user", "--net", "--preserve-credentials"]
        words = [*enter, "setpriv", "--pdeathsig=KILL", *map(str, command)]
        return self._starter.submit(subprocess.Popen, words, **options).result()

    def way_in(self, port):
        """Return the path of a new Unix socket, which leads to `port` of the loopback inside."""
        print(port, file=self._keeper.stdin, flush=True)
        return self._keeper.stdout.readline().strip()

    def close(self):
        self._starter.shutdown()
        self._keeper.communicate()
        self.folder.cleanup()


def run_tests_isolated(files, environment, root, scratch):
    """Run the tests in `files` from the folder `root`, in a namespace of their own. They must pass."""
    options = ["-q", "-p", "no:cacheprovider", f"--basetemp={scratch}/inside"]
    with contextlib.closing(Namespace()) as namespace:
        process = namespace.start(
            [sys.executable, "-m", "pytest", *options, *files],
            cwd=root,
            env=environment | {"HF_HUB_OFFLINE": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        output, _ = process.communicate()
    assert process.returncode == 0, output.decode(errors="replace")[-20_000:]


def bring_up_loopback():
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP_AND_RUNNING))


def _run_inside(path, port, *command):
    bring_up_loopback()
    _in_background(_forward, socket.create_server(("127.0.0.1", int(port))), socket.AF_UNIX, path)
    return subprocess.run(command, timeout=_SECONDS).returncode


def _keep_namespace(folder):
    """Open a way in for each port that is read, until the input ends."""
    bring_up_loopback()
    print("ready", flush=True)
    for number, port in enumerate(sys.stdin):
        path = f"{folder}/{number}"
        listener = socket.create_server(path, family=socket.AF_UNIX)
        _in_background(_forward, listener, socket.AF_INET, ("127.0.0.1", int(port)))
        print(path, flush=True)


if __name__ == "__main__":
    program = _keep_namespace if len(sys.argv) == 2 else _run_inside
    sys.exit(program(*sys.argv[1:]))
