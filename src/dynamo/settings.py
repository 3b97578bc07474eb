"""Fits a model's settings to a worker, whose front end makes the prompts and parses the replies."""

from typing import Any

import msgspec
from dynamo._core import get_reasoning_parser_names, get_tool_parser_names

from despina.dynamo.disaggregation import settings_for_mode
from despina.dynamo.flags import Options
from despina.engine.config.kv_events import UNPUBLISHED_EVENTS
from despina.engine.config.settings import Settings
from despina.errors import LoadError


def _pass_on_parser(options: Options, flag: str, name: Any, known: list[str]) -> None:
    """Give the front end the parser that one of vLLM's flags names, unless Dynamo's own flag names one."""
    attribute = f"dyn_{flag}".replace("-", "_")
    if not name or getattr(options.runtime, attribute):
        return
    if name not in known:
        raise LoadError(
            f"--{flag} {name} is none of Dynamo's; give --dyn-{flag} one of {', '.join(sorted(known))}"
        )
    setattr(options.runtime, attribute, name)


def worker_settings(values: dict[str, Any], options: Options) -> Settings:
    """Check `values`, which are those of a model.json, and complete `options` from them."""
    settings = settings_for_mode(values, options.mode)
    if settings.default_chat_template_kwargs:
        raise LoadError(
            "Dynamo's front end renders the chats, and has no `default_chat_template_kwargs`; "
            "use --dyn-default-thinking-mode, or a --chat-template with these defaults"
        )
    if settings.chat_template_content_format != "auto":
        raise LoadError("Dynamo's front end renders the chats, and has no `chat_template_content_format`")
    if settings.chat_template and options.runtime.custom_jinja_template:
        raise LoadError("give --chat-template or --custom-jinja-template, not both")
    _pass_on_parser(options, "tool-call-parser", values.get("tool_call_parser"), get_tool_parser_names())
    _pass_on_parser(options, "reasoning-parser", settings.reasoning_parser, get_reasoning_parser_names())

    if settings.kv_events_config.get("enable_kv_cache_events"):
        return settings
    return msgspec.structs.replace(settings, kv_events_config=UNPUBLISHED_EVENTS)
