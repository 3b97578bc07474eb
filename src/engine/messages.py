"""What the front and the step loop say to each other, besides requests and step outputs."""

from typing import NamedTuple

from despina.engine.checkpoint import Checkpoint
from despina.engine.core.request import Request, StepOutput
from despina.engine.core.scheduler import SchedulerLimits
from despina.engine.settings import Settings


class Load(NamedTuple):
    settings: Settings
    checkpoint: Checkpoint
    device: str


class Abort(NamedTuple):
    request_id: int


class Stop(NamedTuple):
    pass


class Ready(NamedTuple):
    context_length: int
    limits: SchedulerLimits


class Log(NamedTuple):
    logger_name: str
    level: int
    text: str


class Ended(NamedTuple):
    """The loop's last message."""

    cause: str


ToLoop = Load | Request | Abort | Stop
FromLoop = Ready | StepOutput | Log | Ended
