"""Finds the modules of an object that is no module, such as an agent or an estimator."""

import collections
from typing import Any

from torch import nn

from .._members.axis import outer_modules
from .._objects.references import Named, is_a, parts, reachable

# A longer container holds data, such as a replay buffer, and would take seconds to search.
_MOST_ITEMS = 10_000
_CONTAINERS = list, tuple, set, frozenset, dict, collections.deque


def modules_in(holder: object) -> dict[nn.Module, str]:
    """Each with its path, less those inside an `Ensemble`."""

    def parts_of(path: str, value: Any) -> list[Named]:
        is_data = type(value) in _CONTAINERS and value is not holder and len(value) > _MOST_ITEMS
        return [] if is_data or is_a(value, nn.Module) else parts(path, value)

    starts: list[Named] = [("", holder)]
    if not isinstance(holder, nn.Module):  # `module` may be a property.
        starts.append(("module", getattr(holder, "module", None)))
    roots = [(path, value) for path, value in reachable(starts, parts_of) if is_a(value, nn.Module)]
    if not roots:
        raise TypeError(
            f"expected an nn.Module, or an object that holds one, got {type(holder).__name__}"
        )
    found: dict[nn.Module, str] = {}
    for prefix, root in roots:
        for path, module in outer_modules(root).items():  # type: ignore[arg-type]
            found.setdefault(module, ".".join(filter(None, (prefix, path))))
    return found
