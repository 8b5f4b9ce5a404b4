"""Python functions as operators of `torch.ops.linstack`, through which `torch.compile` calls them.

Compiled graphs are cached on users' disks, under the names of their operators. An operator whose
arguments or results change needs a new name.
"""

from collections.abc import Callable
from typing import Any

import torch

# `torch.library.custom_op` would import Dynamo, and add its own checks to every call.
_LIBRARY = torch.library.Library("linstack", "DEF")


def opaque(
    name: str, schema: str, run: Callable[..., Any], allocate: Callable[..., Any]
) -> Callable[..., Any]:
    """An operator that stays whole, and has no gradient. `allocate` makes its results, unfilled."""
    operator = _defined(name, schema)
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(operator, allocate, lib=_LIBRARY)
    return operator


def composite(name: str, schema: str, run: Callable[..., Any]) -> Callable[..., Any]:
    """An operator that hides `run` from Dynamo. The compiler gets the operators that it calls."""
    operator = _defined(name, schema)
    _LIBRARY.impl(name, run, "CompositeImplicitAutograd")
    return operator


def _defined(name: str, schema: str) -> Any:
    _LIBRARY.define(
        name + schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
    )
    return getattr(torch.ops.linstack, name).default
