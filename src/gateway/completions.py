"""/v1/completions."""

from typing import Any

import msgspec

from despina.gateway import limits
from despina.gateway.calls import CallGroup
from despina.gateway.choices import Completion, Reply, num_prompt_logprobs
from despina.gateway.deltas import Delta
from despina.gateway.errors import ApiError
from despina.gateway.fields import Fields
from despina.gateway.logprobs import Offsets, TextLogprobs
from despina.gateway.models import query
from despina.gateway.triton import Inputs

_Json = dict[str, Any]
_Prompt = str | list[int]


class _TextWriter:
    """Writes the choices of /v1/completions. A prompt's scores come with its first choice."""

    def __init__(
        self,
        completion: Completion,
        texts: list[str],
        echoes: bool,
        echoes_logprobs: bool,
        shows_scores: bool,
    ) -> None:
        self._logprobs = completion.logprobs
        self._shows_token_ids = completion.shows_token_ids
        self._texts = texts
        self._echoes = echoes
        self._echoes_logprobs = echoes_logprobs
        self._shows_scores = shows_scores
        self._offsets: dict[int, Offsets] = {}  # by choice, once it has begun
        self._echoed: dict[int, TextLogprobs] = {}  # by prompt
        self._scores: dict[int, msgspec.Raw] = {}  # by prompt
        self._prompt_ids: dict[int, msgspec.Raw] = {}  # by prompt

    async def content(self, delta: Delta) -> _Json:
        prompt = self._texts[delta.prompt_index]
        is_first = delta.choice_index not in self._offsets
        if is_first:
            self._offsets[delta.choice_index] = Offsets(len(prompt))
        if delta.prompt_logprobs:
            await self._keep_scores(delta.prompt_index, delta.prompt_logprobs)

        logprobs = None
        if delta.logprobs:
            logprobs = await self._logprobs.of_text(delta.logprobs, self._offsets[delta.choice_index])
        if is_first and self._echoes_logprobs:
            logprobs = self._echoed[delta.prompt_index] + (logprobs or TextLogprobs())

        choice: _Json = {"text": delta.text, "logprobs": logprobs and logprobs.as_json()}
        if is_first and self._echoes:
            choice["text"] = prompt + delta.text
        if self._shows_scores:
            choice["prompt_logprobs"] = self._scores[delta.prompt_index]
        if delta.input_token_ids:
            self._prompt_ids[delta.prompt_index] = msgspec.Raw(delta.input_token_ids)
        if self._shows_token_ids:
            choice["token_ids"] = delta.output_token_ids
            choice["prompt_token_ids"] = self._prompt_ids.get(delta.prompt_index) if is_first else None
        return choice

    async def _keep_scores(self, prompt_index: int, backend_json: bytes) -> None:
        if self._echoes_logprobs:
            prompt_length = len(self._texts[prompt_index])
            self._echoed[prompt_index] = await self._logprobs.of_echo(backend_json, prompt_length)
        if self._shows_scores:
            self._scores[prompt_index] = await self._logprobs.of_prompt(backend_json)


async def _prompts(fields: Fields) -> list[_Prompt]:
    prompts = []
    num_token_ids = limits.Budget(limits.TOKEN_IDS)
    async for prompt in fields.take_prompts("prompt"):
        if isinstance(prompt, list):
            num_token_ids.spend(len(prompt))
        prompts.append(prompt)
    if not prompts or [] in prompts:
        raise ApiError(400, "`prompt` is or holds an empty list", "prompt")
    return prompts


async def _as_texts(prompts: list[_Prompt], model: str, calls: CallGroup) -> list[str]:
    questions = [{"tokens": prompt} for prompt in prompts if isinstance(prompt, list)]
    for question in questions:
        limits.TOKENS_TO_DECODE.check(len(question["tokens"]), "prompt")
    answers = iter(await query(calls, model, questions))
    return [prompt if isinstance(prompt, str) else next(answers)["prompt"] for prompt in prompts]


async def _check_scores(prompts: list[_Prompt], per_token: int, model: str, calls: CallGroup) -> None:
    """Refuse to score prompts if their log-probabilities would be too many for a reply."""
    texts = [prompt for prompt in prompts if isinstance(prompt, str)]
    num_tokens = sum(len(prompt) for prompt in prompts if isinstance(prompt, list))
    limits.LOGPROBS.check(num_tokens * per_token)
    most_text_tokens = 4 * sum(map(len, texts))  # one for each byte
    if (num_tokens + most_text_tokens) * per_token <= limits.LOGPROBS.most:
        return
    for text in texts:  # one at a time, so that no more is tokenised than the limit allows
        (answer,) = await query(calls, model, [{"prompt": text}])
        num_tokens += answer["count"]
        limits.LOGPROBS.check(num_tokens * per_token)


async def complete_text(fields: Fields, calls: CallGroup) -> Reply:
    """Serve /v1/completions."""
    prompts = await _prompts(fields)
    shows_scores = num_prompt_logprobs(fields) is not None
    echoes = fields.take("echo", bool, default=False)
    num_logprobs = fields.take("logprobs", int, None)
    echoes_logprobs = echoes and num_logprobs is not None
    if echoes_logprobs:
        fields.set_default("prompt_logprobs", num_logprobs)
    num_scores = fields.look("prompt_logprobs", int, None)

    max_tokens = fields.take("max_tokens", int, None)
    generates = max_tokens != 0
    if not (generates or echoes or shows_scores):
        raise ApiError(400, "`max_tokens` can be 0 only with `echo` or `prompt_logprobs`", "max_tokens")
    fields.set_default("max_tokens", max_tokens if generates else 1)
    completion = Completion(fields, num_logprobs, generates)

    if num_scores is not None:
        num_shapes = sum([echoes_logprobs, shows_scores])  # OpenAI's and vLLM's
        copies = completion.num_choices * num_shapes
        await _check_scores(prompts, copies * (num_scores + 1), fields.model, calls)
    texts = [""] * len(prompts)
    if echoes or num_logprobs is not None:  # whose offsets count from the prompt's start
        texts = await _as_texts(prompts, fields.model, calls)
    if echoes and not completion.streams:
        limits.REPLY_BYTES.check(sum(map(len, texts)) * completion.num_choices, "echo")

    writer = _TextWriter(completion, texts, echoes, echoes_logprobs, shows_scores)
    requests: list[Inputs] = [
        {"text_input": prompt.encode()} if isinstance(prompt, str) else {"prompt_token_ids": prompt}
        for prompt in prompts
    ]
    return await completion.reply(calls, requests, "cmpl-", "text_completion", writer.content)
