"""The messages between the frontend and the engine core: a request, and the core's outputs. Plain data."""

import hashlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from despina.engine.config.recipe import Task
from despina.engine.kv_offer import KVOffer
from despina.errors import DespinaError

FinishReason = Literal["stop", "length", "repetition"]


# A prompt.


class Span(NamedTuple):
    """A range of positions in a prompt."""

    start: int
    end: int  # exclusive


@dataclass(frozen=True, slots=True)
class MediaItem:
    """An image, a clip or a video, processed and ready for the encoder."""

    key: bytes  # a hash of the content and of the settings that it was processed with
    inputs: dict[str, np.ndarray]  # for the family's encoder
    positions: np.ndarray  # ascending: where its embeddings go, in the prompt or among the cross keys
    adapter: int = 0  # the number of a LoRA adapter that changes the encoder

    def for_adapter(self, adapter: int, digest: bytes) -> "MediaItem":
        """Return the item as `adapter` encodes it, under a key that has the `digest` of its identity."""
        key = hashlib.sha256(self.key + b" adapter " + digest).digest()
        return replace(self, key=key, adapter=adapter)

    @property
    def num_bytes(self) -> int:
        return sum(array.nbytes for array in self.inputs.values())

    def overlaps(self, start: int, end: int) -> bool:
        """Return whether any of the item's positions is in [`start`, `end`)."""
        first, last = self.positions.searchsorted([start, end])
        return bool(first < last)


class CrossView(NamedTuple):
    """The cross keys that tokens see, from `position` on and up to the next view."""

    position: int
    key_start: int
    key_end: int
    runs_mlp: bool = True  # in a gated cross-attention layer


@dataclass(frozen=True, slots=True)
class CrossAttention:
    """Media that the decoder reads through cross-attention. Their KV is computed at admission."""

    media: list[MediaItem]
    views: list[CrossView]  # the first is at position 0, and the last also serves the output

    @property
    def num_keys(self) -> int:
        return sum(len(item.positions) for item in self.media)


@dataclass(frozen=True, slots=True)
class Prompt:
    """A request's tokens and media, with any rules that its family has for attending to them."""

    token_ids: list[int]
    media: list[MediaItem] = field(default_factory=list)
    bidirectional_spans: list[Span] = field(default_factory=list)  # their tokens all see each other
    cross: CrossAttention | None = None
    # [3, tokens + 1]: rotary position minus index, in time, height and width. The last serves the output.
    position_shifts: np.ndarray | None = None
    spans_need_window: bool = False  # only sliding-window layers look ahead in a span, and no further back
    coordinate_scale: float | None = None  # for Fuyu's boxes: the factor by which its image was shrunk
    # The tokens before a chat's first user turn. If its request names a user, only these are shared with
    # other users. A recurrent model saves its state after them.
    num_shared_tokens: int = 0

    @property
    def num_cross_keys(self) -> int:
        return self.cross.num_keys if self.cross else 0

    @property
    def all_media(self) -> list[MediaItem]:
        cross_media = self.cross.media if self.cross else []
        return self.media + cross_media

    def with_media(self, change: Callable[[MediaItem], MediaItem]) -> "Prompt":
        """Return the prompt with `change` applied to each of its media items."""
        cross = self.cross
        if cross:
            cross_media = [change(item) for item in cross.media]
            cross = replace(cross, media=cross_media)
        media = [change(item) for item in self.media]
        return replace(self, media=media, cross=cross)


# How its output is generated.


@dataclass(frozen=True, slots=True)
class Sampling:
    """How the next token is drawn. The defaults are greedy."""

    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    num_logprobs: int | None = None


class TokenFilter(NamedTuple):
    """A set of tokens to ban, or to ban all others."""

    token_ids: tuple[int, ...]
    keep: bool = False  # only these may be chosen; otherwise all but these


