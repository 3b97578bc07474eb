"""Turns a client's input and sampling parameters into requests for the engine core."""

import itertools
import os
import random
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import msgspec
import numpy as np

from despina.engine.chat.reply_parser import ReplyPlan
from despina.engine.config.embedder import embedding_obstacle
from despina.engine.config.settings import Settings
from despina.engine.inputs.cache_scope import scope_of
from despina.engine.inputs.child_prompt import ChildPrompt
from despina.engine.inputs.embedding import embedding_prompt
from despina.engine.inputs.prompt_builder import PromptBuilder
from despina.engine.inputs.raw_input import RawInput
from despina.engine.inputs.sampling_params import GenerationDefaults, SamplingParams
from despina.engine.models.family import Family
from despina.engine.request import (
    LogitBias,
    LogitsProcessors,
    LogitsRule,
    Prompt,
    Request,
    Sampling,
    TokenFilter,
)
from despina.engine.scheduler.limits import Ready
from despina.errors import InvalidRequest, UnknownLoRA

_RAW_PROMPT_MAX_TOKENS = 16  # vLLM's default
_MAX_BIAS = 100
CHILD_BITS = 32  # of a request id; those above them are its parent's id


class ChildInput(NamedTuple):
    """One ChildPrompt, ready for the engine core."""

    requests: list[Request]  # one for each choice
    reply: ReplyPlan | None = None
    origin: Any = None  # the ChildPrompt's


def parent_id_of(request_id: int) -> int:
    return request_id >> CHILD_BITS


