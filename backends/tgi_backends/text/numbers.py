"""Numbers in a JSON schema that llguidance would get wrong: it reads each as a float64, and each bound as an int64.

A `node` is one schema or subschema.
"""

import math
import operator
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, TypeGuard

EXACT = 2**53  # a float64 holds every integer up to here
LOWER, UPPER = ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")
_WIDEST_BOUND = 2**63 - 1024  # the last float64 that fits an int64
_FINEST_BOUND = 1e-38
_COUNTS = ("maxLength", "maxItems", "maxProperties")
_MOST_DIGITS = 40  # larger numbers are written with an exponent
_LARGEST_EXPONENT = 308
_MOST_MULTIPLES = 4096
_COMPARISONS = dict(zip(LOWER + UPPER, (operator.ge, operator.gt, operator.le, operator.lt), strict=True))


def is_number(value: Any) -> TypeGuard[int | float]:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def is_rounded(value: Any) -> bool:
    """Whether llguidance would write another number in place of one in this JSON value."""
    if isinstance(value, dict | list):
        return any(map(is_rounded, value.values() if isinstance(value, dict) else value))
    if value == -(2**63):  # llguidance can crash on this one
        return True
    if type(value) is not int:
        return False
    if abs(value) < 2**63:
        return float(value) != value
    # Beyond an int64, llguidance writes the shortest digits that identify the float.
    return abs(value) > 10**_LARGEST_EXPONENT or Fraction(repr(float(value))) != value


def has_rounded_value(node: dict[str, Any]) -> bool:
    return is_rounded([node.get("const"), node.get("enum")])


def has_rounded_range(node: dict[str, Any]) -> bool:
    """Whether there are numbers within the bounds, but none that llguidance holds exactly."""
    if not has_big_bound(node):
        return False
    tightened = dict(node)
    tighten_bounds(tightened)
    (low, high), (least, most) = integer_range(node), integer_range(tightened)
    return low <= high and max(least, -_WIDEST_BOUND) > min(most, _WIDEST_BOUND)


def satisfies(value: float, node: dict[str, Any]) -> bool:
    kinds = node.get("type", ["number"])
    return (
        ("number" in kinds or ("integer" in kinds and value == int(value)))
        and all(holds(value, node[key]) for key, holds in _COMPARISONS.items() if key in node)
        and ("multipleOf" not in node or not Fraction(str(value)) % Fraction(str(node["multipleOf"])))
    )


def few_multiples(node: dict[str, Any]) -> range | None:
    """The integers within the bounds that `multipleOf` allows. None if they are too many to list."""
    (low, high), step = integer_range(node), Fraction(str(node["multipleOf"])).numerator
    multiples = range(low + -low % step, high + 1, step)
    return None if multiples[_MOST_MULTIPLES:] else multiples


def has_big_bound(node: dict[str, Any]) -> bool:
    return any(is_number(node.get(key)) and abs(node[key]) > EXACT for key in LOWER + UPPER)


def tighten_bounds(node: dict[str, Any]) -> None:
    """Move each bound inwards, to one that llguidance holds exactly."""
    for key in LOWER + UPPER:
        if is_number(node.get(key)):
            sign = 1 if key in UPPER else -1
            upper = min(sign * node[key], _WIDEST_BOUND)
            if EXACT < abs(upper) <= _WIDEST_BOUND:
                # Unless the type is integer, llguidance takes the bound to be the float's shortest digits.
                is_integer, limit = node.get("type") in ("integer", ["integer"]), sign * node[key]
                limit = Fraction(limit) - key.startswith("exclusive")
                upper = float(upper)
                while upper > limit or (not is_integer and Fraction(repr(upper)) > limit):
                    upper = math.nextafter(upper, -math.inf)
                upper = int(upper)  # written as a float, llguidance might round it outwards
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
    """A regex for the numbers from `low` to `high`, which have the same number of digits."""
    rest = len(low) - 1
    if not low.strip("0") and not high.strip("9"):
        return f"[0-9]{{{len(low)}}}" if low else ""
    if low[0] == high[0]:
        return low[0] + _between(low[1:], high[1:])
    choices = [low[0] + _between(low[1:], "9" * rest), high[0] + _between("0" * rest, high[1:])]
    if int(high[0]) - int(low[0]) > 1:
        choices.append(f"[{int(low[0]) + 1}-{int(high[0]) - 1}][0-9]{{{rest}}}")
    return f"({'|'.join(choices)})"
