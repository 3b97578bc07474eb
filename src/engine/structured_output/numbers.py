"""Writes the terminals for JSON's numbers between two bounds, with and without an exponent."""

import math
from decimal import Decimal
from functools import lru_cache

from despina.engine.schemas.variant import Bound

_DIGITS = "0123456789abcdef"
_FRACTION = r"(\.[0-9]+)?"
_PLAIN = f"(0|[1-9][0-9]*){_FRACTION}"  # an unsigned number without an exponent
_MOST_DECIMALS = 17  # before an exponent
_MANTISSA = rf"[1-9](\.[0-9]{{1,{_MOST_DECIMALS}}})?"
# The exponents that a float can have.
_LEAST_EXPONENT = -324
_MOST_EXPONENT = 308
# The factors whose multiples have few endings, and the digits of those. More would exhaust the lexer.
_ENDING_WIDTHS = {1: 0, 2: 1, 5: 1, 25: 2, 125: 3}
_ZERO = Bound(Decimal(0))


def _any_regex(options: list[str]) -> str:
    return f"({'|'.join(options)})"


def _any_terminal(options: list[str]) -> str:
    return f"({' | '.join(options)})"


# Whole numbers.


def _digit_class(first: int, count: int = 1) -> str:
    """Return a regex for one of the `count` digits from `first` on, in either case."""
    digits = _DIGITS[first : first + count]
    both_cases = "".join(dict.fromkeys(digits + digits.upper()))
    if len(both_cases) > 1:
        return f"[{both_cases}]"
    return both_cases


