"""A schema's numbers that llguidance cannot take: it reads each as a float64, and each bound as an int64."""

import math
from collections.abc import Iterator
from typing import Any, TypeGuard

EXACT = 2**53  # a float64 holds every integer up to here
LOWER, UPPER = ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")
_WIDEST_BOUND = 2**63 - 1024  # the last float64 that fits an int64
_FINEST_BOUND = 1e-38
_COUNTS = ("maxLength", "maxItems", "maxProperties")
_MOST_DIGITS = 40  # larger numbers are written with an exponent
_LARGEST_EXPONENT = 308


def is_number(value: Any) -> TypeGuard[int | float]:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def holds_big_integer(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(holds_big_integer, value.values() if isinstance(value, dict) else value))
    return type(value) is int and abs(value) > EXACT


def has_big_bound(node: dict[str, Any]) -> bool:
    return any(is_number(node.get(key)) and abs(node[key]) > EXACT for key in LOWER + UPPER)


def tighten_bounds(node: dict[str, Any]) -> None:
    """Move each bound inwards, to the nearest that llguidance holds exactly."""
    for key in LOWER + UPPER:
        if is_number(node.get(key)):
            sign = 1 if key in UPPER else -1
            upper = min(sign * node[key], _WIDEST_BOUND)
            if -_WIDEST_BOUND < upper < float(upper):
                upper = math.nextafter(upper, -math.inf)
            elif 0 < abs(upper) < _FINEST_BOUND:
                upper = 0 if upper > 0 else -_FINEST_BOUND
            node[key] = sign * upper
    for key in _COUNTS:
        if is_number(node.get(key)) and node[key] >= 2**31:  # no answer is that long
            del node[key]


def integer_range(node: dict[str, Any]) -> tuple[int, int]:
    """The least and the greatest integer within the bounds."""
    lows, highs = [-2 * 10**_LARGEST_EXPONENT], [2 * 10**_LARGEST_EXPONENT]
    for key in LOWER + UPPER:
        if is_number(bound := node.get(key)):
            if key in LOWER:
                lows.append(math.ceil(bound) if key == "minimum" else math.floor(bound) + 1)
            else:
                highs.append(math.floor(bound) if key == "maximum" else math.ceil(bound) - 1)
    return max(lows), min(highs)


def big_number_patterns(low: int, high: int, exponents: bool) -> Iterator[str]:
    """Regexes for the whole numbers from `low` to `high` that lie beyond `EXACT` on either side."""
    for sign, least, most in (("", max(low, EXACT), high), ("-", max(-high, EXACT), -low)):
        if least > most:
            continue
        shortest, longest = len(str(least)), len(str(most))
        for length in {shortest, longest}:
            if length <= _MOST_DIGITS:
                yield sign + _between(str(max(least, 10 ** (length - 1))), str(min(most, 10**length - 1)))
        if (inner := min(longest - 1, _MOST_DIGITS)) > shortest:
            yield f"{sign}[1-9][0-9]{{{shortest},{inner - 1}}}"
        if exponents and (powers := "|".join(map(str, range(shortest, longest - 1)))):
            yield rf"{sign}[1-9](\.[0-9]{{1,17}})?[eE]\+?({powers})"


def _between(low: str, high: str) -> str:
    """Both have as many digits."""
    rest = len(low) - 1
    if not low.strip("0") and not high.strip("9"):
        return f"[0-9]{{{len(low)}}}" if low else ""
    if low[0] == high[0]:
        return low[0] + _between(low[1:], high[1:])
    choices = [low[0] + _between(low[1:], "9" * rest), high[0] + _between("0" * rest, high[1:])]
    if int(high[0]) - int(low[0]) > 1:
        choices.append(f"[{int(low[0]) + 1}-{int(high[0]) - 1}][0-9]{{{rest}}}")
    return f"({'|'.join(choices)})"
