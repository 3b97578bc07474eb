"""Turns `reasoning_effort` into the variables that a chat template reads. They are found by trial."""

from functools import cached_property
from typing import Any

from despina.engine.chat.messages import ChatMessage
from despina.engine.chat.template import ChatTemplate
from despina.errors import InvalidRequest

_LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_LEVEL_NAMES = ("reasoning_effort", "thinking_effort", "reasoning_strength")
_SWITCH_NAMES = ("thinking", "reasoning")


class EffortVariables:
    """The variables by which one chat template is told how much to think."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._nearest_levels: dict[str, str] = {}

    def of(self, effort: str, overrides: dict[str, Any]) -> dict[str, Any]:
        """Return the variables for `effort`. The request's `overrides` may turn the thought on or off."""
        thinks = bool(overrides.get("enable_thinking", effort != "none"))
        if effort not in _LEVELS:
            return self._variables(effort, effort, thinks)
        if effort not in self._nearest_levels:
            self._nearest_levels[effort] = self._nearest_level(effort)
        return self._variables(effort, self._nearest_levels[effort], thinks)

    def _variables(self, effort: str, level: str, thinks: bool) -> dict[str, Any]:
        variables: dict[str, Any] = dict.fromkeys(_LEVEL_NAMES, level)
        variables["enable_thinking"] = thinks
        variables["low_effort"] = effort in ("minimal", "low")
        variables["medium_effort"] = effort in ("minimal", "low", "medium")
        if not thinks:
            variables["thinking_budget"] = 0
        return variables | dict.fromkeys(self._switches, thinks)

    def _nearest_level(self, effort: str) -> str:
        """Return `effort` if the template takes it, and otherwise the next level above it, or below."""
        index = _LEVELS.index(effort)
        for level in (*_LEVELS[index:], *reversed(_LEVELS[:index])):
            if self._trial(**self._variables(effort, level, thinks=effort != "none")):
                return level
        return effort

    @cached_property
    def _switches(self) -> list[str]:
        """The names that switch the thought. Other templates keep an earlier turn's thought under them."""
        return [name for name in _SWITCH_NAMES if self._trial(**{name: True}) != self._trial(**{name: False})]

    def _trial(self, **variables: Any) -> str:
        try:
            return self._template.render([ChatMessage("user", "Hello")], **variables)
        except InvalidRequest:
            return ""
