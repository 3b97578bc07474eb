"""The messages between the frontend and the engine core.

`Request`, `Abort`, `EngineCoreOutputs` and `Ready` are defined elsewhere, since code that may not import the
executor uses them too.
"""

from typing import TYPE_CHECKING, NamedTuple

from despina.engine.config.settings import Settings
from despina.engine.executor.control import Answer, Control
from despina.engine.request import Abort, EngineCoreOutputs, Request, RequestBatch
from despina.engine.runner.commands import Command
from despina.engine.scheduler.limits import Ready
from despina.engine.structured_output.outer_grammar import OuterGrammar
from despina.errors import DespinaError

if TYPE_CHECKING:
    from despina.engine.config.checkpoint import Checkpoint


class Load(NamedTuple):
    """The frontend's first message, which says what to load."""

    settings: Settings
    checkpoint: "Checkpoint"
    device: str
    adapters: dict[str, str]  # names and folders, in the order of their numbers
    num_instances: int  # of this model, that share the device's memory
    num_blocks: int | None = None  # of the KV pool, for a restart
    commands: list[Command] = []  # noqa: RUF012  (what a restarted core must redo before it serves)
    asks_description: bool = False  # the engine process is to send a `Description`
    holds_steps: bool = False  # on a CPU, the outputs of quick steps may come together as `Steps`


class Description(NamedTuple):
    """What the frontend needs to know of the model. With neither field, it has to find that out itself."""

    pickled: bytes = b""  # the engine process passes this on unread
    refusal: DespinaError | None = None


class Vocabulary(NamedTuple):
    """The tokenizer, for the grammar compiler.

    It is sent after `Load`, so that the weights start loading first.
    """

    tokenizer_json: str
    end_token_ids: frozenset[int]
    outer_type: type[OuterGrammar]  # the class that describes a chat reply's grammar


class Steps(NamedTuple):
    """The outputs of several steps, oldest first."""

    outputs: list[EngineCoreOutputs]


class Stop(NamedTuple):
    """Ends the engine core's loop."""


class Stats(NamedTuple):
    """The core's gauges, and its counters since the load.

    The engine process sends them periodically, so they are also its heartbeat.
    """

    num_running: int = 0
    num_waiting: int = 0
    kv_usage: float = 0.0
    num_preemptions: int = 0
    num_encoder_hits: int = 0
    encoder_seconds: float = 0.0
    num_fallbacks: int = 0
    num_drafts: int = 0
    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0
    num_external_queries: int = 0
    num_external_hits: int = 0
    num_failed_loads: int = 0
    num_offloaded_bytes: int = 0
    num_reloaded_bytes: int = 0
    num_offers: int = 0
    num_ended_offers: int = 0
    num_expired_offers: int = 0
    taken_time: float = 0.0  # on the clock of `time.monotonic`, just before the others were read


class Log(NamedTuple):
    """A line of the engine process's log, for the frontend's loggers."""

    logger_name: str
    level: int
    text: str


class Ended(NamedTuple):
    """The engine core's last message."""

    cause: str


ToCore = Load | Vocabulary | Request | RequestBatch | Abort | Control | Stop
FromCore = Description | Ready | EngineCoreOutputs | Steps | Stats | Answer | Log | Ended
