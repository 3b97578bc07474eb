"""Counts the gateway's responses, as vLLM's `http_requests_total` does. No label holds a client's text."""

from collections import Counter
from collections.abc import Awaitable, Sequence
from http import HTTPMethod

from prometheus_client.core import CounterMetricFamily, Metric
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_UNCOUNTED = ("/metrics", "/health", "/version")  # the routes that start so are for probes


class HttpCounts:
    """The numbers of answered requests, by route, method and status."""

    def __init__(self) -> None:
        self._counts = Counter[tuple[str, str, int]]()

    def add(self, handler: str, method: str, status: int) -> None:
        known_method = method if method in HTTPMethod.__members__ else "other"
        self._counts[handler, known_method, status] += 1

    def family(self) -> Metric:
        labels = ["handler", "method", "status", "code"]
        family = CounterMetricFamily("http_requests_total", "Responses, by route and status", labels=labels)
        for (handler, method, status), count in self._counts.items():
            family.add_metric([handler, method, f"{status // 100}xx", str(status)], count)
        return family


class CountingMiddleware:
    """Counts each response as it starts. It goes outside all other middleware, to see their refusals too."""

    def __init__(self, app: ASGIApp, counts: HttpCounts, routes: Sequence[Route]) -> None:
        self._app = app
        self._counts = counts
        self._routes = routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_counted = False

        def send_counted(message: Message) -> Awaitable[None]:
            """Count a response's first message. A coroutine would cost each chunk of a stream more."""
            nonlocal is_counted
            if not is_counted and message["type"] == "http.response.start":
                is_counted = True
                self._count(scope, message["status"])
            return send(message)

        await self._app(scope, receive, send_counted)

    def _count(self, scope: Scope, status: int) -> None:
        patterns = (route.path_format for route in self._routes if route.path_regex.match(scope["path"]))
        handler = next(patterns, "none")
        if not handler.startswith(_UNCOUNTED):
            self._counts.add(handler, scope["method"], status)
