"""Walks several models side by side, to find what they share and where they differ."""

import enum
import numbers
import os
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..references import is_a, parts
from ..replicas import SETTINGS, TRAINERS
from ..watch import is_array, is_generator, value_of

_VALUES = (*SETTINGS, numbers.Number, enum.Enum, os.PathLike, types.CodeType, types.ModuleType)
# transformers notes in these where a model came from.
_ORIGINS = ("name_or_path", "_commit_hash", "transformers_version")


class Difference(ValueError):
    def __init__(self, what: str, expected: object, found: object, position: int) -> None:
        super().__init__(
            f"expected models of one architecture, but {what} is {expected!s:.80} in model 0 and "
            f"{found!s:.80} in model {position}"
        )


def check_equal(what: str, facts: Sequence[object]) -> None:
    for position, fact in enumerate(facts):
        if not (fact is facts[0] or fact == facts[0] or (fact != fact and facts[0] != facts[0])):
            raise Difference(what, facts[0], fact, position)


class Comparison:
    """Each method takes what the models hold in one place. It may raise a `Difference`."""

    def __init__(self, ignores_generators: bool = False) -> None:
        self._ignores_generators = ignores_generators
        self.shared: dict[int, Any] = {}
        self._places: dict[tuple[int, int], str] = {}
        self._verdicts: dict[int, bool] = {}
        self._seen: list[object] = []  # This keeps them alive, so that no other object gets an id.

    def is_shared(self, values: Sequence[Any]) -> bool:
        is_shared = len(values) > 1 and all(value is values[0] for value in values)
        if is_shared:
            self.shared[id(values[0])] = values[0]
        return is_shared

    def is_new(self, what: str, values: Sequence[Any]) -> bool:
        """False for what is tied to an earlier place. All the models must have the same ties."""
        places = [self._places.setdefault((at, id(v)), what) for at, v in enumerate(values)]
        check_equal(what, ["not tied" if p is what else f"tied to {p}" for p in places])
        self._seen += values
        return places[0] is what

    def have_equal_state(self, what: str, values: Sequence[Any], where: str = "") -> bool:
        """False if tensors, arrays or generators inside them differ, or may come to."""
        first = values[0]
        if any(map(_is_a_value, values)):
            if not what.endswith(_ORIGINS):
                shown = [v if _is_a_value(v) else f"a {type(v).__name__}" for v in values]
                check_equal(what + where, shown)
            return True
        if self.is_shared(values):
            return True
        check_equal(what + where, [f"a {type(value).__qualname__}" for value in values])
        if not is_a(first, tuple) and not self.is_new(what + where, values):
            return self._verdicts.get(id(first), True)
        verdict = self._verdicts[id(first)] = self._have_equal_parts(what, values, where)
        return verdict

    def _have_equal_parts(self, what: str, values: Sequence[Any], where: str) -> bool:
        first = values[0]
        if is_a(first, TRAINERS):
            return True
        if is_a(first, Tensor):
            return all(_is_equal_constant(first, tensor) for tensor in values)
        if is_array(first):
            return all(value_of(array) == value_of(first) for array in values)
        if is_generator(first):
            return self._ignores_generators
        if is_a(first, types.FunctionType):
            check_equal(what + where, [function.__code__ for function in values])
        if is_a(first, dict):
            check_equal(f"the keys of {what}{where}", [[*filter(_is_a_value, d)] for d in values])
        named = [_named_parts(what, value) for value in values]
        verdicts = [
            self.have_equal_state(key[0], [own.get(key, "absent") for own in named], where)
            for key in {key: None for own in named for key in own}
        ]
        return all(verdicts)


def _named_parts(path: str, value: object) -> dict[tuple[str, int], object]:
    """What a closure or a partial holds has no name of its own, and gets a number."""
    found: dict[tuple[str, int], object] = {}
    counts: dict[str, int] = {}
    part: Any
    for name, part in parts(path, value):
        is_hook_table = is_a(value, nn.Module) and "_hooks" in name  # Its keys are serial numbers.
        counts[name] = counts.get(name, 0) + 1
        found[name, counts[name]] = list(part.values()) if is_hook_table and part else part
    return found


def _is_a_value(value: Any) -> bool:
    if is_a(value, (set, frozenset)):  # Its items have no order to compare them in.
        return all(map(_is_a_value, value))
    is_numpy_scalar = type(value).__module__.startswith("numpy") and not (
        is_array(value) or is_generator(value)
    )
    return is_a(value, _VALUES) or is_numpy_scalar


def _is_equal_constant(a: Tensor, b: Tensor) -> bool:
    is_comparable = a.device == b.device and a.layout is b.layout is torch.strided
    return is_comparable and not (b.requires_grad or a.is_meta) and torch.equal(a, b)


def are_alike(values: Sequence[object], ignores_generators: bool = False) -> bool:
    try:
        return Comparison(ignores_generators).have_equal_state("", values)
    except Difference:
        return False
