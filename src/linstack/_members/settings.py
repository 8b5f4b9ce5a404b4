"""An optimizer's settings, each a number or a tuple with one for each member."""

import functools
import math
import statistics
from collections.abc import Sequence
from numbers import Real
from typing import Any, TypeAlias

from torch import Tensor

from .._arguments.checks import amount_for_each
from .._backends.updates import Settings, Table

Given: TypeAlias = float | Sequence[float] | Tensor
Setting: TypeAlias = float | tuple[float, ...]


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def checked(name: str, value: Any, members: int, below: float = math.inf) -> Setting:
    value = _plain(value)
    is_one = isinstance(value, Real)
    numbers = [float(value)] if is_one else amount_for_each(name, value, members)
    for number in numbers:
        if not 0 <= number < below:
            limits = "finite and at least 0" if below == math.inf else f"from 0 to below {below}"
            raise ValueError(f"expected {name} to be {limits}, got {number}")
    return numbers[0] if is_one else tuple(numbers)


def rate_and_factors(lr: Given, members: int) -> tuple[float, Setting]:
    """The largest rate, which is the one number that a scheduler sees, and each share of it."""
    rates = checked("lr", lr, members)
    if not isinstance(rates, tuple):
        return rates, 1.0
    return max(rates), tuple(rate / max(rates) for rate in rates) if any(rates) else 1.0


def both_betas(betas: Any, members: int) -> tuple[Setting, Setting]:
    """From a pair, or a pair for each member."""

    def is_a_pair(value: Any) -> bool:
        is_two = isinstance(value, Sequence) and len(value) == 2
        return is_two and all(isinstance(_plain(number), Real) for number in value)

    pairs = _plain(betas)
    if isinstance(pairs, Sequence) and not is_a_pair(pairs) and len(pairs) == members:
        pairs = list(map(_plain, pairs))
        if all(map(is_a_pair, pairs)):
            pairs = [[_plain(pair[at]) for pair in pairs] for at in (0, 1)]
            return checked("betas", pairs[0], members, 1), checked("betas", pairs[1], members, 1)
    if not is_a_pair(pairs):
        raise ValueError(
            f"expected betas to be a pair of numbers, or a pair for each of {members} members, "
            f"got {betas!r}"
        )
    return checked("betas", pairs[0], members, 1), checked("betas", pairs[1], members, 1)


def table_of(named: dict[str, Any], members: int) -> Table:
    """`named` has the columns of `Settings`, as a group holds them now: anyone may change those."""
    columns = [v if type(v) in (float, tuple) else checked(n, v, members) for n, v in named.items()]
    return _table(tuple(named), tuple(columns), members)


@functools.lru_cache(maxsize=16)
def _table(names: tuple[str, ...], settings: tuple[Setting, ...], members: int) -> Table:
    columns = []
    for name, setting in zip(names, settings, strict=True):
        setting = checked(name, setting, members, 1 if name.startswith("betas") else math.inf)
        each = setting if isinstance(setting, tuple) else (setting,) * members
        columns.append((*each, statistics.mean(each) if isinstance(setting, tuple) else setting))
    return Table([Settings(*row) for row in zip(*columns, strict=True)])


def of_members(setting: Any, members: Sequence[int]) -> Any:
    each = _plain(setting)
    return tuple(each[member] for member in members) if isinstance(each, Sequence) else setting
