"""The gateway's options, read from its flags and the environment. A flag that would do nothing is refused."""

import argparse
import os
import re
from dataclasses import dataclass, field

from despina.errors import LoadError
from despina.gateway.tls import Tls

_KEY_VARIABLE = "DESPINA_API_KEY"
_KEYS_VARIABLE = "DESPINA_API_KEYS"  # several, with white space between them
_ORIGIN = re.compile(r"\*|null|[a-z][a-z0-9+.-]*://[^/*\s]+")
_LEVELS_WITHOUT_ACCESS_LOG = ("warning", "error", "critical")  # as in uvicorn, where it is at `info`


@dataclass(frozen=True)
class Cors:
    """Which sites' pages may call the gateway, and how."""

    origins: list[str]
    methods: list[str]
    headers: list[str]
    allows_credentials: bool


@dataclass(frozen=True)
class Options:
    """The gateway's flags, checked."""

    api_keys: list[str] = field(repr=False)
    max_body_bytes: int
    store_bytes: int
    store_seconds: float
    prefers_openai_tokens: bool
    shutdown_timeout: float
    root_path: str
    tls: Tls | None
    cors: Cors | None
    has_access_log: bool
    quiet_paths: frozenset[str] | None  # those that the access log leaves out, if any were named
    uvicorn_log_level: str


def _read_keys(arguments: argparse.Namespace) -> list[str]:
    keys = list(arguments.api_key or ())
    if not keys:
        if _KEY_VARIABLE in os.environ:
            keys.append(os.environ[_KEY_VARIABLE])
        if _KEYS_VARIABLE in os.environ:
            keys += os.environ[_KEYS_VARIABLE].split() or [""]
    keys = [key.strip() for key in keys]  # a secret that was read from a file often ends in a line break
    if "" in keys:  # most likely an unset shell variable, which must not open the server
        raise LoadError("the API key is empty; give one, or leave out its flag or variable")
    return keys


def _refuse_without(needed: str, arguments: argparse.Namespace, names: tuple[str, ...]) -> None:
    for name in names:
        if getattr(arguments, name):
            raise LoadError(f"--{name.replace('_', '-')} needs {needed}")


def _read_tls(arguments: argparse.Namespace) -> Tls | None:
    if not arguments.ssl_certfile:
        dependants = ("ssl_keyfile", "ssl_ca_certs", "ssl_cert_reqs", "ssl_ciphers")
        _refuse_without("--ssl-certfile", arguments, dependants)
        return None
    if not arguments.ssl_ca_certs:
        _refuse_without("--ssl-ca-certs, to check clients against", arguments, ("ssl_cert_reqs",))
    if not arguments.ssl_cert_reqs:
        _refuse_without("--ssl-cert-reqs 1 or 2, or no client is checked", arguments, ("ssl_ca_certs",))
    return Tls(
        ssl_certfile=arguments.ssl_certfile,
        ssl_keyfile=arguments.ssl_keyfile,
        ssl_ca_certs=arguments.ssl_ca_certs,
        ssl_cert_reqs=arguments.ssl_cert_reqs or 0,
        ssl_ciphers=arguments.ssl_ciphers,
    )


def _read_cors(arguments: argparse.Namespace) -> Cors | None:
    if not arguments.allowed_origins:
        dependants = ("allowed_methods", "allowed_headers", "allow_credentials")
        _refuse_without("--allowed-origins, since no origin is allowed by default", arguments, dependants)
        return None
    origins = [origin.lower().removesuffix("/") for origin in arguments.allowed_origins]
    for origin in origins:
        if not _ORIGIN.fullmatch(origin):
            raise LoadError(
                f"--allowed-origins: no browser sends {origin!r}; give SCHEME://HOST[:PORT], or *"
            )
    methods = ["*"] if arguments.allowed_methods is None else arguments.allowed_methods
    return Cors(
        origins=origins,
        methods=[method.upper() for method in methods],
        headers=["*"] if arguments.allowed_headers is None else arguments.allowed_headers,
        allows_credentials=bool(arguments.allow_credentials),
    )


def _read_quiet_paths(arguments: argparse.Namespace) -> frozenset[str] | None:
    paths = arguments.disable_access_log_for_endpoints
    if paths is None:
        return None
    return frozenset(path.strip() for path in paths.split(","))


def read_options(arguments: argparse.Namespace) -> Options:
    """Check the gateway's flags among `arguments`, and add what environment variables say."""
    if arguments.openai_max_body_bytes < 1:
        raise LoadError("--openai-max-body-bytes must be 1 or more")
    if arguments.openai_store_bytes < 0:
        raise LoadError("--openai-store-bytes must be 0 or more")
    root_path = (arguments.root_path or "").strip("/")
    is_quiet = arguments.uvicorn_log_level in _LEVELS_WITHOUT_ACCESS_LOG
    return Options(
        api_keys=_read_keys(arguments),
        max_body_bytes=arguments.openai_max_body_bytes,
        store_bytes=arguments.openai_store_bytes,
        store_seconds=arguments.openai_store_seconds,
        prefers_openai_tokens=bool(arguments.openai_langchain),
        shutdown_timeout=arguments.shutdown_timeout,
        root_path=f"/{root_path}" if root_path else "",
        tls=_read_tls(arguments),
        cors=_read_cors(arguments),
        has_access_log=not (arguments.disable_uvicorn_access_log or is_quiet),
        quiet_paths=_read_quiet_paths(arguments),
        uvicorn_log_level=arguments.uvicorn_log_level or "warning",
    )
