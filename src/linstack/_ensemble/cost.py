"""Estimates whether a vectorised call gains. It reads no clock, so that a seeded run repeats.

The figures are microseconds on two cores of a Zen 3, fitted to a thousand random models and shapes.
`python -m benchmarks any` has cases on both sides of the rule.
"""

import collections
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from .slots import Slot

# Each pair is for a call without gradients, and for one with its backward pass.
_ONCE = {"call": (170, 350), "operator": (22, 41), "layer": (87, 137), "question": (5, 5)}
_ONCE_FOR_A_SHORTCUT = {"call": (110, 250), "layer": (10, 20)}
_SAVED_FOR_EACH_MEMBER = {
    "operator": (5.5, 18),
    "layer": (15, 46),
    "row": (4, 25),
    "held value": (-0.01, -0.01),
}
# What a CPU saves on a thousand elements of a member's results, by the name of the operator.
_SAVED_ON_ELEMENTS = {
    "bernoulli": (9, 9),
    "max_pool2d": (12, 16),
    "layer_norm": (0.5, 2),
    "addmm": (0.2, 0.9),
    "batch_norm": (-1, -1.8),
    "group_norm": (-1, -1.8),
    "gathered": (-0.3, -0.35),
    "in rows": (0, 0.35),  # The loop would stack their gradients.
    "huge": (-0.6, -1.5),
}
_LAYERS = "mm", "convolution", "norm", "attention", "embedding"
# The allocator keeps no tensor of this many elements, so each call would fault in its pages anew.
_HUGE = 1 << 22
_NEVER_STORED = "mm", "relu"  # A fused run mostly keeps their results in the cache.


class Work:
    """What one member does in a call."""

    def __init__(self, members: int) -> None:
        self.counts = collections.Counter({"call": 1})
        self._members, self._is_on_cpu = members, True
        self._elements: collections.Counter[str] = collections.Counter()
        self._slots: set[int] = set()

    def add(self, operator: Any, results: list[Tensor], slots: Iterable[Slot]) -> None:
        name, size = operator.__name__, max(map(Tensor.numel, results), default=0)
        self.counts["layer" if any(part in name for part in _LAYERS) else "operator"] += 1
        self._is_on_cpu &= all(tensor.is_cpu for tensor in results)
        for kind in (kind for kind in _SAVED_ON_ELEMENTS if kind in name):
            self._add(kind, size)
        if not any(part in name for part in _NEVER_STORED):
            self._add(None, size)
        for slot in slots:
            if slot.number not in self._slots:
                self._slots.add(slot.number)
                self.counts["row"] += slot.is_stacked
                self._add("in rows", _size_of_one(slot) * slot.is_stacked)
                self.copies(slot, times=not slot.is_stacked)

    def copies(self, slot: Slot, times: int) -> None:
        """Count these many copies of one member's tensor."""
        size = _size_of_one(slot)
        for _ in range(times):
            self._add("gathered", size)
            self._add(None, size)

    def _add(self, kind: str | None, size: int) -> None:
        if kind or size * self._members >= _HUGE:
            self._elements[kind or "huge"] += size

    def objection(self, has_gradients: bool, has_a_shortcut: bool) -> str | None:
        """Why the loop is faster, if it is."""

        def total(counts: collections.Counter[str], prices: dict[str, Any]) -> float:
            return sum(counts[kind] * price[has_gradients] for kind, price in prices.items())

        on_elements = total(self._elements, _SAVED_ON_ELEMENTS) / 1000 * self._is_on_cpu
        saved = total(self.counts, _SAVED_FOR_EACH_MEMBER) + on_elements
        if self._members * saved > total(
            self.counts, _ONCE_FOR_A_SHORTCUT if has_a_shortcut else _ONCE
        ):
            return None
        if saved <= 0:
            return "its tensors are too large for copying them side by side to pay"
        return f"{self._members} members of this size are too few for vectorising them to pay"


def _size_of_one(slot: Slot) -> int:
    return slot.sources[0].numel() // (len(slot.sources[0]) if slot.is_stacked else 1)
