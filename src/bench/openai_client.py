"""The benchmark's streaming client for an OpenAI-compatible server."""

import base64
import os
from collections.abc import AsyncIterator
from typing import Any

import httpx
import msgspec

from despina.bench.load import Trace
from despina.bench.workload import Job
from despina.errors import DespinaError, describe

_CHECK_SECONDS = 10


def _request(model: str, job: Job) -> tuple[str, dict[str, Any]]:
    """Return the route and body for `job`. As on Triton, text alone is a raw prompt, and media is a chat."""
    body = {
        "model": model,
        "max_tokens": job.max_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True, "continuous_usage_stats": True},
    }
    if not job.media:
        return "completions", body | {"prompt": job.text}
    data = base64.b64encode(job.file).decode()
    media = (
        {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{data}"}}
        if job.media == "image"
        else {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}
    )
    content = [media, {"type": "text", "text": job.text}]
    return "chat/completions", body | {"messages": [{"role": "user", "content": content}]}


def _has_text(choice: dict[str, Any]) -> bool:
    delta = choice.get("delta") or {}
    return any((choice.get("text"), *map(delta.get, ("content", "reasoning", "reasoning_content"))))


def _spread(total: int, trace: Trace) -> None:
    """Spread `total` tokens evenly over the chunks of `trace`, for when only the total is known."""
    chunks = len(trace.counts)
    trace.counts = [total * (index + 1) // chunks - total * index // chunks for index in range(chunks)]


async def _events(response: httpx.Response) -> AsyncIterator[dict[str, Any]]:
    """Yield the stream's events, and raise the error that one may hold."""
    async for line in response.aiter_lines():
        data = line.removeprefix("data:").strip()
        if not line.startswith("data:") or data == "[DONE]":
            continue
        event = msgspec.json.decode(data)
        error = event.get("error")
        if error:
            message = error.get("message", error) if isinstance(error, dict) else error
            raise DespinaError(str(message))
        yield event


async def _read_events(response: httpx.Response, trace: Trace) -> None:
    total = 0
    has_running_count = None
    is_finished = False
    async for event in _events(response):
        previous = total
        usage = event.get("usage")
        if usage:
            total = usage["completion_tokens"]
            trace.input_tokens = usage.get("prompt_tokens")
        for choice in event.get("choices") or ():
            if has_running_count is None:
                has_running_count = bool(usage)
            trace.add(total - previous if has_running_count else int(_has_text(choice)))
            is_finished = is_finished or bool(choice.get("finish_reason"))
            # A token need not be text: a special one is skipped, and half a character is held back.
            if is_finished and not trace.counts:
                trace.add(1)
    if not is_finished:
        raise DespinaError("the stream ended before the output did")
    if not total:
        raise DespinaError("the server reports no `usage`, so its tokens cannot be counted")
    if total != sum(trace.counts):
        _spread(total, trace)


class OpenAIClient:
    """Streams jobs through any server that has OpenAI's API."""

    def __init__(self, url: str, model: str | None = None) -> None:
        """Use `url` as the API's base, which ends in /v1. That is added to a bare host."""
        try:
            self.url = url.rstrip("/") + ("/v1" if httpx.URL(url).path == "/" else "")
        except httpx.InvalidURL as error:
            raise DespinaError(f"{url} is not a URL: {error}") from error
        self.model = model or ""
        self._tls = httpx.create_ssl_context()
        # A client for each stream: one shared pool searches all its connections at every request.
        self._idle: list[httpx.AsyncClient] = []

    def _connect(self) -> httpx.AsyncClient:
        key = os.environ.get("DESPINA_BENCH_API_KEY")
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        return httpx.AsyncClient(base_url=self.url, headers=headers, verify=self._tls, timeout=None)

    async def open(self) -> None:
        self._idle.append(self._connect())
        try:
            response = await self._idle[0].get("models", timeout=_CHECK_SECONDS)
            if self.model:  # servers take names that they do not list
                return
            models = sorted(model["id"] for model in response.raise_for_status().json()["data"])
        except httpx.TransportError as error:
            raise DespinaError(f"no server answers at {self.url}: {describe(error)}") from error
        except (httpx.HTTPError, KeyError, TypeError, ValueError) as error:
            cause = f"{self.url}/models gave no list (HTTP {response.status_code})"
            raise DespinaError(f"{cause}; name the model with --model") from error
        if len(models) != 1:
            raise DespinaError(f"choose a model with --model; ready: {', '.join(models) or 'none'}")
        self.model = models[0]

    async def stream(self, job: Job, trace: Trace) -> None:
        route, body = _request(self.model, job)
        client = self._idle.pop() if self._idle else self._connect()
        try:
            async with client.stream("POST", route, json=body) as response:
                if not response.is_success:
                    await response.aread()
                    raise DespinaError(f"HTTP {response.status_code}: {response.text[:300]}")
                await _read_events(response, trace)
        finally:
            self._idle.append(client)

    async def close(self) -> None:
        while self._idle:
            await self._idle.pop().aclose()
