"""Works out the limits within which the scheduler plans a loaded model's steps."""

import logging
import math

import torch

from despina.engine.config.kv_events import parse_kv_events
from despina.engine.config.settings import Settings
from despina.engine.config.speculative import turns_speculation_off
from despina.engine.kv_cache.pool import KVLayout
from despina.engine.layers.model import Model
from despina.engine.lora.manager import LoRAManager
from despina.engine.scheduler.limits import SchedulerLimits
from despina.errors import LoadError

logger = logging.getLogger(__name__)

# On a CPU a larger step is no more efficient, and keeps the running streams waiting.
DEFAULT_TOKEN_BUDGET = {"cpu": 512, "cuda": 8192}
_CPU_TOKEN_BUDGET_WITHOUT_CACHE = 1024  # no stream waits, and whole inputs leave a part of each step empty
# The prompt and encoder work that a step may add to its decodes: about 35 ms on an H100, 1 s on two cores.
_PREFILL_FLOPS = {"cpu": 1e11, "cuda": 2e13}
_MIN_PREFILL_TOKENS = 512  # smaller matrix multiplications would not saturate the device
_PREFILL_MULTIPLE = 128
_CPU_SPECULATIVE_ROWS = 64
_DEFAULT_SPECULATIVE_ROWS = 16  # a larger step is bound by arithmetic on most processors
_MIN_GPU_SPECULATIVE_ROWS = 128
_MAX_GPU_SPECULATIVE_ROWS = 512


def step_token_budget(model: Model, settings: Settings) -> int:
    """Return the most tokens of a step, but for a prompt that is longer and cannot be split."""
    if settings.max_num_batched_tokens:
        return settings.max_num_batched_tokens
    if model.device.type == "cpu" and not model.decoder.spec.has_kv_cache:
        return _CPU_TOKEN_BUDGET_WITHOUT_CACHE
    return DEFAULT_TOKEN_BUDGET[model.device.type]


def prefill_budget(model: Model, max_num_batched_tokens: int | None) -> int:
    """Bound a step's prompt work beside decodes, in tokens. A token budget that the user set is never cut."""
    affordable = int(_PREFILL_FLOPS[model.device.type] / model.flops_per_token)
    affordable -= affordable % _PREFILL_MULTIPLE
    return max(affordable, max_num_batched_tokens or _MIN_PREFILL_TOKENS)


def speculates_by_default(settings: Settings, model: Model) -> bool:
    """Return whether `model` gets n-gram speculation that `settings` do not ask for. It changes no bit."""
    if settings.speculation or turns_speculation_off(settings.speculative_config):
        return False
    return model.is_batch_invariant and model.can_generate


def speculative_rows(settings: Settings, model: Model, limits: SchedulerLimits) -> int:
    """Return the most rows that a step of `model` has if it checks proposals, or 0 if none does."""
    if speculates_by_default(settings, model):
        return min(_DEFAULT_SPECULATIVE_ROWS, limits.token_budget)
    if settings.speculation:
        return max_speculative_rows(limits, model.device)
    return 0


def max_speculative_rows(limits: SchedulerLimits, device: torch.device) -> int:
    """Bound the rows of a step with proposals.

    A graph must cover such a step, and its logits should take no more memory than those of a full batch.
    """
    rows = _CPU_SPECULATIVE_ROWS
    if device.type == "cuda":
        rows = max(limits.max_num_reqs, _MIN_GPU_SPECULATIVE_ROWS)
        rows = min(rows, _MAX_GPU_SPECULATIVE_ROWS)
    return min(rows, limits.token_budget)


def scheduler_limits(
    model: Model, settings: Settings, lora: LoRAManager | None, num_blocks: int, token_budget: int
) -> SchedulerLimits:
    """Return the limits of `model` with a KV pool of `num_blocks`."""
    spec = model.decoder.spec
    layout = KVLayout.of(spec, settings.block_size, model.kv_dtype)
    keys_per_token = math.inf  # a token budget that the user set is not cut for long contexts
    if not settings.max_num_batched_tokens:
        keys_per_token = model.flops_per_token / spec.flops_per_key
    max_num_reqs = min(settings.max_num_seqs, token_budget)
    if not layout.is_scratch:  # each request then holds a block
        max_num_reqs = min(max_num_reqs, num_blocks)
    return SchedulerLimits(
        num_blocks=num_blocks,
        block_size=settings.block_size,
        max_num_reqs=max_num_reqs,
        token_budget=token_budget,
        prefix_caching=settings.enable_prefix_caching and not layout.is_scratch,
        chunked_prefill=settings.enable_chunked_prefill and not layout.is_scratch,
        kv_groups=layout.groups,
        num_adapter_slots=lora.num_slots if lora else 0,
        prefill_budget=prefill_budget(model, settings.max_num_batched_tokens),
        keys_per_token=keys_per_token,
        encoder_adapters=frozenset(lora.variants if lora else ()),
        adapter_identities=dict(lora.identities if lora else {}),
        reports_block_events=parse_kv_events(settings.kv_events_config).enable_kv_cache_events,
    )


def fit_context(limits: SchedulerLimits, max_length: int, is_set: bool, pool_setting: str) -> int:
    """Lower `max_length` to what the KV pool holds. If the user has set it, raise instead."""
    fitting = limits.max_tokens()
    if fitting >= max_length:
        return max_length
    if is_set:
        raise LoadError(
            f"`max_model_len` is {max_length}, but the KV pool holds a request of at most {fitting} tokens; "
            f"lower it, leave it out, or raise `{pool_setting}`"
        )
    logger.warning("The KV pool limits a request to %d tokens, of the model's %d", fitting, max_length)
    return fitting
