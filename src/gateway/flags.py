"""The gateway's flags. Where `vllm serve` has the same flag, it has the same name and form here."""

import argparse
import itertools
import json
import re
from typing import Any

_LOG_LEVELS = ("critical", "error", "warning", "info", "debug", "trace")
_SPACED_FLAG = re.compile(r"-[^=]*=.* ", re.DOTALL)
_AFTER_KEYS = "words_after_keys"


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = -1
    if not 0 <= seconds <= 1e6:
        raise argparse.ArgumentTypeError(f"give 0 to 1000000 seconds, not {text!r}")
    return seconds


def _json_strings(text: str) -> list[str]:
    try:
        values = json.loads(text)
    except (RecursionError, ValueError):
        values = None
    if not isinstance(values, list) or not all(isinstance(value, str) for value in values):
        raise argparse.ArgumentTypeError(f"""give a JSON list of strings, as in '["a", "b"]', not {text!r}""")
    return values


def _not_empty(text: str) -> str:
    if not text:  # most likely an unset shell variable, which must not turn TLS off
        raise argparse.ArgumentTypeError("it is empty")
    return text


class _StoreKeys(argparse.Action):
    """argparse takes an unknown flag for a value if it has a space, as in --hf-overrides='{"a": 1}'."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, words: Any, flag: Any = None) -> None:
        keys = list(itertools.takewhile(lambda word: not _SPACED_FLAG.match(word), words))
        if not keys:
            raise argparse.ArgumentError(self, "expected at least one argument")
        setattr(namespace, self.dest, keys)
        vars(namespace).setdefault(_AFTER_KEYS, []).extend(words[len(keys) :])


def pop_words_after_keys(arguments: argparse.Namespace) -> list[str]:
    """Return the words that argparse gave to --api-key, but that belong with the unknown ones."""
    return list(vars(arguments).pop(_AFTER_KEYS, []))


def _add_flag(group: Any, flag: str, **options: Any) -> None:
    """Add `flag` to a parser or a group. vLLM takes it with underscores too, so add that form unlisted."""
    action = group.add_argument(flag, **options)
    unlisted = {"dest": action.dest, "default": argparse.SUPPRESS, "help": argparse.SUPPRESS}
    group.add_argument("--" + flag[2:].replace("-", "_"), **options | unlisted)


def add_shutdown_timeout(group: Any) -> None:
    """Add the flag that bounds a drain, which a Dynamo worker has too."""
    _add_flag(
        group,
        "--shutdown-timeout",
        type=_seconds,
        default=300.0,  # vLLM's default is 0, which cuts every open request at each deploy
        metavar="SECONDS",
        help="how long open requests may go on after SIGTERM; 0 ends them at once (default: %(default)g)",
    )


def _add_general(group: Any) -> None:
    _add_flag(group, "--openai-port", type=int, metavar="N", help="serve OpenAI's API on this port")
    # As in vLLM, a later flag replaces an earlier one, so that a key that was overridden opens nothing.
    _add_flag(
        group,
        "--api-key",
        action=_StoreKeys,
        nargs="+",
        metavar="KEY",
        help="clients must send one (default: $DESPINA_API_KEY[S])",
    )
    _add_flag(group, "--openai-api-key", dest="api_key", nargs=1, metavar="KEY", help="the same, for one key")
    _add_flag(
        group,
        "--openai-max-body-bytes",
        type=int,
        default=128 << 20,  # holds the largest default media file in base64
        metavar="N",
        help="the largest request (default: %(default)s)",
    )
    _add_flag(
        group,
        "--openai-store-bytes",
        type=int,
        default=256 << 20,
        metavar="N",
        help="the memory for stored responses; with 0, none is stored (default: %(default)s)",
    )
    _add_flag(
        group,
        "--openai-store-seconds",
        type=_seconds,
        default=3600.0,
        metavar="SECONDS",
        help="how long a response is stored (default: %(default)g)",
    )
    _add_flag(
        group,
        "--openai-langchain",
        action=argparse.BooleanOptionalAction,
        help="take token ids to embed that may be OpenAI's or the model's as OpenAI's, which LangChain sends",
    )
    add_shutdown_timeout(group)
    _add_flag(group, "--root-path", metavar="PREFIX", help="also serve every route under this prefix")


def _add_tls(group: Any) -> None:
    file = {"type": _not_empty, "metavar": "FILE"}
    _add_flag(group, "--ssl-certfile", **file, help="serve HTTPS, with this certificate and its chain")
    _add_flag(group, "--ssl-keyfile", **file, help="the certificate's key, unless its own file has it")
    _add_flag(group, "--ssl-ca-certs", **file, help="the authorities that sign clients' certificates")
    _add_flag(
        group,
        "--ssl-cert-reqs",
        type=int,
        choices=(0, 1, 2),
        help="a client's certificate is not asked for (0, the default), optional (1) or required (2)",
    )
    _add_flag(group, "--ssl-ciphers", type=_not_empty, metavar="LIST", help="the ciphers for TLS 1.2")


def _add_cors(group: Any) -> None:
    strings = {"type": _json_strings, "metavar": "JSON"}
    _add_flag(group, "--allowed-origins", **strings, help="the sites whose pages may call (default: none)")
    _add_flag(group, "--allowed-methods", **strings, help="the methods that they may use (default: all)")
    _add_flag(group, "--allowed-headers", **strings, help="the headers that they may send (default: all)")
    _add_flag(
        group,
        "--allow-credentials",
        action=argparse.BooleanOptionalAction,
        help="they may send cookies and certificates",
    )


def _add_logs(group: Any) -> None:
    _add_flag(
        group,
        "--disable-uvicorn-access-log",
        action=argparse.BooleanOptionalAction,
        help="write no access log",
    )
    _add_flag(
        group,
        "--disable-access-log-for-endpoints",
        metavar="PATHS",
        help="leave these out of it, as in /health,/metrics (default: the probes and scrapes that pass)",
    )
    _add_flag(
        group,
        "--uvicorn-log-level",
        type=str.lower,
        choices=_LOG_LEVELS,
        help="what the web server logs; from `warning` up there is no access log",
    )
    _add_flag(
        group, "--otlp-traces-endpoint", metavar="URL", help="an OTLP/HTTP collector for Triton's traces"
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the gateway's flags to `parser`."""
    _add_general(parser.add_argument_group("the gateway"))
    _add_tls(parser.add_argument_group("TLS"))
    _add_cors(parser.add_argument_group("CORS"))
    _add_logs(parser.add_argument_group("logs and traces"))


def given_flags(arguments: argparse.Namespace) -> list[str]:
    """Return those of the gateway's flags that `arguments` have at another value than the default."""
    parser = argparse.ArgumentParser()
    add_arguments(parser)
    defaults = vars(parser.parse_args([]))
    names = [name for name, default in defaults.items() if getattr(arguments, name) != default]
    return [f"--{name.replace('_', '-')}" for name in names]
