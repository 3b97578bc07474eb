"""Gives each of a model's instances a rank of its own, and so its own addresses to publish on.

An instance holds a rank by binding an abstract Unix socket, which vanishes with its process.
"""

import errno
import socket
from typing import NamedTuple


class HeldRank(NamedTuple):
    """A rank that no other instance gets until it is released."""

    number: int
    holder: socket.socket | None = None  # None if there are no other instances to tell

    def release(self) -> None:
        if self.holder:
            self.holder.close()


def claim_rank(prefix: str | None, num_ranks: int) -> HeldRank | None:
    """Take the lowest free rank among the processes with this `prefix`. Without one, that is rank 0."""
    if prefix is None:
        return HeldRank(0)
    for number in range(num_ranks):
        holder = socket.socket(socket.AF_UNIX)
        try:
            holder.bind(f"\0{prefix}events-{number}")
        except OSError as error:
            holder.close()
            if error.errno != errno.EADDRINUSE:
                raise
        else:
            return HeldRank(number, holder)
    return None