def numerals(low: int, high: int, width: int, base: int = 10) -> str:
    """Return a regex for the numbers from `low` to `high`, written with `width` digits of either case.

    The range is cut into blocks. Each has fixed digits, then one from a range, and then free ones. So 118 to
    299 becomes 11[89], 1[2-9][0-9] and 2[0-9][0-9].
    """
    blocks = []
    while low <= high:
        num_left = high - low + 1
        # Free as many digits as are zero in `low`, while a whole run of them still fits.
        num_free = 0
        step = 1
        while num_free < width - 1 and low % (step * base) == 0 and step * base <= num_left:
            num_free += 1
            step *= base
        first_digit = low // step % base
        count = min(base - first_digit, num_left // step)

        block = ""
        for place in range(width - 1, num_free, -1):
            block += _digit_class(low // base**place % base)
        block += _digit_class(first_digit, count)
        if num_free:
            block += f"{_digit_class(0, base)}{{{num_free}}}"
        blocks.append(block)
        low += count * step
    return _any_regex(blocks)


def _naturals(low: int, high: int | None) -> str:
    """Return a regex for the numbers from `low`, which is not negative, to `high`, without leading zeros."""
    options = []
    narrowest = len(str(low))
    if high is None:
        options.append(f"[1-9][0-9]{{{narrowest},}}")  # every number with more digits than `low`
        high = 10**narrowest - 1
    widest = len(str(high))
    for width in range(narrowest, widest + 1):
        first = low if width == narrowest else 10 ** (width - 1)
        last = min(high, 10**width - 1)
        options.append(numerals(first, last, width))
    return _any_regex(options)


def _whole_numbers(low: int | None, high: int | None, plus: str = "", minus: str = "-") -> str:
    """Return a regex for the numbers from `low` to `high`. `plus` and `minus` are regexes for the signs."""
    options = []
    if high is None or high >= 0:
        least = max(low or 0, 0)
        options.append(plus + _naturals(least, high))
    if low is None or low < 0:
        least = max(-(high or 0), 1)
        most = None if low is None else -low
        options.append(minus + _naturals(least, most))
    return _any_regex(options)


def _first_integer(low: Bound) -> int:
    if low.is_exclusive:
        return math.floor(low.value) + 1
    return math.ceil(low.value)


def integers(low: Bound | None, high: Bound | None) -> str | None:
    """Return a terminal for the integers between the bounds, or None if there is none."""
    first = _first_integer(low) if low else None
    last = -_first_integer(-high) if high else None
    if first is not None and last is not None and first > last:
        return None
    return f"/{_whole_numbers(first, last)}/"


# Numbers with a fraction or an exponent.


def _later_digits(digits: str, is_exclusive: bool) -> str:
    """Return a regex for the numerals from `digits` on, among those with the point in the same place."""
    digits = digits.rstrip("0.")
    options = []
    # A numeral is larger if it starts alike, and then has a larger digit.
    for index, digit in enumerate(digits):
        if digit not in ".9":
            start = digits[:index].replace(".", r"\.")
            options.append(f"{start}[{int(digit) + 1}-9]")
    # Or it starts with all of `digits`. To be larger then, it needs another digit that is not zero.
    whole = digits.replace(".", r"\.")
    if is_exclusive:
        whole += "[0.]*[1-9]"
    options.append(whole)
    return f"{_any_regex(options)}[0-9.]*"


def _exponents(low: int, high: int) -> str:
    exponents = _whole_numbers(low, high, plus=r"\+?0?", minus="-0?")
    return f"/[eE]{exponents}/"


def _at_least(bound: Bound) -> str:
    """Return a terminal for the unsigned numbers from `bound` on."""
    # Without an exponent, a number has more digits before its point, or as many and later ones.
    value = bound.value.copy_abs()
    plain = f"{value:f}"
    width = len(plain.partition(".")[0])
    later_plain = _later_digits(plain, bound.is_exclusive)
    options = [
        f"/[1-9][0-9]{{{width},}}{_FRACTION}/",
        f"/[0-9]{{{width}}}{_FRACTION}/ & /{_PLAIN}/ & /{later_plain}/",
    ]

    # With one, it has a larger exponent, or the same and a later mantissa.
    if value:
        exponent = value.adjusted()
        mantissa = f"{value:e}".partition("e")[0]
        later_mantissa = _later_digits(mantissa, bound.is_exclusive)
    else:  # start from the smallest float, 5e-324
        exponent = _LEAST_EXPONENT
        later_mantissa = _later_digits("5", is_exclusive=False)
    if exponent < _MOST_EXPONENT:
        options.append(f"/{_MANTISSA}/ {_exponents(exponent + 1, _MOST_EXPONENT)}")
    options.append(f"(/{_MANTISSA}/ & /{later_mantissa}/) {_exponents(exponent, exponent)}")
    return _any_terminal(options)


def _unsigned(low: Bound | None, high: Bound | None) -> str | None:
    """Return a terminal for those numbers between the bounds that are not negative."""
    low = max(low or _ZERO, _ZERO)
    if high is None:
        return _at_least(low)
    if not low.is_below(high):
        return None
    beyond = Bound(high.value, is_exclusive=not high.is_exclusive)
    return f"({_at_least(low)} & ~{_at_least(beyond)})"


def numbers(low: Bound | None, high: Bound | None) -> str | None:
    """Return a terminal for the numbers between the bounds, or None if there is none."""
    if low is None and high is None:
        return f"/-?{_PLAIN}([eE][+-]?[0-9]+)?/"
    options = []
    positive = _unsigned(low, high)
    if positive:
        options.append(positive)
    mirrored_low = -high if high else None
    mirrored_high = -low if low else None
    negative = _unsigned(mirrored_low, mirrored_high)
    if negative:
        options.append(f'"-" {negative}')
    return " | ".join(options) or None


# Multiples.


def _digit_is(digit: str, place: int) -> str:
    """Return a regex for the unsigned numbers that have `digit` at the place that is worth 10 ** `place`."""
    if place >= 0:
        written = f"[0-9]*{digit}[0-9]{{{place}}}{_FRACTION}"
        left_out = f"[0-9]{{0,{place}}}{_FRACTION}"
    else:
        before = -place - 1
        written = rf"[0-9]+\.[0-9]{{{before}}}{digit}[0-9]*"
        left_out = rf"[0-9]+(\.[0-9]{{0,{before}}})?"
    if digit == "0":
        return f"{written}|{left_out}"
    return written


def _endings(factor: int, width: int, place: int) -> str:
    """Return a terminal for the numbers whose `width` digits from `place` up are a multiple of `factor`."""
    options = []
    for ending in range(0, 10**width, factor):
        digits = f"{ending:0{width}}"
        conditions = []
        for offset, digit in enumerate(reversed(digits)):
            conditions.append(f"/{_digit_is(digit, place + offset)}/")
        options.append(" & ".join(conditions))
    return _any_terminal(options)


@lru_cache(256)
def multiples(step: Decimal) -> str | None:
    """Return a terminal for the multiples of `step`, or None if their last digits do not identify them.

    They do for 0.25, whose multiples end in .00, .25, .50 or .75, but not for 3.
    """
    # The step is `factor` * 10 ** `place`.
    place = step.normalize().as_tuple().exponent
    assert isinstance(place, int)
    factor = int(step.scaleb(-place))
    width = _ENDING_WIDTHS.get(factor)
    if width is None:
        return None

    # Without an exponent, a multiple has only zeros below `place`, and one of the endings from there up.
    plain = rf"/[0-9]+(\.[0-9]{{0,{-place}}}0*)?/"
    if place > 0:
        plain = rf"/(0|[0-9]+0{{{place}}})(\.0+)?/"
    if width:
        plain += f" & {_endings(factor, width, place)}"
    options = [plain]

    # With one, all the mantissa's digits have to lie above the ending, which is then zeros.
    lowest_place = place + width
    most_decimals = min(_MOST_DECIMALS, _MOST_EXPONENT - lowest_place)
    for num_decimals in range(most_decimals + 1):
        exponents = _exponents(lowest_place + num_decimals, _MOST_EXPONENT)
        options.append(rf"/[1-9](\.[0-9]{{0,{num_decimals}}})?/ {exponents}")
    return f'"-"? {_any_terminal(options)}'
