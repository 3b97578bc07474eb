"""One request's progress through the scheduler."""

import time

from despina.engine.kv_cache.sequence import CachedSequence
from despina.engine.request import FinishReason, PromptResult, Request


class Sequence(CachedSequence):
    """A request in the scheduler, whether it waits or runs."""

    # Every step reads each sequence, so the fields that it needs are kept together in memory.
    __slots__ = (
        "_repetition_limit",
        "_stop_token_ids",
        "arrival_step",
        "encoded_keys",
        "first_step",
        "is_behind",
        "max_length",
        "num_before_load",
        "num_cached_tokens",
        "num_prompt_tokens",
        "num_scheduled",
        "num_unsettled",
        "num_yields",
        "parent_id",
        "queued_time",
        "rank",
        "remote_kv",
        "request_id",
        "scheduled_time",
    )

    def __init__(self, request: Request, block_size: int) -> None:
        super().__init__(request, block_size)
        self.request_id = request.id
        # A request that stands alone is its own parent, under an id that no real parent has.
        self.parent_id = ~request.id if request.parent_id is None else request.parent_id
        self._stop_token_ids = request.stop_token_ids
        self._repetition_limit = request.repetition_limit
        self.num_prompt_tokens = len(self.token_ids)
        self.token_ids += request.earlier_output
        self.max_length = self.num_prompt_tokens + request.max_tokens
        self.encoded_keys: set[bytes] = set()  # of the media items that it no longer waits for
        self.queued_time = time.monotonic()
        self.scheduled_time: float | None = None
        self.num_cached_tokens = self.num_prompt_tokens  # the fewest that any of its admissions has found
        # The tokens that the pool had when a load began for it. It gets one load for each admission.
        self.num_before_load: int | None = None
        self.remote_kv = request.remote_kv  # until it is read or released
        # These three are for fairness.py.
        self.rank: float = request.priority  # a lower one goes first
        self.arrival_step = 0
        self.num_yields = 0  # how often it was preempted while more urgent requests were there
        # These are valid only while it runs.
        self.first_step = 0  # the number of the step that admitted it
        self.num_scheduled = 0  # tokens whose KV is in the pool, or will be after the steps in flight
        self.num_unsettled = 0  # proposals in flight; each counts as scheduled once it is accepted
        self.is_behind = False  # it decodes, but its cache lacks the proposals that were accepted

    @property
    def is_running(self) -> bool:
        return self.req_index >= 0

    @property
    def has_output(self) -> bool:
        """Whether this engine has generated a token for it."""
        return len(self.token_ids) > self.num_prompt_tokens + len(self.request.earlier_output)

    @property
    def output_ids(self) -> list[int]:
        return self.token_ids[self.num_prompt_tokens :]

    @property
    def num_unscheduled(self) -> int:
        """The tokens that it has yet to compute before it decodes. It is valid only while it runs."""
        if self.is_behind:
            return 0
        return max(0, len(self.token_ids) - 1 - self.num_scheduled)

    @property
    def scores_prompt(self) -> bool:
        return self.request.num_prompt_logprobs is not None and not self.has_output

    def start_prompt(self, num_cached_tokens: int) -> PromptResult:
        """Note that the prompt is admitted, perhaps not for the first time, and return its empty result."""
        if self.scheduled_time is None:
            self.scheduled_time = time.monotonic()
        # After a preemption it also finds its own blocks, which are no saving.
        self.num_cached_tokens = min(self.num_cached_tokens, num_cached_tokens)
        return PromptResult(
            request_id=self.request_id,
            num_cached_tokens=self.num_cached_tokens,
            logprobs=[],
            num_tokens=self.num_prompt_tokens,
            max_tokens=self.request.max_tokens,
            queued_time=self.queued_time,
            scheduled_time=self.scheduled_time,
        )

    def append(self, token_id: int) -> FinishReason | None:
        """Add a token to the output, and return why the request ends with it, if it does."""
        self.token_ids.append(token_id)
        if token_id in self._stop_token_ids:
            return "stop"
        if len(self.token_ids) >= self.max_length:
            return "length"
        if self._repetition_limit and self._is_looping(*self._repetition_limit):
            return "repetition"
        return None

    def _is_looping(self, pattern_sizes: range, min_count: int) -> bool:
        """Return whether the output ends in a pattern that is repeated `min_count` times in a row."""
        tokens = self.token_ids
        num_output_tokens = len(tokens) - self.num_prompt_tokens
        processors = self.request.logits_processors
        if processors and num_output_tokens < processors.min_tokens:
            return False
        for size in pattern_sizes:
            loop_length = size * min_count
            if loop_length > num_output_tokens:
                break
            if tokens[-1] != tokens[-1 - size]:  # a cheap test that rules most sizes out
                continue
            pattern = tokens[-size:]
            if tokens[-loop_length:] == pattern * min_count:
                return True
        return False
