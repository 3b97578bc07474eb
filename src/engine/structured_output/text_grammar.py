"""Writes the inside of a string that must match a client's regex, or a grammar in Lark.

llguidance's lexer is greedy and cannot go back. In JSON, a line's text and the line break after it may both
go on with a backslash, so the client's terminals cannot stay terminals. A grammar without recursion becomes a
single terminal. Any other becomes rules whose terminals are single characters, which is slower.
"""

from despina.engine.structured_output.lark import EMPTY, Rules, either
from despina.engine.structured_output.lark_reader import Group, LarkGrammar, Node, read_lark
from despina.engine.structured_output.pattern_parser import Item, UnsupportedPattern
from despina.engine.structured_output.strings import StringWriter

_START = "start"


class _Recursion(Exception):
    """A definition needs itself, and so cannot be a terminal."""


def write_text(rules: Rules, strings: StringWriter, syntax: str, definition: str) -> str:
    """Return the name of a terminal, or of one of `rules.text_rules`, for the texts that match."""
    if syntax == "regex":
        try:
            return rules.add(strings.matching(definition), "PATTERN")
        except UnsupportedPattern as error:
            raise ValueError(f"the regex {definition:.100} cannot be enforced: {error}") from error
    grammar = read_lark(definition)
    try:
        return _Writer(rules, strings, grammar, as_rules=False).write()
    except _Recursion:
        name = _Writer(rules, strings, grammar, as_rules=True).write()
        rules.text_rules.add(name)
        return name


def _is_terminal(name: str) -> bool:
    return name.lstrip("_")[:1].isupper()


class _Writer:
    def __init__(self, rules: Rules, strings: StringWriter, grammar: LarkGrammar, as_rules: bool) -> None:
        self._rules = rules
        self._strings = strings
        self._grammar = grammar
        self._as_rules = as_rules
        self._kind = "part" if as_rules else "PART"
        self._names: dict[str, str] = {}  # ours, by the client's
        self._open: set[str] = set()  # the client's names of the definitions that are being written
        self._gap = ""  # what may be ignored after a terminal

    def write(self) -> str:
        if self._grammar.ignored:
            ignored = Group([[node] for node in self._grammar.ignored], repeat="{0,}")
            self._gap = self._expression(ignored, is_in_terminal=True)
        return self._rules.add(f"{self._gap} {self._name(_START)}", self._kind)

    def _name(self, name: str) -> str:
        """Write the client's definition of `name` once, and return our name for it."""
        if name in self._open and not self._as_rules:
            raise _Recursion
        if name in self._names:
            return self._names[name]
        if name not in self._grammar.definitions:
            raise ValueError(f"the grammar does not define {name:.100}")

        # A rule may refer to itself, so it gets a name and a line before it has a body.
        lines = self._rules.lines
        line_number = len(lines)
        ours = f"{self._kind}{line_number}"
        self._names[name] = ours
        lines.append(f"{ours}: {EMPTY}")
        self._open.add(name)
        body = self._expression(self._grammar.definitions[name], _is_terminal(name))
        self._open.remove(name)
        lines[line_number] = f"{ours}: {body}"
        return ours

    def _expression(self, node: Node, is_in_terminal: bool) -> str:
        if isinstance(node, Group):
            branches = []
            for branch in node.branches:
                parts = [self._expression(part, is_in_terminal) for part in branch]
                branches.append(" ".join(parts) or EMPTY)
            if node.repeat == "{0,0}":
                return EMPTY
            return self._rules.add(either(branches), self._kind) + node.repeat

        gap = "" if is_in_terminal else self._gap
        if isinstance(node, Item):
            return f"{self._strings.plain([node], self._kind)} {gap}"
        return f"{self._name(node)} {gap}" if _is_terminal(node) else self._name(node)