class LogitsRule(Hashable, Protocol):
    """A feature's own rule for the next token, such as Whisper's for timestamps.

    It is pickled for the engine process, and no other rank gets it. It must be hashable, since the
    rows with equal rules are masked together.
    """

    def apply(self, logits: Any, outputs: dict[int, np.ndarray], upload: Any) -> None:
        """Mask the tensor `logits` in place. `outputs` has the rows to mask, each with its output so far."""


class LogitBias(NamedTuple):
    """Numbers to add to some tokens' logits."""

    token_ids: np.ndarray  # int64, each once
    values: np.ndarray  # float32


@dataclass(frozen=True, slots=True)
class LogitsProcessors:
    """A request's constraints and bias on the next token. Most requests have none."""

    filters: tuple[TokenFilter | None, TokenFilter | None] = (None, None)  # for the first token, and the rest
    bias: LogitBias | None = None
    bad_words: tuple[tuple[int, ...], ...] = ()
    min_tokens: int = 0
    end_token_ids: frozenset[int] = frozenset()  # banned before `min_tokens`
    ignored_token_ids: frozenset[int] = frozenset()  # banned unless no other token is allowed
    grammar: bytes = b""  # the JSON of `structured_outputs`, or of a ReplyGrammar
    rule: LogitsRule | None = None
    matcher: Any = None  # a structured_output.grammar.Matcher, which the engine core makes from `grammar`


class RepetitionLimit(NamedTuple):
    """Ends an output once a pattern of one of these sizes has come `min_count` times in a row."""

    pattern_sizes: range
    min_count: int


class Pooling(NamedTuple):
    """Asks for vectors or scores in place of text. The model's recipe says what each task computes."""

    task: Task = "embed"
    size: int = 0  # cut each row to this many numbers; 0 keeps all
    is_activated: bool = True  # normalise a vector, or turn scores into probabilities
    first_position: int = 0  # the tokens before it are not pooled
    reads_all_tokens: bool = False  # and not just the last. Such a request cannot use the prefix cache


# A request.


@dataclass(frozen=True, slots=True)
class CacheScope:
    """Says with whom a request shares cached work. A digest is empty if none was named."""

    tenant: bytes = b""  # the digest of the `cache_salt` parameter. Different tenants share nothing
    user: bytes = b""  # different users of one tenant share only a prompt's `num_shared_tokens`
    salt: str = field(default="", repr=False)  # that parameter itself, for the block events


class AdapterIdentity(NamedTuple):
    """Stands for a LoRA adapter in the caches' keys. Unlike its number, it is the same in any process."""

    name: str
    digest: bytes  # of the name and the adapter's files


@dataclass(frozen=True, slots=True)
class Request:
    """One sequence to generate. A client's request may become several, which are its children."""

    id: int
    prompt: Prompt
    max_tokens: int
    sampling: Sampling = Sampling()
    stop_token_ids: frozenset[int] = frozenset()
    repetition_limit: RepetitionLimit | None = None
    logits_processors: LogitsProcessors | None = None
    adapter: int = 0  # a LoRA adapter's number; 0 is the base model
    adapter_identity: AdapterIdentity | None = None  # the scheduler fills it in
    pooling: Pooling | None = None  # its one token then means nothing, and carries the result
    # The engine's own salt; the client's is in `scope`. Only requests with the same salt share KV blocks.
    # With one, they do even without prefix caching.
    cache_salt: bytes = b""
    parent_id: int | None = None  # children of one parent share one turn in the queue; None stands alone
    prediction: tuple[int, ...] = ()  # what the output is expected to be, for proposals
    num_prompt_logprobs: int | None = None  # score the prompt, with this many of the likeliest tokens
    scope: CacheScope = CacheScope()
    reads_prefix_cache: bool = True  # if not, it computes all its blocks, and still leaves them in the cache
    priority: int = 0  # a lower one is served sooner
    earlier_output: Sequence[int] = ()  # another engine's start of the output. `max_tokens` counts it too
    routing_token_ids: Sequence[int] = ()  # what a router has in place of the prompt's first tokens
    offers_kv: bool = False  # its `PromptResult` is to offer the prompt's blocks to another engine
    remote_kv: KVOffer | None = None  # another engine's offer of this prompt's blocks

    @property
    def adapter_digest(self) -> bytes:
        """What the caches' keys hold of the adapter. For one without an identity, that is its number."""
        if self.adapter_identity:
            return self.adapter_identity.digest
        return self.adapter.to_bytes(8)


