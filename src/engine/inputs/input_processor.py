"""Turns a question into the requests that the step loop runs."""

from dataclasses import replace

import numpy as np

from despina.engine.config.settings import Settings
from despina.engine.executor.messages import Ready
from despina.engine.inputs.media_prompt import MediaPromptBuilder
from despina.engine.inputs.prompt import ChildPrompt, PromptBuilder
from despina.engine.inputs.sampling_params import GenerationDefaults, SamplingParams
from despina.engine.inputs.transcription import TranscriptionPromptBuilder
from despina.engine.models.family import Family
from despina.engine.models.media_family import AudioFamily, MediaFamily
from despina.engine.scheduler.request import LogitBias, LogitsProcessors, Prompt, Request, TokenFilter
from despina.errors import InvalidRequest

_RAW_PROMPT_MAX_TOKENS = 16  # vLLM's default
_MAX_BIAS = 100


def prompt_builder(family: Family, settings: Settings) -> PromptBuilder:
    if isinstance(family, AudioFamily) and family.transcribes:
        return TranscriptionPromptBuilder(family, settings)
    return (
        MediaPromptBuilder(family, settings)
        if isinstance(family, MediaFamily)
        else PromptBuilder(family, settings)
    )


class InputProcessor:
    def __init__(self, family: Family, settings: Settings, adapter_names: list[str]) -> None:
        self._adapter_names = adapter_names if settings.enable_lora else None
        self.prompts = prompt_builder(family, settings)
        self.defaults = GenerationDefaults(family, settings, self.prompts.tokenizer.eos_id)
        spec = family.decoder_spec()
        self._vocab_size, self.embedding_size = spec.vocab_size, spec.embedding_size or spec.hidden_size

    def check(self, params: SamplingParams) -> None:
        """What can be refused ahead of any costly work."""
        for name in ("stop_token_ids", "allowed_token_ids", "logit_bias"):
            if (largest := max(getattr(params, name) or [0])) >= self._vocab_size:
                raise InvalidRequest(
                    f"`{name}` holds {largest}, outside the vocabulary of {self._vocab_size}"
                )
        if params.max_tokens and params.min_tokens > params.max_tokens:
            raise InvalidRequest(
                f"`min_tokens` is {params.min_tokens}, over `max_tokens` of {params.max_tokens}"
            )
        self._adapter(params.lora_name)

    def _adapter(self, name: str | None) -> int:
        """Clients of the vLLM backend match on these words."""
        if name is None:
            return 0
        if self._adapter_names is None:
            raise InvalidRequest("LoRA feature is not enabled.")
        if name not in self._adapter_names:
            raise InvalidRequest(
                f"LoRA {name:.200} is not supported, we currently support {self._adapter_names}"
            )
        return self._adapter_names.index(name) + 1

    def request(
        self,
        request_id: int,
        part: ChildPrompt,
        params: SamplingParams,
        core: Ready,
        spare_seed: int,
        choice: int,
    ) -> Request:
        """Without its rules."""
        self.prompts.check(part.prompt, core.context_length)
        room = _room_after(part.prompt, core)
        request = Request(request_id, part.prompt, 1, adapter=self._adapter(params.lora_name))
        if part.is_probe:
            return request
        default = self.defaults.max_tokens or (_RAW_PROMPT_MAX_TOKENS if part.as_sent else room)
        end_ids = self.defaults.end_token_ids
        return replace(
            request,
            max_tokens=min(params.max_tokens or max(default, params.min_tokens), room),
            sampling=self.defaults.sampling(params, spare_seed, choice),
            stop_token_ids=frozenset(params.stop_token_ids).union(() if params.ignore_eos else end_ids),
            repetition_limit=params.repetition_limit,
        )

    def logits_processors(
        self, params: SamplingParams, filters: tuple[TokenFilter | None, TokenFilter | None]
    ) -> LogitsProcessors | None:
        first, later = (_narrowed(one, params.allowed_token_ids) for one in filters)
        processors = LogitsProcessors(
            (first, later),
            bad_words=self._bad_words(params.bad_words),
            min_tokens=params.min_tokens,
            grammar=params.structured_outputs.to_grammar() if params.structured_outputs else None,
        )
        if processors == LogitsProcessors() and not params.logit_bias:
            return None
        biases = np.array(list(params.logit_bias.values())).clip(-_MAX_BIAS, _MAX_BIAS).astype(np.float32)
        return replace(
            processors,
            bias=LogitBias(np.array(list(params.logit_bias)), biases) if params.logit_bias else None,
            end_token_ids=self.defaults.end_token_ids.union(params.stop_token_ids),
        )

    def _bad_words(self, words: list[str]) -> tuple[tuple[int, ...], ...]:
        """A word has other tokens at the start of a text than after a space."""
        spellings = {space + word.lstrip() for word in words for space in ("", " ")}
        encode = self.prompts.tokenizer.encode
        return tuple(filter(None, {tuple(encode(text, add_special_tokens=False)) for text in spellings}))


def _narrowed(own: TokenFilter | None, allowed_ids: list[int] | None) -> TokenFilter | None:
    """The model's own filter, less what the request does not allow. One that forces a token stays."""
    if allowed_ids is None or (own and own.keep):
        return own
    return TokenFilter(tuple(set(allowed_ids).difference(own.token_ids if own else ())), keep=True)


def _room_after(prompt: Prompt, core: Ready) -> int:
    num_cross_blocks = core.limits.num_cross_blocks(prompt)
    room = min(core.context_length, core.limits.max_tokens_with(num_cross_blocks)) - len(prompt.token_ids)
    if room < 1:
        raise InvalidRequest(
            f"the request can never fit the KV pool of {core.limits.num_blocks} blocks: "
            f"its media need {num_cross_blocks}, and it has {len(prompt.token_ids)} tokens besides"
        )
    return room
