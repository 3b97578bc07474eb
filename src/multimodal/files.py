"""The reader of one request's media files, which are inline or at URLs on allowed hosts."""

import asyncio
import re
import ssl
import time
from collections.abc import Collection
from contextlib import aclosing, closing
from functools import cache
from threading import Event

import httpx

from despina.errors import DespinaError, InvalidRequest
from despina.multimodal.payload import check_size, file_bytes

POLL_SECONDS = 0.05  # how often a thread that waits looks whether its request has ended

_URL = re.compile(r"\s*https?://", re.IGNORECASE)
_MAX_URL_LENGTH = 1 << 14
_MAX_REDIRECTS = 5
# A compressed body could grow far past the limit in one chunk.
_HEADERS = {"Accept": "*/*", "Accept-Encoding": "identity", "User-Agent": "despina"}

_tls_context = cache(ssl.create_default_context)


def _as_text(payload: bytes | str) -> str:
    return payload if isinstance(payload, str) else payload.decode(errors="replace")


def is_url(payload: bytes | str) -> bool:
    """Return whether `payload` is an HTTP address, and not a file's content."""
    return bool(_URL.match(_as_text(payload[:72])))


class FileReader:
    """Gets the bytes of one request's files, within its limits on size and time."""

    def __init__(
        self, max_bytes: int, allowed_hosts: Collection[str], seconds: float, has_ended: Event | None = None
    ) -> None:
        """Limit each file to `max_bytes`, and all URLs together to `seconds`. Read none after `has_ended`."""
        self._max_bytes = max_bytes
        self._has_ended = has_ended or Event()
        self._hosts = {host.lower().rstrip(".") for host in allowed_hosts}
        self._seconds = self._seconds_left = seconds

    def check_wanted(self) -> None:
        if self._has_ended.is_set():
            raise DespinaError("the request has ended")

    def read(self, payload: bytes | str) -> bytes:
        self.check_wanted()
        if not is_url(payload):
            return file_bytes(payload, self._max_bytes)
        if len(payload) > _MAX_URL_LENGTH:
            raise InvalidRequest(f"the URL has {len(payload)} characters, over {_MAX_URL_LENGTH}")
        started = time.monotonic()
        try:
            # httpx's timeouts are per read, so a server that trickles never hits them; a task can be
            # cancelled anywhere. Unlike `asyncio.run`, this does not then wait for a slow name lookup.
            with closing(asyncio.new_event_loop()) as loop:
                try:
                    data = loop.run_until_complete(self._fetch_while_wanted(_as_text(payload).strip()))
                finally:
                    loop.run_until_complete(loop.shutdown_asyncgens())
        except TimeoutError as error:
            raise InvalidRequest(
                f"the request's URLs took over {self._seconds:g} s (`media_fetch_seconds`)"
            ) from error
        except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError) as error:
            raise InvalidRequest(f"the URL cannot be fetched ({type(error).__name__}: {error})") from error
        self._seconds_left -= time.monotonic() - started
        if not data:
            raise InvalidRequest("the file is empty")
        return data

    def _allowed(self, url: httpx.URL, what: str) -> httpx.URL:
        """Return `url` if it is allowed. The same object is then requested, so parsers cannot disagree."""
        names = {url.host.rstrip("."), url.raw_host.decode().rstrip(".")}
        if url.scheme not in ("http", "https") or names.isdisjoint(self._hosts):
            raise InvalidRequest(
                f"{what} {url.scheme:.20}://{url.host:.100}, which is not in `allowed_media_domains`; "
                "send the file's content, as base64 or a data URL"
            )
        if not 0 <= (url.port or 0) < 2**16:
            raise InvalidRequest(f"{what} port {url.port}, which does not exist")
        return url

    async def _fetch_while_wanted(self, address: str) -> bytes:
        fetch = asyncio.create_task(self._fetch(address))
        while not fetch.done():
            if self._has_ended.is_set():
                fetch.cancel()
            await asyncio.wait([fetch], timeout=POLL_SECONDS)
        if fetch.cancelled():
            self.check_wanted()
        return fetch.result()

    async def _fetch(self, address: str) -> bytes:
        url = self._allowed(httpx.URL(address), "this is a URL on")
        # A bare transport: a client would log each URL, keep cookies and obey proxy variables.
        async with asyncio.timeout(self._seconds_left), httpx.AsyncHTTPTransport(_tls_context()) as transport:
            for _ in range(_MAX_REDIRECTS + 1):
                request = httpx.Request("GET", url, headers=_HEADERS)
                async with aclosing(await transport.handle_async_request(request)) as response:
                    if not response.has_redirect_location:
                        return await self._body(response)
                    url = self._allowed(url.join(response.headers["location"]), "the URL redirects to")
        raise InvalidRequest(f"the URL redirects more than {_MAX_REDIRECTS} times")

    async def _body(self, response: httpx.Response) -> bytes:
        if response.status_code != 200:
            raise InvalidRequest(f"the URL gave HTTP status {response.status_code}")
        if (encoding := response.headers.get("content-encoding", "identity")).lower() != "identity":
            raise InvalidRequest(
                f"the URL's server compressed the file ({encoding:.20}), though asked not to"
            )
        check_size(int(response.headers.get("content-length", 0)), self._max_bytes)
        body = bytearray()
        async for chunk in response.aiter_raw():
            body += chunk
            check_size(len(body), self._max_bytes, "at least ")
        return bytes(body)
