"""The device's queue of work, with its events and graphs.

Work runs as soon as it is queued. But a copy between the host and the device counts as unfinished until the
host has waited for it, as it may be on a GPU.
"""

import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from tests.support.emulated_gpu.kernel import GpuFault

Work = Callable[[], None]
POISON = 0xFF  # a NaN in every float type, and -1 in the integers


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.detach().contiguous().view(-1).view(torch.uint8)


def addresses_of(tensor: Tensor) -> range:
    return range(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes)


class Stream:
    """All of the device's streams, as one."""

    def __init__(self) -> None:
        self.captured: list[Work] | None = None  # the work of the graph that is being captured
        self.warns_of_waits = False
        self.num_waits = 0  # for all queued work; waiting for an event does not count
        self.num_replays = 0
        self._unfinished = deque[Work]()
        self._num_finished = 0
        self._downloads = deque[tuple[int, range]]()  # the unfinished: each one's number, and its addresses

    def submit(self, work: Work) -> None:
        if self.captured is None:
            work()
        else:
            self.captured.append(work)

    def wait(self, cause: str) -> None:
        """Have the host wait for all queued work, because of `cause`."""
        self._refuse_in_capture(cause)
        if self.warns_of_waits:
            warnings.warn(f"called a synchronizing CUDA operation: {cause}", stacklevel=2)
        self.num_waits += 1
        self._finish(self._num_finished + len(self._unfinished))

    def upload(self, source: Tensor) -> None:
        """Note a copy from pinned memory, which must stay as it is until the copy has been waited for."""
        self._refuse_in_capture("a copy from the host")
        sent = _bytes_of(source).clone()

        def finish() -> None:
            if not torch.equal(_bytes_of(source), sent):
                raise GpuFault("a pinned buffer was reused before its copy to the device was waited for")

        self._unfinished.append(finish)

    def download(self, target: Tensor) -> None:
        """Note a copy to pinned memory, and hide its result until it has been waited for."""
        self._refuse_in_capture("a copy to the host")
        result = target.clone()
        target.copy_(torch.full_like(_bytes_of(result), POISON).view(result.dtype).view(result.shape))
        self._unfinished.append(lambda: target.copy_(result))
        self._downloads.append((self._num_finished + len(self._unfinished), addresses_of(target)))

    def finish_downloads_to(self, source: Tensor) -> None:
        """The device is about to read `source`, so it sees what it has copied there before."""
        read = addresses_of(source)
        for number, written in list(self._downloads):
            if written.start < read.stop and read.start < written.stop:
                self._finish(number)

    def record_event(self) -> "Event":
        event = Event(self)
        event.record()
        return event

    def wait_stream(self, other: "Stream") -> None:
        pass

    def wait_event(self, event: "Event") -> None:
        pass

    def synchronize(self) -> None:
        self.wait("synchronize")

    @contextmanager
    def capture(self, graph: "Graph", **options: object) -> Iterator[None]:
        """Stand in for `torch.cuda.graph`, which also waits for the device first."""
        self.wait("the start of a capture")
        self.captured = []
        try:
            yield
            graph.work = self.captured
        finally:
            self.captured = None

    def _refuse_in_capture(self, cause: str) -> None:
        if self.captured is not None:
            raise GpuFault(f"operation not permitted when stream is capturing: {cause}")

    def _finish(self, count: int) -> None:
        with torch.inference_mode(), torch._C.DisableTorchFunction():
            while self._num_finished < count:
                self._num_finished += 1
                self._unfinished.popleft()()
        while self._downloads and self._downloads[0][0] <= self._num_finished:
            self._downloads.popleft()


class Event:
    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._num_copies = 0
        self._was_queried = False

    def record(self) -> None:
        self._num_copies = self._stream._num_finished + len(self._stream._unfinished)

    def synchronize(self) -> None:
        self._stream._refuse_in_capture("a wait for an event")
        self._stream._finish(self._num_copies)

    def query(self) -> bool:
        """The copies before the event end when the host looks for the second time."""
        if self._was_queried:
            self.synchronize()
        self._was_queried = True
        return self._stream._num_finished >= self._num_copies


class Graph:
    """Stands in for `torch.cuda.CUDAGraph`. A replay repeats the captured work on the same memory."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self.work: list[Work] = []

    def replay(self) -> None:
        self._stream.num_replays += 1
        with torch.inference_mode(), torch._C.DisableTorchFunction():
            for work in self.work:
                work()
