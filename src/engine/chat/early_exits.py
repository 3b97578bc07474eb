"""Ends a chat template's search loops once they have found what they look for.

Jinja has no `break` by default, so templates set a flag and idle through the rest. Gemma 4's does that over
all messages for each one, which takes time by the square of the history.
"""

import re
from functools import lru_cache

import jinja2
from jinja2 import nodes

# A loop's tag, and then one that tests a flag. Both drop the white space around them.
_GUARDED_LOOP = re.compile(r"(?P<loop>\{%- for [^%]*-%\})(?=\s*\{%- if (?:not )?(?P<flag>\w+\.\w+) -%\})")
_KEPT_TEMPLATES = 8


@lru_cache(_KEPT_TEMPLATES)
def with_early_exits(template: str) -> str:
    """Return a template that writes the same, and leaves each loop whose further rounds would do nothing."""
    idling_lines = _lines_of_idling_loops(template) if _GUARDED_LOOP.search(template) else set()

    def with_exit(match: re.Match[str]) -> str:
        line = template.count("\n", 0, match.start()) + 1
        if line not in idling_lines:
            return match[0]
        return match.expand(r"\g<loop>{%- if \g<flag> -%}{%- break -%}{%- endif -%}")

    return _GUARDED_LOOP.sub(with_exit, template)


def _lines_of_idling_loops(template: str) -> set[int]:
    """Return the numbers of the lines on which loops start, if all of those idle."""
    try:
        tree = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(template)
    except jinja2.TemplateSyntaxError:  # such as at a tag of transformers' own
        return set()
    loops = list(tree.find_all(nodes.For))
    return {loop.lineno for loop in loops} - {loop.lineno for loop in loops if not _idles(loop)}


def _idles(loop: nodes.For) -> bool:
    """Return whether a round of `loop` does nothing while a flag from outside it is set."""
    if loop.else_ or not isinstance(loop.target, nodes.Name):
        return False
    match loop.body:
        case [nodes.If(test=flag, body=[])] | [nodes.If(test=nodes.Not(node=flag), elif_=[], else_=[])]:
            names = {name.name for name in flag.find_all(nodes.Name)}
            return names.isdisjoint((loop.target.name, "loop"))
    return False
