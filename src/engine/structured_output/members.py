"""Writes the rule for an object's members, where the optional ones come in any order and at most once.

In a fixed order, a model that skips a key could not go back. It would lose the key, or misspell it.
The rule has a parameter of 64 bits, which holds what has been written.
"""

from dataclasses import dataclass

from despina.engine.structured_output.lark import NOTHING, Rules, repeated

_PARAMETER_BITS = 64
_MAX_UNORDERED = 40  # required members; more than these would leave few bits for the optional ones


@dataclass
class Members:
    """Each member is a rule's body."""

    required: list[str]
    optional: list[str]  # sorted by key, so that keys which begin alike are tracked together
    other: str | None  # a member with an unlisted key, which may come any number of times
    least: int = 0  # of the members that are not required
    most: int | None = None

    @property
    def room(self) -> int | None:
        """How many members fit beside the required ones."""
        if self.other:
            return self.most
        return len(self.optional) if self.most is None else min(self.most, len(self.optional))

    @property
    def is_possible(self) -> bool:
        return self.room is None or self.least <= self.room

    @property
    def may_be_empty(self) -> bool:
        return not (self.required or self.least)


def _once(bit: int) -> tuple[str, str]:
    """Return the change to the parameter, and the condition, for a member that comes at most once."""
    return f"set_bit({bit})", f"bit_clear({bit})"


def write_members(rules: Rules, members: Members, separator: str, keeps_order: bool) -> str | None:
    """Return a rule for one or more of `members`, or None if there can be none.

    With `keeps_order`, the required ones come in their order. Unlisted keys then follow them, since a model
    that wanted a later required key could otherwise write a misspelling of it.
    """
    keeps_order |= len(members.required) > _MAX_UNORDERED
    is_sequence = keeps_order or not members.required
    if not (is_sequence and (members.room == 0 or not members.optional)):
        return _in_any_order(rules, members, separator, keeps_order)
    first = members.required
    least = members.least
    most = members.room
    if not first:
        if most == 0 or not members.other:
            return None
        first = [members.other]
        least = max(least - 1, 0)
        most = most and most - 1
    return rules.add(
        f"{f' {separator} '.join(first)} {repeated(f'({separator} {members.other})', least, most)}"
    )


def _in_any_order(rules: Rules, members: Members, separator: str, keeps_order: bool) -> str:
    """The parameter holds the required members, the count of the others, and a bit for each optional one."""
    member, after_required, after_other = (f"{word}{len(rules.lines)}" for word in ("member", "next", "more"))
    num_required = len(members.required)
    room = members.room
    count_at = num_required.bit_length() if keeps_order else num_required
    flags_at = count_at + max(room or 0, members.least).bit_length()
    progress = f"[0:{count_at}]"
    count = f"[{count_at}:{flags_at}]"
    whole = num_required if keeps_order else (1 << num_required) - 1
    has_required = f"eq({progress}, {whole})" if num_required else "true"

    def has_room(num_uncounted: int) -> str:
        if room is None:
            return "true"
        return f"lt({count}, {room - num_uncounted})" if room > num_uncounted else "not(true)"

    options = []
    for at, one in enumerate(members.required):
        step, is_due = (f"incr({progress})", f"eq({progress}, {at})") if keeps_order else _once(at)
        options.append(f"{one} {after_required}::{step} %if {is_due}")
    tracked = rules.tracked(len(members.optional), _PARAMETER_BITS - flags_at)
    for at, one in enumerate(members.optional):
        step, is_new = _once(flags_at + at - tracked.start) if at in tracked else ("_", "true")
        options.append(f"{one} {after_other}::{step} %if and({is_new}, {has_room(0)})")
    if members.other:
        is_due = has_required if keeps_order else "true"
        options.append(f"{members.other} {after_other}::_ %if and({is_due}, {has_room(0)})")
    rules.lines.append(f"{member}::_ : {' | '.join(options)}")

    # A step changes the parameter in one way only, so a member is counted at the separator after it.
    for name, num_uncounted in ((after_required, 0), (after_other, 1)):
        step = f"incr({count})" if num_uncounted and flags_at > count_at else "_"
        has_enough = f"ge({count}, {members.least - num_uncounted})" if members.least else "true"
        goes_on = f"{separator} {member}::{step} %if or(not({has_required}), {has_room(num_uncounted)})"
        rules.lines.append(f'{name}::_ : {goes_on} | "" %if and({has_required}, {has_enough})')
    # llguidance inlines a rule of one alternative, and panics if that passes a parameter.
    return rules.add(f"{member}::0x0 | {NOTHING}")