class RequestBatch(NamedTuple):
    """Requests without media or grammars that go to the engine core in one message, and so start together."""

    requests: list[Request]


class Abort(NamedTuple):
    """Tells the engine core to drop a request."""

    request_id: int


# The core's outputs.


class RankedToken(NamedTuple):
    """A token with its logprob, and its rank among all tokens at that position."""

    token_id: int
    logprob: float
    rank: int


class NewToken(NamedTuple):
    """A token that a step has generated for a request."""

    request_id: int
    token_id: int
    logprobs: list[RankedToken] | None  # the chosen token, then the likeliest
    finish_reason: FinishReason | None
    pooled: np.ndarray | None = None  # float32 [rows, size], for a request with `pooling`


class PromptResult(NamedTuple):
    """What is known of a prompt once it is computed. It comes with its request's first token."""

    request_id: int
    num_cached_tokens: int
    logprobs: list[list[RankedToken]]  # of each token but the first, if they were asked for
    # The rest is for the metrics. All of a machine's processes share the clock of `time.monotonic`.
    num_tokens: int = 0
    max_tokens: int = 0
    queued_time: float = 0.0
    scheduled_time: float = 0.0  # of its first admission
    kv_offer: KVOffer | None = None


Medium = Literal["device", "host"]


class GroupSummary(NamedTuple):
    """What a router has to know of a KV group."""

    number: int
    kind: str  # by vLLM's name, such as "full_attention", "sliding_window" or "mamba"
    block_size: int  # in tokens
    window: int | None = None  # of a sliding window


class MediaPlace(NamedTuple):
    """A media item that reaches into a block."""

    key: bytes
    offset: int  # of its first embedding from the block's start; negative if it began in an earlier block


class BlockStored(NamedTuple):
    """A block has entered the prefix cache. From these, a router can tell which engine has a prefix."""

    key: bytes
    parent_key: bytes | None  # of the block before it in its group, cached or not; None at a request's start
    group: GroupSummary
    part: int = 0  # a recurrent state takes several blocks, which have the same tokens
    # It serves only one end user or one request, so a router must not match it. It has no tokens or media.
    is_private: bool = False
    token_ids: Sequence[int] = ()
    media: tuple[MediaPlace, ...] = ()
    lora_name: str | None = None
    cache_salt: str = ""  # the request's parameter, which may be a secret
    medium: Medium = "device"
    routing_token_ids: Sequence[int] = ()  # those of the request's that fall into this block


class BlockEvicted(NamedTuple):
    """A block has left the prefix cache in one medium. The fields are those that it was stored with."""

    key: bytes
    group: GroupSummary
    part: int = 0
    is_private: bool = False
    medium: Medium = "device"


@dataclass(frozen=True)
class AllBlocksCleared:
    """The engine core has ended, and its blocks in every medium are gone."""


BlockEvent = BlockStored | BlockEvicted | AllBlocksCleared


class EngineCoreOutputs(NamedTuple):
    """What one step sends to the frontend."""

    rows: list[tuple[Any, ...]]  # NewTokens as plain tuples, which are far cheaper to make and pickle
    failures: dict[int, DespinaError]  # by request id
    prompts: tuple[PromptResult, ...] = ()
    block_events: tuple[BlockEvent, ...] = ()  # only with `SchedulerLimits.reports_block_events`

    @property
    def tokens(self) -> list[NewToken]:
        return list(map(NewToken._make, self.rows))
