"""What a request passes before it reaches the app: its id, the access log, CORS and the API keys."""

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from despina.gateway.access_log import AccessLog
from despina.gateway.keys import KeyCheck
from despina.gateway.options import Options
from despina.gateway.request_ids import ANTHROPICS_ID_HEADER, ID_HEADER, RequestIds


class _RootPath:
    """Takes a proxy's prefix off the path, if the proxy has left it on. All else sees the plain path."""

    def __init__(self, app: ASGIApp, prefix: str) -> None:
        self._app = app
        self._prefix = prefix

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"].startswith(f"{self._prefix}/"):
            scope["path"] = scope["path"].removeprefix(self._prefix)
        # Starlette would redirect a path that ends in a slash, to an address without the prefix.
        scope["path"] = scope["path"].rstrip("/") or "/"
        await self._app(scope, receive, send)


def with_front(app: ASGIApp, options: Options) -> ASGIApp:
    """Wrap `app`, from the inside out. A browser's preflight has no key, so CORS answers before the keys."""
    if options.api_keys:
        app = KeyCheck(app, options.api_keys)
    if options.cors:
        app = CORSMiddleware(
            app,
            allow_origins=options.cors.origins,
            allow_methods=options.cors.methods,
            allow_headers=options.cors.headers,
            allow_credentials=options.cors.allows_credentials,
            expose_headers=[ID_HEADER, ANTHROPICS_ID_HEADER, "Retry-After"],
        )
    if options.has_access_log:
        app = AccessLog(app, options.quiet_paths)
    app = RequestIds(app)
    if options.root_path:
        app = _RootPath(app, options.root_path)
    return app
