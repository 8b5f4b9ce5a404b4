"""Fixed values in place of random ones, so that calls on batches of any size can be compared."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._objects.containers import Args, Kwargs
from .._op.masks import packed
from .._torch.dispatch import arguments_by_name
from .._torch.names import DIRICHLET, GAMMA


def _filled(given: dict[str, Any], value: float) -> Tensor:
    options = {name: given.get(name) for name in ("dtype", "device")}
    if "size" in given:
        return torch.full(given["size"], value, **options)
    return torch.full_like(given["self"], value, **options)


def _normal(given: dict[str, Any]) -> Any:
    value = given.get("mean", 0.0) + 0.5 * given.get("std", 1.0)
    return _filled(given, value) if "size" in given else value


_STAND_INS: dict[str, Callable[[dict[str, Any]], Any]] = {
    "bernoulli": lambda given: torch.ones_like(given["self"]),
    "bernoulli_": lambda given: given["self"].fill_(1),
    "draw_mask": lambda given: packed(given["like"].new_ones(given["count"], dtype=torch.uint8)),
    "native_dropout": lambda given: (
        given["input"].clone(),
        torch.ones_like(given["input"], dtype=torch.bool),
    ),
    **dict.fromkeys(["rand", "rand_like", "randn", "randn_like"], lambda g: _filled(g, 0.5)),
    "uniform_": lambda given: given["self"].fill_((given.get("from", 0) + given.get("to", 1)) / 2),
    "normal": _normal,
    "normal_": lambda given: given["self"].fill_(_normal(given)),
    "exponential_": lambda given: given["self"].fill_(0.5),
    "poisson": lambda given: given["self"].round(),
    GAMMA: lambda given: given["self"].clone(),
    DIRICHLET: lambda given: given["self"] / given["self"].sum(-1, keepdim=True),
}


def without_chance(operator: Any, args: Args, kwargs: Kwargs) -> Any:
    """None for any other operator. Its draws then differ, and so the members run one by one."""
    given, name = arguments_by_name(operator, args, kwargs), operator.__name__.partition(".")[0]
    if "out" in given:
        return None
    if name in _STAND_INS:
        return _STAND_INS[name](given)
    if "attention" not in name:
        return None
    args = tuple(0.0 if key == "dropout_p" else arg for key, arg in zip(given, args, strict=False))
    return operator(*args, **{k: 0.0 if k == "dropout_p" else v for k, v in kwargs.items()})
