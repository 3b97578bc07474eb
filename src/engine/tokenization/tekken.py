"""Loads Mistral's tokenizer file, tekken.json, so that prompts get the tokens that mistral-common gives."""

import logging
from pathlib import Path
from typing import Any

from despina.engine.config.checkpoint import read_json
from despina.errors import LoadError

logger = logging.getLogger(__name__)

_EXTRA = "Despina's `mistral` extra: pip install -U mistral-common"
# mistral-common drops the spaces that end an assistant's message. The template that it writes does not.
_TRIMMED = (
    "{% set text %}TEMPLATE{% endset %}{% for part in text.split(eos_token) %}"
    "{{ part if loop.last else part.rstrip(' ') ~ eos_token }}{% endfor %}"
)


def _chat_template(file: Path) -> str | None:
    """Return the folder's own template, or else the one that mistral-common writes for this version."""
    if any(file.parent.glob("chat_template.j*")):
        return None  # transformers reads it
    config = read_json(file.with_name("tokenizer_config.json")) or {}
    if config.get("chat_template"):
        return config["chat_template"]
    try:
        from mistral_common.integrations.chat_templates.chat_templates import (
            convert_tokenizer_to_chat_template,
        )
    except ImportError:
        logger.warning("This model has no chat template without %s", _EXTRA)
        return ""
    template = convert_tokenizer_to_chat_template(file, plain_thinking_support=False)
    return _TRIMMED.replace("TEMPLATE", template)


def load_tekken(folder: Path) -> Any:
    """Return transformers' tokenizer for the tekken.json in `folder`."""
    from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

    file = folder / "tekken.json"
    try:
        tokenizer = convert_tekken_tokenizer(str(file), _chat_template(file))
    except ImportError as error:
        raise LoadError(f"this tekken.json needs {_EXTRA}") from error
    tokenizer.add_bos_token = True
    return tokenizer
