"""Initial values for the r and s of a rank-1 ensemble."""

import math
from numbers import Real

import torch
from torch import Tensor, nn

_NAMED = ("normal", "signs", "ones")


def check_init(init: object) -> str | float:
    if isinstance(init, str) and init in _NAMED:
        return init
    if isinstance(init, Real) and not isinstance(init, bool) and 0 <= float(init) < math.inf:
        return float(init)
    raise ValueError(f"expected init to be one of {_NAMED} or a standard deviation, got {init!r}")


@torch.no_grad()
def init_scale_(scale: Tensor, init: str | float) -> None:
    if init == "ones":
        scale.fill_(1)
    elif init == "signs":
        scale.copy_(torch.randint_like(scale, 2, dtype=torch.long) * 2 - 1)
    else:
        nn.init.normal_(scale, mean=1.0, std=0.5 if init == "normal" else float(init))
