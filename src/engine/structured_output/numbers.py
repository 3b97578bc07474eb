"""Writes the terminals for JSON's numbers between two bounds, with and without an exponent."""

import math
from decimal import Decimal
from functools import lru_cache

from despina.engine.schemas.variant import Bound

_DIGITS = "0123456789abcdef"
_FRACTION = r"(\.[0-9]+)?"
_PLAIN = f"(0|[1-9][0-9]*){_FRACTION}"
_MOST_DECIMALS = 17  # before an exponent
_MANTISSA = rf"[1-9](\.[0-9]{{1,{_MOST_DECIMALS}}})?"
_LEAST_EXPONENT, _MOST_EXPONENT = -324, 308  # of a float
# The factors whose multiples have few endings, and the digits of those. More would exhaust the lexer.
_ENDING_WIDTHS = {1: 0, 2: 1, 5: 1, 25: 2, 125: 3}
_ZERO = Bound(Decimal(0))


def numerals(low: int, high: int, width: int, base: int = 10) -> str:
    """Return a regex for the numbers from `low` to `high`, written with `width` digits of either case."""

    def one_of(first: int, count: int = 1) -> str:
        digits = _DIGITS[first : first + count]
        both_cases = "".join(dict.fromkeys(digits + digits.upper()))
        return f"[{both_cases}]" if len(both_cases) > 1 else both_cases

    blocks = []
    while low <= high:  # each block has fixed digits, then one from a range, and then `num_free` free ones
        num_free = 0
        step = 1
        while num_free < width - 1 and low % (step * base) == 0 and low + step * base - 1 <= high:
            num_free = num_free + 1
            step = step * base
        first = low // step % base
        count = min(base - first, (high - low + 1) // step)
        fixed = "".join(one_of(low // base**place % base) for place in range(width - 1, num_free, -1))
        blocks.append(fixed + one_of(first, count) + f"{one_of(0, base)}{{{num_free}}}" * bool(num_free))
        low += count * step
    return f"({'|'.join(blocks)})"


def _naturals(low: int, high: int | None) -> str:
    """Return a regex for the whole numbers from `low`, which is not negative, without leading zeros."""
    widest = len(str(low if high is None else high))
    options = [f"[1-9][0-9]{{{widest},}}"] if high is None else []
    for width in range(len(str(low)), widest + 1):
        first = max(low, 10 ** (width - 1) if width > 1 else 0)
        last = 10**width - 1
        options.append(numerals(first, last if high is None else min(high, last), width))
    return f"({'|'.join(options)})"


def _whole_numbers(low: int | None, high: int | None, plus: str = "", minus: str = "-") -> str:
    options = []
    if high is None or high >= 0:
        options.append(plus + _naturals(max(low or 0, 0), high))
    if low is None or low < 0:
        options.append(minus + _naturals(max(-(high or 0), 1), None if low is None else -low))
    return f"({'|'.join(options)})"


def integers(low: Bound | None, high: Bound | None) -> str | None:
    """Return a terminal for the integers between the bounds, or None if there is none."""
    first = low and (math.floor(low.value) + 1 if low.is_exclusive else math.ceil(low.value))
    last = high and (math.ceil(high.value) - 1 if high.is_exclusive else math.floor(high.value))
    if first is not None and last is not None and first > last:
        return None
    return f"/{_whole_numbers(first, last)}/"


def _later_digits(digits: str, is_exclusive: bool) -> str:
    """Return a regex for the numerals from `digits` on, of those with the point in the same place."""
    digits = digits.rstrip("0.")
    options = [f"{digits[:at]}[{int(one) + 1}-9]" for at, one in enumerate(digits) if one not in ".9"]
    options = [one.replace(".", r"\.") for one in [*options, digits]]
    options[-1] += "[0.]*[1-9]" * is_exclusive
    return f"({'|'.join(options)})[0-9.]*"


def _exponents(low: int, high: int) -> str:
    return "/[eE]" + _whole_numbers(low, high, r"\+?0?", "-0?") + "/"


def _from(bound: Bound) -> str:
    """Return a terminal for the unsigned numbers from `bound` on."""
    plain = f"{bound.value.copy_abs():f}"
    width = len(plain.partition(".")[0])
    options = [
        f"/[1-9][0-9]{{{width},}}{_FRACTION}/",
        f"/[0-9]{{{width}}}{_FRACTION}/ & /{_PLAIN}/ & /{_later_digits(plain, bound.is_exclusive)}/",
    ]
    exponent = bound.value.adjusted() if bound.value else _LEAST_EXPONENT
    if exponent < _MOST_EXPONENT:
        options.append(f"/{_MANTISSA}/ {_exponents(exponent + 1, _MOST_EXPONENT)}")
    mantissa = f"{bound.value.copy_abs():e}".partition("e")[0] if bound.value else "5"
    later = _later_digits(mantissa, bound.is_exclusive and bool(bound.value))
    options.append(f"(/{_MANTISSA}/ & /{later}/) {_exponents(exponent, exponent)}")
    return f"({' | '.join(options)})"


def _unsigned(low: Bound | None, high: Bound | None) -> str | None:
    low = max(low or _ZERO, _ZERO)
    if high is None:
        return _from(low)
    beyond = Bound(high.value, not high.is_exclusive)
    return f"({_from(low)} & ~{_from(beyond)})" if low.is_below(high) else None


def numbers(low: Bound | None, high: Bound | None) -> str | None:
    """Return a terminal for the numbers between the bounds, or None if there is none."""
    if low is None and high is None:
        return f"/-?{_PLAIN}([eE][+-]?[0-9]+)?/"
    positive = _unsigned(low, high)
    negative = _unsigned(high and -high, low and -low)
    return " | ".join(filter(None, [positive, negative and f'"-" {negative}'])) or None


def _digit_is(digit: str, place: int) -> str:
    """Return a regex for the unsigned numbers that have `digit` at the place that is worth 10 ** `place`."""
    if place >= 0:
        written = f"[0-9]*{digit}[0-9]{{{place}}}{_FRACTION}"
        left_out = f"[0-9]{{0,{place}}}{_FRACTION}"
    else:
        before = -place - 1
        written = rf"[0-9]+\.[0-9]{{{before}}}{digit}[0-9]*"
        left_out = rf"[0-9]+(\.[0-9]{{0,{before}}})?"
    return f"{written}|{left_out}" if digit == "0" else written


@lru_cache(256)
def multiples(step: Decimal) -> str | None:
    """Return a terminal for the multiples of `step`, if a few digits tell them, as for 0.25 but not for 3."""
    *_, place = step.normalize().as_tuple()
    assert isinstance(place, int)
    factor = int(step.scaleb(-place))
    if (width := _ENDING_WIDTHS.get(factor)) is None:
        return None
    whole = rf"/(0|[0-9]+0{{{place}}})(\.0+)?/"
    fractional = rf"/[0-9]+(\.[0-9]{{0,{-place}}}0*)?/"
    plain = whole if place > 0 else fractional
    if width:
        endings = (f"{ending:0{width}}"[::-1] for ending in range(0, 10**width, factor))
        options = (
            " & ".join(f"/{_digit_is(one, place + at)}/" for at, one in enumerate(end)) for end in endings
        )
        plain += f" & ({' | '.join(options)})"
    scientific = [
        rf"/[1-9](\.[0-9]{{0,{count}}})?/ {_exponents(place + width + count, _MOST_EXPONENT)}"
        for count in range(min(_MOST_DECIMALS, _MOST_EXPONENT - place - width) + 1)
    ]
    return f'"-"? ({" | ".join([plain, *scientific])})'
