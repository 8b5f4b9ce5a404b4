"""Divides a container's modules by their classes alone, which takes far less than reading them."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

from torch import nn

from .._fusing import costs
from .._op.memo import bounded
from .readers import is_known_class
from .torch_layers import Linear


class Span(NamedTuple):
    part: slice
    # An input of fewer values is not worth looking for a run. It is infinite where none can form.
    least_values: float
    are_torchs: bool  # Whether a call of each without hooks is known to be just its `forward`.
    classes: list[type]


# It takes whether gradients are on, and the id of each class. The spans keep those classes alive.
# Ids are faster to hash than the classes that are equal to their bases, and tell them from those.
_memo_under: Callable[..., list[Span]] = bounded(lambda *key: [])


def spans_of(modules: list[nn.Module], has_gradients: bool) -> list[Span]:
    memo = _memo_under(has_gradients, *map(id, map(type, modules)))
    if not memo:
        memo[:] = _divided([type(module) for module in modules], has_gradients)
    return memo


def _may_join_a_run(cls: type) -> bool:
    return is_known_class(cls) and cls is not Linear  # Only a large one gets that class.


def _divided(classes: list[type], has_gradients: bool) -> list[Span]:
    spans: list[Span] = []
    end = 0
    for may_join, group in itertools.groupby(classes, _may_join_a_run):
        some, start, least = list(group), end, math.inf
        end += len(some)
        if may_join:
            least = costs.least_values_to_read(some, len(some) == len(classes), has_gradients)
        if spans and least == spans[-1].least_values == math.inf:
            start = spans.pop().part.start
        some = classes[start:end]
        are_torchs = all(cls.__module__.startswith("torch.nn.modules.") for cls in some)
        spans.append(Span(slice(start, end), least, are_torchs, some))
    return spans
