"""API keys: which routes need one, and whose request it is."""

import hashlib
import os
from collections.abc import Sequence

import msgspec
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from despina.gateway.errors import ApiError

_OPEN_PATHS = ("/health", "/metrics", "/version")  # every other path needs a key, whatever is added later
_REFUSAL = ApiError(
    401,
    "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or as `x-api-key: KEY`",
    code="invalid_api_key",
)


def _digest(key: bytes) -> str:
    return hashlib.sha256(b"despina tenant " + key).hexdigest()


def _offered_keys(headers: Headers) -> list[bytes]:
    """Anthropic's clients may send both headers, with a placeholder in one."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    keys = [token] if scheme.lower() == "bearer" else []
    keys.append(headers.get("x-api-key", ""))
    return [key.encode("latin-1").strip() for key in keys]


class KeyCheck:
    """Refuses a request that has none of the keys, and names the tenant of any other."""

    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app = app
        # Only digests are compared, so the time that a comparison takes says nothing about a key.
        self._key_numbers = {_digest(os.fsencode(key)): number for number, key in enumerate(keys, 1)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in _OPEN_PATHS or scope["path"].startswith("/health/"):
            await self._app(scope, receive, send)
            return
        digests = map(_digest, _offered_keys(Headers(scope=scope)))
        tenant = next((digest for digest in digests if digest in self._key_numbers), None)
        if tenant is None:
            body = msgspec.json.encode(_REFUSAL.body(scope["path"]))
            refusal = Response(body, _REFUSAL.status, {"WWW-Authenticate": "Bearer"}, "application/json")
            await refusal(scope, receive, send)
            return
        exchange = scope["state"]["exchange"]
        exchange.tenant = tenant
        exchange.key_number = self._key_numbers[tenant]
        await self._app(scope, receive, send)
