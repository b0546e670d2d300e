"""The numbers within bounds, or the multiples of one, as GBNF rules.

The rules are the states of an automaton that reads one digit at a time. It knows how the digits so
far compare with those of each bound, and their remainder.
A number with an exponent has such an automaton for its mantissa.
"""

import functools
import hashlib
from collections import defaultdict
from collections.abc import Iterator
from decimal import Decimal
from typing import NamedTuple

MAX_STATES = 300
MAX_EXPONENT = 300
MAX_DIGITS = 16  # of a bound, on either side of the point; a float holds no more


class Bound(NamedTuple):
    value: Decimal
    is_exclusive: bool = False


class _State(NamedTuple):
    is_fraction: bool
    digits: int  # since the start, or since the point
    versus: tuple[int, ...]  # -1, 0 or 1 for each bound: how the digits so far compare with its
    remainder: int


@functools.lru_cache(128)
def number_grammar(
    low: Bound | None, high: Bound | None, step: Decimal | None, *, is_integer: bool
) -> str | None:
    """Return an expression, and on further lines its rules; or None if it would be too large."""
    name = "n" + hashlib.sha256(repr((low, high, step, is_integer)).encode()).hexdigest()[:8]
    zero = Bound(Decimal(0))
    mirrored = [one and Bound(-one.value, one.is_exclusive) for one in (high, low)]
    halves = (
        (f"{name}p", "", max(low or zero, zero), high),
        (f"{name}m", '"-" ', max(mirrored[0] or zero, Bound(zero.value, True)), mirrored[1]),
    )
    choices, rules = [], []
    for prefix, sign, least, most in halves:
        if most and most.value < least.value:
            continue
        found = _Magnitudes(least, most, step, is_integer).rules(prefix)
        if found is None:
            return None
        if found:
            choices.append(f"{sign}{prefix}0")
            rules += found
        for number, (mantissas, exponents) in enumerate(
            () if is_integer else _decades(least, most)
        ):
            if found := _Magnitudes(*mantissas, None, False).rules(f"{prefix}{number}e"):
                choices.append(f"{sign}{prefix}{number}e0 [eE] ({_exponents(exponents)})")
                rules += found
    return "\n".join([" | ".join(choices), *rules]) if choices else None


def _decades(low: Bound, high: Bound | None) -> list[tuple[tuple[Bound, Bound], list[int]]]:
    """Group the exponents that the magnitudes may have by the bounds of their mantissas."""
    if high and not high.value:
        return []
    first = low.value.adjusted() if low.value else -MAX_EXPONENT
    last = high.value.adjusted() if high else MAX_EXPONENT
    groups = defaultdict(list)
    for exponent in range(first, last + 1):
        least, most = Bound(Decimal(1)), Bound(Decimal(10), True)
        if low.value and exponent == first:
            least = low._replace(value=low.value.scaleb(-exponent))
        if high and exponent == last:
            most = high._replace(value=high.value.scaleb(-exponent))
        groups[least, most].append(exponent)
    return list(groups.items())


def _exponents(exponents: list[int]) -> str:
    units: dict[str, str] = defaultdict(str)
    for exponent in exponents:
        tens, unit = divmod(abs(exponent), 10)
        sign = '"-"' if exponent < 0 else '"+"?'
        units[f'{sign} "{tens}"' if tens else f'{sign} "0"?'] += str(unit)
    return " | ".join(f"{start} [{digits}]" for start, digits in units.items())


class _Magnitudes:
    def __init__(self, low: Bound, high: Bound | None, step: Decimal | None, is_integer: bool):
        self._bounds = [low, high] if high else [low]
        texts = [f"{abs(one.value):f}".partition(".") for one in self._bounds]
        self._wholes = [text[0] for text in texts]
        self._fractions = [text[2].rstrip("0") for text in texts]
        self._step_places = len(f"{step:f}".partition(".")[2].rstrip("0")) if step else 0
        self._modulus = int(step.scaleb(self._step_places)) if step else 1
        self._places = 0 if is_integer else self._step_places if step else MAX_DIGITS - 1

    def rules(self, prefix: str) -> list[str] | None:
        states = [_State(False, 0, (0,) * len(self._bounds), 0)]
        numbers = {states[0]: 0}
        moves: list[dict[int, str]] = []  # for each state, the characters that lead to each other
        for state in states:
            moves.append(defaultdict(str))
            for character, following in self._moves(state):
                if following not in numbers:
                    numbers[following] = len(states)
                    states.append(following)
                moves[-1][numbers[following]] += character
            if len(states) > MAX_STATES:
                return None
        ends = {number for number, state in enumerate(states) if self._may_end(state)}
        live = set(ends)
        while more := {one for one, to in enumerate(moves) if not live.isdisjoint(to)} - live:
            live |= more
        return [
            f"{prefix}{number} ::= "
            + " | ".join(
                [f"[{text}] {prefix}{to}" for to, text in moves[number].items() if to in live]
                + ['""'] * (number in ends)
            )
            for number in sorted(live)
        ]

    def _moves(self, state: _State) -> Iterator[tuple[str, _State]]:
        if state.is_fraction:
            for digit in "0123456789" if state.digits < self._places else "":
                yield digit, self._after(state, digit, self._fractions)
            return
        if state.digits and self._places:
            yield ".", self._at_the_point(state)
        if state.digits < 0:  # No digit may follow a leading zero.
            return
        longest = max(map(len, self._wholes)) + 1  # All longer numbers compare alike.
        for digit in "0123456789":
            following = self._after(state, digit, self._wholes)
            if digit == "0" and not state.digits:
                yield digit, following._replace(digits=-1)
            elif following.digits < longest:
                yield digit, following
            elif len(self._bounds) == 1:
                yield digit, following._replace(digits=longest, versus=(1,))

    def _after(self, state: _State, digit: str, of_bounds: list[str]) -> _State:
        theirs = (text[state.digits : state.digits + 1] or "0" for text in of_bounds)
        pairs = zip(state.versus, theirs, strict=True)
        versus = tuple(so_far or _compare(int(digit), int(other)) for so_far, other in pairs)
        remainder = (state.remainder * 10 + int(digit)) % self._modulus
        return _State(state.is_fraction, state.digits + 1, versus, remainder)

    def _at_the_point(self, state: _State) -> _State:
        pairs = zip(state.versus, self._wholes, strict=True)
        versus = tuple(_compare(abs(state.digits), len(text)) or so_far for so_far, text in pairs)
        return _State(True, 0, versus, state.remainder)

    def _may_end(self, state: _State) -> bool:
        if not state.digits:
            return False
        state = state if state.is_fraction else self._at_the_point(state)
        pairs = zip(state.versus, self._fractions, strict=True)
        versus = [so_far or -(len(text) > state.digits) for so_far, text in pairs]
        is_within = all(
            not bound.is_exclusive if found == 0 else found == side
            for found, side, bound in zip(versus, (1, -1), self._bounds, strict=False)
        )
        padding = 10 ** max(self._step_places - state.digits, 0)
        return is_within and not state.remainder * padding % self._modulus


def _compare(one: int, other: int) -> int:
    return (one > other) - (one < other)