class InputProcessor:
    def __init__(
        self, family: Family, settings: Settings, adapters: Mapping[str, int], prompts: PromptBuilder
    ) -> None:
        """`adapters` has the LoRA adapters' numbers by name. It changes as they load and unload."""
        self._adapters = adapters if settings.enable_lora else None
        self._speculates = settings.speculation is not None
        self._takes_priority = settings.scheduling_policy == "priority"
        self._seeds = random.Random(settings.seed)
        self.prompts = prompts
        self.defaults = GenerationDefaults(family, settings, self.prompts.tokenizer.eos_id)
        self._embedding_obstacle = embedding_obstacle(family.checkpoint)
        spec = family.decoder_spec()
        self._vocab_size = spec.vocab_size
        self._embedding_size = spec.embedding_size or spec.hidden_size

    @property
    def adapter_names(self) -> list[str]:
        return list(self._adapters or ())

    def check(self, params: SamplingParams) -> None:
        """Refuse invalid `params` before any costly work."""
        for name in ("stop_token_ids", "allowed_token_ids", "logit_bias"):
            if (largest := max(getattr(params, name) or [0])) >= (size := self._vocab_size):
                raise InvalidRequest(f"`{name}` holds {largest}, outside the vocabulary of {size}")
        if (limit := params.max_tokens) and params.min_tokens > limit:
            raise InvalidRequest(f"`min_tokens` is {params.min_tokens}, over `max_tokens` of {limit}")
        if params.priority and not self._takes_priority:
            raise InvalidRequest(
                f"`priority` is {params.priority}, but this model serves requests as they come: "
                "send 0, or load it with `scheduling_policy` set to priority"
            )
        self._adapter(params.lora_name)

    def process(
        self, parent_id: int, raw: RawInput, params: SamplingParams, core: Ready
    ) -> Iterator[ChildInput]:
        """Return the request's child inputs. Seeds are drawn at once; the costly work is done lazily."""
        if not core.can_generate and raw.embedding_request is None:
            raise InvalidRequest(
                "this checkpoint was saved without its `lm_head`, so it gives only embeddings"
            )
        if self._embedding_obstacle and raw.embedding_request is not None:
            raise InvalidRequest(f"this checkpoint {self._embedding_obstacle}")
        seeds = [self._seeds.getrandbits(63) for _ in range(params.n)]
        samplings = [self.defaults.sampling(params, seed, choice) for choice, seed in enumerate(seeds)]
        adapter = self._adapter(params.lora_name)  # at once, since the name may pass to other weights
        return self._children(parent_id, raw, params, samplings, core, adapter)

    def _children(
        self,
        parent_id: int,
        raw: RawInput,
        params: SamplingParams,
        samplings: list[Sampling],
        core: Ready,
        adapter: int,
    ) -> Iterator[ChildInput]:
        ids = itertools.count(parent_id << CHILD_BITS)
        # Without prefix caching, a salt of their own still lets the choices share their prompt's blocks.
        salt = os.urandom(16) if params.n > 1 and not core.limits.prefix_caching else b""
        processors_for = cache(partial(self._logits_processors, params))  # once for all windows
        text = params.prediction if self._speculates else ""
        prediction = tuple(self.prompts.tokenizer.encode(text, add_special_tokens=False)) if text else ()
        for child in self._prompts(raw, params, core.context_length):
            self.prompts.limits.check_prompt(child.prompt, core.context_length)
            room = _room_after(child.prompt, core)
            default = self.defaults.max_tokens or (_RAW_PROMPT_MAX_TOKENS if child.as_sent else room)
            grammar = (
                msgspec.json.encode(one) if (one := child.reply_grammar or params.structured_outputs) else b""
            )
            # A grammar ends with an end token, so there `ignore_eos` only puts that off as long as it can.
            eos_ids = () if params.ignore_eos and not grammar else self.defaults.end_token_ids
            max_tokens = params.max_tokens or max(default, params.min_tokens)
            if child.own_max_tokens:
                max_tokens = self.defaults.max_tokens or child.own_max_tokens
            filters = child.filters if any(child.filters) else self.defaults.filters
            request = Request(
                next(ids),
                child.prompt,
                max_tokens=min(max_tokens, room),
                adapter=adapter,
                cache_salt=salt,
                parent_id=parent_id,
                stop_token_ids=frozenset(params.stop_token_ids).union(eos_ids),
                repetition_limit=params.repetition_limit,
                logits_processors=processors_for(filters, child.rule, grammar),
                embedding_size=child.embedding_size,
                prediction=prediction[: core.context_length],
                scope=scope_of(params),
                reads_prefix_cache=not params.skip_reading_prefix_cache,
                priority=params.priority,
            )
            choices = [replace(request, id=next(ids), sampling=sampling) for sampling in samplings]
            choices[0] = replace(choices[0], num_prompt_logprobs=params.prompt_logprobs)
            yield ChildInput(choices, child.reply, child.origin)

    def _prompts(self, raw: RawInput, params: SamplingParams, context_length: int) -> Iterable[ChildPrompt]:
        if raw.embedding_request is None:
            return self.prompts.build(raw, params, context_length)
        return [embedding_prompt(raw.embedding_request, self.prompts, self._embedding_size, context_length)]

    def _adapter(self, name: str | None) -> int:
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

    def _logits_processors(
        self,
        params: SamplingParams,
        filters: tuple[TokenFilter | None, TokenFilter | None],
        rule: LogitsRule | None,
        grammar: bytes,
    ) -> LogitsProcessors | None:
        first, later = (_restrict_filter(one, params.allowed_token_ids) for one in filters)
        processors = LogitsProcessors(
            (first, later),
            rule=rule,
            bad_words=self._bad_words(params.bad_words),
            min_tokens=params.min_tokens,
            grammar=grammar,
        )
        if processors == LogitsProcessors() and not params.logit_bias:
            return None
        ignores_eos = params.ignore_eos and grammar
        ignored = self.defaults.end_token_ids.difference(params.stop_token_ids) if ignores_eos else ()
        biases = np.array(list(params.logit_bias.values())).clip(-_MAX_BIAS, _MAX_BIAS).astype(np.float32)
        return replace(
            processors,
            bias=LogitBias(np.array(list(params.logit_bias)), biases) if params.logit_bias else None,
            end_token_ids=self.defaults.end_token_ids.union(params.stop_token_ids),
            ignored_token_ids=frozenset(ignored),
        )

    def _bad_words(self, words: list[str]) -> tuple[tuple[int, ...], ...]:
        """Tokenise each of `words` with and without a leading space, since the tokens differ."""
        spellings = {space + word.lstrip() for word in words for space in ("", " ")}
        encode = self.prompts.tokenizer.encode
        return tuple(filter(None, {tuple(encode(text, add_special_tokens=False)) for text in spellings}))


def _restrict_filter(own: TokenFilter | None, allowed_ids: list[int] | None) -> TokenFilter | None:
    """Restrict the model's filter `own` to `allowed_ids`. A filter that forces a token is left as it is."""
    if allowed_ids is None or (own and own.keep):
        return own
    return TokenFilter(tuple(set(allowed_ids).difference(own.token_ids if own else ())), keep=True)


def _room_after(prompt: Prompt, core: Ready) -> int:
    num_cross_blocks = core.limits.num_cross_blocks(prompt)
    room = min(core.context_length, core.limits.max_tokens(prompt)) - len(prompt.token_ids)
    if room < 1:
        raise InvalidRequest(
            f"the request can never fit the KV pool of {core.limits.num_blocks} blocks: "
            f"its media need {num_cross_blocks}, and it has {len(prompt.token_ids)} tokens besides"
        )
    return room
