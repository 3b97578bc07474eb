"""Writes the rule for an object's members, where the optional ones come in any order and at most once.

In a fixed order, a model that skips a key could not go back. It would lose the key, or misspell it.
"""

from dataclasses import dataclass

from despina.engine.structured_output.lark import NOTHING, Rules, repeated

_PARAMETER_BITS = 64
_MAX_UNORDERED = 40  # required members; more than these would leave few bits for the optional ones

# In llguidance's language for parameters.
_UNCHANGED = "_"
_ALWAYS = "true"
_NEVER = "not(true)"


@dataclass
class Members:
    """The members that an object may have. Each is the body of a rule, with its key and its value."""

    required: list[str]
    optional: list[str]  # sorted by key, so that keys which begin alike are tracked together
    other: str | None  # a member with an unlisted key, which may come any number of times
    # These two count only the members that are not required.
    least: int = 0
    most: int | None = None

    @property
    def room(self) -> int | None:
        """How many members fit beside the required ones. None is no limit."""
        if self.other:
            return self.most
        if self.most is None:
            return len(self.optional)
        return min(self.most, len(self.optional))

    @property
    def is_possible(self) -> bool:
        return self.room is None or self.least <= self.room

    @property
    def may_be_empty(self) -> bool:
        return not (self.required or self.least)


def write_members(rules: Rules, members: Members, separator: str, keeps_order: bool) -> str | None:
    """Return a rule for one or more of `members`, or None if there can be none.

    With `keeps_order`, the required ones come in their order. Unlisted keys then follow them, since a model
    that wanted a later required key could otherwise write a misspelling of it.
    """
    if len(members.required) > _MAX_UNORDERED:
        keeps_order = True
    has_unordered_required = members.required and not keeps_order
    has_optional = members.optional and members.room != 0
    if has_unordered_required or has_optional:
        return _AnyOrder(rules, members, separator, keeps_order).write()
    return _in_sequence(rules, members, separator)


def _in_sequence(rules: Rules, members: Members, separator: str) -> str | None:
    """Return a rule for the required members in their order, followed by those with unlisted keys."""
    first = members.required
    least = members.least
    most = members.room
    if not first:
        if most == 0 or not members.other:
            return None
        # The first member has no separator before it, so one of the others is written apart.
        first = [members.other]
        least = max(least - 1, 0)
        if most is not None:
            most -= 1
    head = f" {separator} ".join(first)
    tail = repeated(f"({separator} {members.other})", least, most)
    return rules.add(f"{head} {tail}")


class _AnyOrder:
    """Writes the rules for members that come in any order.

    Plain rules would need one state for each set of members that has been written. But a rule of llguidance
    can carry a parameter of 64 bits. `name::change` goes on to a rule and changes the parameter, and
    `%if condition` allows an alternative only for some of its values. Here it has three fields, from bit 0:

        progress  A bit for each required member. If they keep their order, the number written so far.
        count     How many members have been written that are not required.
        flags     A bit for each optional member, for as many as fit (see `Rules.tracked`).

    For a required member A and an optional member B, the rules are:

        member::_ : A next::set_bit(A) %if A is not written
                  | B more::set_bit(B) %if B is not written, and there is room
        next::_   : "," member::_           %if another may follow | "" %if the object is complete
        more::_   : "," member::incr(count) %if another may follow | "" %if the object is complete

    An alternative can make only one change, and B's sets its flag. So B is counted later, at the separator
    in `more`, whose conditions allow for one member that is not yet counted.
    """

    def __init__(self, rules: Rules, members: Members, separator: str, keeps_order: bool) -> None:
        self._rules = rules
        self._members = members
        self._separator = separator
        self._keeps_order = keeps_order

        number = len(rules.lines)
        self._member_rule = f"member{number}"
        self._after_required = f"next{number}"
        self._after_other = f"more{number}"

        num_required = len(members.required)
        if keeps_order:
            progress_bits = num_required.bit_length()
            full_progress = num_required
        else:
            progress_bits = num_required
            full_progress = (1 << num_required) - 1
        largest_count = max(members.room or 0, members.least)
        self._count_bits = largest_count.bit_length()
        self._first_flag = progress_bits + self._count_bits
        self._progress = f"[0:{progress_bits}]"
        self._count = f"[{progress_bits}:{self._first_flag}]"
        self._has_all_required = _ALWAYS
        if num_required:
            self._has_all_required = f"eq({self._progress}, {full_progress})"

    def write(self) -> str:
        """Define the three rules, and return the name of one that starts them with a parameter of 0."""
        options = self._required_options() + self._optional_options() + self._unlisted_options()
        lines = self._rules.lines
        lines.append(f"{self._member_rule}::_ : {' | '.join(options)}")
        lines.append(self._after_member(self._after_required, num_uncounted=0))
        lines.append(self._after_member(self._after_other, num_uncounted=1))
        # llguidance inlines a rule of one alternative, and panics if that passes a parameter.
        return self._rules.add(f"{self._member_rule}::0x0 | {NOTHING}")

    def _required_options(self) -> list[str]:
        options = []
        for index, member in enumerate(self._members.required):
            if self._keeps_order:
                change = f"incr({self._progress})"
                is_due = f"eq({self._progress}, {index})"
            else:
                change = f"set_bit({index})"
                is_due = f"bit_clear({index})"
            options.append(f"{member} {self._after_required}::{change} %if {is_due}")
        return options

    def _optional_options(self) -> list[str]:
        optional = self._members.optional
        tracked = self._rules.tracked(len(optional), num_bits=_PARAMETER_BITS - self._first_flag)
        has_room = self._has_room(num_uncounted=0)
        options = []
        for index, member in enumerate(optional):
            if index in tracked:
                bit = self._first_flag + index - tracked.start
                change = f"set_bit({bit})"
                is_new = f"bit_clear({bit})"
            else:  # another share's grammar keeps it from coming twice
                change = _UNCHANGED
                is_new = _ALWAYS
            options.append(f"{member} {self._after_other}::{change} %if and({is_new}, {has_room})")
        return options

    def _unlisted_options(self) -> list[str]:
        other = self._members.other
        if not other:
            return []
        is_due = self._has_all_required if self._keeps_order else _ALWAYS
        has_room = self._has_room(num_uncounted=0)
        return [f"{other} {self._after_other}::{_UNCHANGED} %if and({is_due}, {has_room})"]

    def _after_member(self, name: str, num_uncounted: int) -> str:
        """Return the definition of the rule that follows a member: a separator and another, or the end."""
        change = _UNCHANGED
        if num_uncounted and self._count_bits:
            change = f"incr({self._count})"
        has_required = self._has_all_required
        has_room = self._has_room(num_uncounted)
        has_enough = self._has_enough(num_uncounted)
        goes_on = f"{self._separator} {self._member_rule}::{change} %if or(not({has_required}), {has_room})"
        ends = f'"" %if and({has_required}, {has_enough})'
        return f"{name}::_ : {goes_on} | {ends}"

    def _has_room(self, num_uncounted: int) -> str:
        """Return the condition that one more member fits which is not required."""
        room = self._members.room
        if room is None:
            return _ALWAYS
        if room <= num_uncounted:
            return _NEVER
        return f"lt({self._count}, {room - num_uncounted})"

    def _has_enough(self, num_uncounted: int) -> str:
        """Return the condition that `minProperties` is met."""
        least = self._members.least
        if not least:
            return _ALWAYS
        return f"ge({self._count}, {least - num_uncounted})"
