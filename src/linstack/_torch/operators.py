"""Python functions as operators of `torch.ops.linstack`, through which `torch.compile` calls them.

Compiled graphs are cached on users' disks, under the names of their operators. An operator whose
arguments or results change needs a new name.
"""

from collections.abc import Callable
from typing import TypeVar

import torch

_R = TypeVar("_R")
# `torch.library.custom_op` would import Dynamo, and add its own checks to every call.
_LIBRARY = torch.library.Library("linstack", "DEF")
_TAGS = torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides


def opaque(
    name: str, schema: str, run: Callable[..., _R], allocate: Callable[..., _R], *tags: torch.Tag
) -> Callable[..., _R]:
    """An operator that stays whole, and has no gradient. `allocate` makes its results, unfilled."""
    _LIBRARY.define(name + schema, tags=(*_TAGS, *tags))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"linstack::{name}", allocate, lib=_LIBRARY)
    return getattr(torch.ops.linstack, name).default


def composite(name: str, schema: str, run: Callable[..., _R]) -> Callable[..., _R]:
    """An operator that hides `run` from Dynamo. The compiler gets the operators that it calls."""
    _LIBRARY.define(name + schema, tags=_TAGS)
    _LIBRARY.impl(name, run, "CompositeImplicitAutograd")
    return getattr(torch.ops.linstack, name).default
