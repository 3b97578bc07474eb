"""The jobs that move KV blocks to and from the pool. They are plain data, and go to every rank with a step.

A step's jobs start in their order, after all earlier steps and before this one. They may outlast many steps.
"""

import msgspec


class StoreToHost(msgspec.Struct, tag=True):
    """Copy `blocks` to these `slots` of host memory. The step, or a later job, may overwrite the blocks."""

    number: int
    blocks: list[int]
    slots: list[int]


class LoadFromHost(msgspec.Struct, tag=True):
    """Copy `slots` of host memory to `blocks`, which nothing reads until the job has ended."""

    number: int
    slots: list[int]
    blocks: list[int]


CopyJob = StoreToHost | LoadFromHost
