"""Turns a client's input and sampling parameters into requests for the engine core."""

import itertools
import os
import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import msgspec

from despina.engine.chat.reply_parser import ReplyPlan
from despina.engine.config.settings import Settings
from despina.engine.inputs.cache_scope import scope_of
from despina.engine.inputs.child_prompt import ChildPrompt
from despina.engine.inputs.generation_defaults import GenerationDefaults
from despina.engine.inputs.logits_processors import make_logits_processors
from despina.engine.inputs.prompt_builder import PromptBuilder
from despina.engine.inputs.raw_input import RawInput
from despina.engine.inputs.sampling_params import SamplingParams
from despina.engine.kv_offer import KVOffer, parse_offer
from despina.engine.models.family_summary import PromptFamily
from despina.engine.request import LogitsProcessors, Prompt, Request, Sampling
from despina.engine.scheduler.limits import Ready
from despina.errors import ContextOverflow, InvalidRequest, UnknownLoRA

_RAW_PROMPT_MAX_TOKENS = 16  # vLLM's default
_PREDICTED_CHARACTERS_PER_TOKEN = 8  # of a longer `prediction` than the context holds, the rest is not read
CHILD_BITS = 32  # the low bits of a request id, which number a parent's children. The rest is the parent's id


class ChildInput(NamedTuple):
    """One ChildPrompt, ready for the engine core."""

    requests: list[Request]  # one for each choice
    reply: ReplyPlan | None = None
    origin: Any = None  # the ChildPrompt's


def parent_id_of(request_id: int) -> int:
    """Return the id of the client's request that a request of the engine core belongs to."""
    return request_id >> CHILD_BITS


