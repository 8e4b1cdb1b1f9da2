"""Turns a fuzzer's bytes into choices, and choices into damaged copies of valid input."""

import copy
import itertools
import random

NUMBERS = [0, 1, -1, 2, 3, 7, 32, 255, 576, 1024, 2**16, 2**24, 2**31 - 1, 2**32, 2**40, 2**63, 2**64 - 1, 10**400]
TEXTS = ["", " ", "a", "A b", "0", "1", "-1", "1e9", "9" * 5000, "nan", "true", "none", "auto", ".", "..", "/", "a/b"]
TEXTS += [
    "\0",
    "\n",
    "é",
    "²",
    "\ufeff",
    "\ud800",
    "😀",
    "{",
    "{}",
    "{{",
    "%s",
    '"',
    "\\",
    "<s>",
    "a,b",
    "a=",
    "x" * 300,
]
VALUES = [None, True, False, *NUMBERS, 0.5, -0.5, 1e-320, 1e308, float("inf"), float("nan"), *TEXTS]
VALUES += [[], {}, [[]], [None], [0], [-1], [2**40], ["a"], [{}], {"a": None}, {"0": 0}, {"content": "a"}]


class Dice:
    """Once the bytes have run out, they seed the rest."""

    def __init__(self, data):
        self._bytes = itertools.chain(data, map(random.Random(data).getrandbits, itertools.repeat(8)))

    def below(self, count):
        number = 0
        for _ in range(max((count - 1).bit_length() + 7, 8) // 8):
            number = number << 8 | next(self._bytes)
        return number % count

    def pick(self, options):
        return copy.deepcopy(options[self.below(len(options))])

    def text(self, pieces, most):
        return "".join(self.pick(pieces) for _ in range(self.below(most + 1)))


def damaged_value(dice, value, words=()):
    """`words` are keys and values that the reader looks for."""
    root = [copy.deepcopy(value)]
    for _ in range(1 + dice.below(3)):
        parent, key = root, 0
        while isinstance(child := parent[key], dict | list) and child and dice.below(8) < (7 if parent is root else 6):
            parent, key = child, dice.pick(list(child) if isinstance(child, dict) else range(len(child)))
        new = dice.pick(words if words and dice.below(4) == 0 else VALUES)
        action = dice.below(8)
        if isinstance(child, dict) and action:
            child[dice.pick(words if words and dice.below(8) else TEXTS)] = new
        elif isinstance(child, list) and action > 4:
            child.append(new)
        elif action == 1 and parent is not root:
            del parent[key]
        elif action == 2 and isinstance(parent, dict):
            parent[dice.pick([*TEXTS, *words])] = parent.pop(key) if dice.below(2) else new
        else:
            parent[key] = new
    return root[0]


def damaged_bytes(dice, data, spans=None):
    """`spans` are the ranges of positions that a parser reads."""
    data = bytearray(data)
    for _ in range(1 + dice.below(3)):
        place, action = dice.pick(dice.pick(spans or [range(len(data) + 1)])), dice.below(16)
        if action == 15:
            del data[place : place + dice.pick([1, 4, len(data)])]
        elif action > 9:
            width = dice.pick([4, 8])
            data[place : place + width] = (dice.pick(NUMBERS) % 256**width).to_bytes(width, "little")
        else:
            data[place : place + 1] = [dice.below(256)]
    return bytes(data)