class InputProcessor:
    """Makes the engine core's requests, from a prompt builder's prompts and the sampling parameters."""

    def __init__(
        self, family: PromptFamily, settings: Settings, adapters: Mapping[str, int], prompts: PromptBuilder
    ) -> None:
        """`adapters` has the LoRA adapters' numbers by name. It changes as they load and unload."""
        self._adapters = adapters if settings.enable_lora else None
        self._takes_priority = settings.scheduling_policy == "priority"
        nixl = settings.connectors.nixl
        self._kv_role = nixl.kv_role if nixl else None
        self._seeds = random.Random(settings.seed)
        self.prompts = prompts
        self.defaults = GenerationDefaults(family, settings, prompts.tokenizer.eos_id)
        self._vocab_size = family.vocab_size

    @property
    def adapter_names(self) -> list[str]:
        return list(self._adapters or ())

    def check(self, params: SamplingParams) -> None:
        """Refuse invalid `params` before any costly work."""
        size = self._vocab_size
        for name in ("stop_token_ids", "allowed_token_ids", "logit_bias"):
            token_ids = getattr(params, name) or [0]
            largest = max(token_ids)
            if largest >= size:
                raise InvalidRequest(f"`{name}` holds {largest}, outside the vocabulary of {size}")
        limit = params.max_tokens
        if limit and params.min_tokens > limit:
            raise InvalidRequest(f"`min_tokens` is {params.min_tokens}, over `max_tokens` of {limit}")
        if params.priority and not self._takes_priority:
            raise InvalidRequest(
                f"`priority` is {params.priority}, but this model serves requests as they come: "
                "send 0, or load it with `scheduling_policy` set to priority"
            )
        self.adapter_number(params.lora_name)

    def process(
        self, parent_id: int, raw: RawInput, params: SamplingParams, core: Ready
    ) -> Iterator[ChildInput]:
        """Return the request's child inputs. The costly work is done lazily, as they are read.

        The seeds are drawn at once, so that they follow the order of arrival. The adapter is looked up at
        once too, since its name may later pass to other weights.
        """
        samplings = []
        for choice in range(params.n):
            spare_seed = self._seeds.getrandbits(63)
            samplings.append(self.defaults.sampling(params, spare_seed, choice))
        adapter = self.adapter_number(params.lora_name)
        return self._children(raw, params, core, parent_id=parent_id, samplings=samplings, adapter=adapter)

    def _children(
        self,
        raw: RawInput,
        params: SamplingParams,
        core: Ready,
        *,
        parent_id: int,
        samplings: list[Sampling],
        adapter: int,
    ) -> Iterator[ChildInput]:
        context_length = core.context_length
        tokenizer = self.prompts.tokenizer
        end_token_ids = self.defaults.end_token_ids
        ids = itertools.count(parent_id << CHILD_BITS)
        remote_kv = self._checked_offer(raw)
        salt = b""
        if params.n > 1 and not core.limits.prefix_caching:
            # A salt of their own still lets the choices share their prompt's blocks.
            salt = os.urandom(16)
        prediction: tuple[int, ...] = ()
        if core.speculates and params.prediction:
            usable_text = params.prediction[: _PREDICTED_CHARACTERS_PER_TOKEN * context_length]
            predicted_ids = tokenizer.encode(usable_text, add_special_tokens=False)
            prediction = tuple(predicted_ids[:context_length])
        # The cache serves a transcription, whose many windows have the same processors.
        processors_for: Callable[..., LogitsProcessors | None]
        processors_for = cache(partial(make_logits_processors, params, tokenizer, end_token_ids))

        for built in self.prompts.build(raw, params, context_length):
            self.prompts.limits.check_prompt(built.prompt, context_length)
            child = self.prompts.relayed(built, raw.relay, params)
            room = room_after(child.prompt, core)
            if len(raw.relay.earlier_output) >= room:
                raise ContextOverflow("the prompt is too long: with the output so far, it leaves no room")
            grammar = _grammar(child, params)
            stop_token_ids = frozenset(params.stop_token_ids)
            # A grammar ends with an end token, so there `ignore_eos` only puts that off as long as it can.
            if grammar or not params.ignore_eos:
                stop_token_ids |= end_token_ids
            filters = child.filters if any(child.filters) else self.defaults.filters
            request = Request(
                next(ids),
                child.prompt,
                max_tokens=min(self._max_tokens(child, params, room), room),
                adapter=adapter,
                cache_salt=salt,
                parent_id=parent_id,
                stop_token_ids=stop_token_ids,
                repetition_limit=params.repetition_limit,
                logits_processors=processors_for(filters, child.rule, grammar),
                prediction=prediction,
                scope=scope_of(params),
                reads_prefix_cache=not params.skip_reading_prefix_cache,
                priority=params.priority,
                earlier_output=raw.relay.earlier_output,
                routing_token_ids=raw.relay.routing_token_ids,
            )
            choices = []
            for sampling in samplings:
                choices.append(replace(request, id=next(ids), sampling=sampling))
            # The choices have the same prompt, so only the first scores it, or has its KV moved.
            choices[0] = replace(
                choices[0],
                num_prompt_logprobs=params.prompt_logprobs,
                offers_kv=raw.offers_kv,
                remote_kv=remote_kv,
            )
            yield ChildInput(choices, child.reply, child.origin)

    def _checked_offer(self, raw: RawInput) -> KVOffer | None:
        """Return the offer to start from, if any. Refuse a transfer that the engine's role lacks."""
        needed = "needs a `kv_transfer_config` with NixlConnector, whose `kv_role` is kv_both or"
        if raw.offers_kv and self._kv_role not in ("kv_producer", "kv_both"):
            raise InvalidRequest(f"offering a prompt's KV {needed} kv_producer")
        if raw.remote_kv is None:
            return None
        if self._kv_role not in ("kv_consumer", "kv_both"):
            raise InvalidRequest(f"reading another worker's KV {needed} kv_consumer")
        return parse_offer(raw.remote_kv)

    def _max_tokens(self, child: ChildPrompt, params: SamplingParams, room: int) -> int:
        """Return the limit on a child's output. `room` is what the context leaves for it."""
        if child.own_max_tokens:
            return self.defaults.max_tokens or child.own_max_tokens
        if params.max_tokens:
            return params.max_tokens
        if self.defaults.max_tokens:
            default = self.defaults.max_tokens
        elif child.as_sent:
            default = _RAW_PROMPT_MAX_TOKENS
        else:
            default = room
        return max(default, params.min_tokens)

    def adapter_number(self, name: str | None) -> int:
        """Return the number of the LoRA adapter called `name`. vLLM's clients match on these messages."""
        if name is None:
            return 0
        if self._adapters is None:
            raise UnknownLoRA("LoRA feature is not enabled.")
        number = self._adapters.get(name)
        if number is None:
            names = self.adapter_names
            raise UnknownLoRA(f"LoRA {name:.200} is not supported, we currently support {names}")
        return number


def _grammar(child: ChildPrompt, params: SamplingParams) -> bytes:
    """Return the JSON from which a grammar worker writes the child's grammar, if it has one."""
    wanted = child.reply_grammar or params.structured_outputs
    if wanted is None:
        return b""
    return msgspec.json.encode(wanted)


def room_after(prompt: Prompt, core: Ready) -> int:
    """Return how many output tokens fit after `prompt`, in both the context and the KV pool."""
    capacity = min(core.context_length, core.limits.max_tokens(prompt))
    room = capacity - len(prompt.token_ids)
    if room < 1:
        num_cross_blocks = core.limits.num_cross_blocks(prompt)
        raise ContextOverflow(
            "the prompt is too long, and the request can never fit the KV pool of "
            f"{core.limits.num_blocks} blocks: "
            f"its media need {num_cross_blocks}, and it has {len(prompt.token_ids)} tokens besides"
        )
    return room
