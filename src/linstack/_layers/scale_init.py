"""Initial values for the r and s of a rank-1 ensemble."""

import math
from numbers import Real

import torch
from torch import Tensor, nn

_NAMED = ("normal", "signs", "ones")


def check_init(init: object, has_a_source: bool = False) -> str | float:
    named = ("auto", *_NAMED) if has_a_source else _NAMED
    if isinstance(init, str) and init in named:
        return init
    if isinstance(init, Real) and not isinstance(init, bool) and 0 <= float(init) < math.inf:
        return float(init)
    raise ValueError(f"expected init to be one of {named} or a standard deviation, got {init!r}")


def default_bound(fan_in: int) -> float:
    """Torch draws the weight of a linear layer or a convolution from within this."""
    return 1 / math.sqrt(fan_in) if fan_in else 0


@torch.no_grad()
def init_scale_(scale: Tensor, init: str | float) -> None:
    if init == "ones":
        scale.fill_(1)
    elif init == "signs":
        scale.copy_(torch.randint_like(scale, 2, dtype=torch.long) * 2 - 1)
    else:
        nn.init.normal_(scale, mean=1.0, std=0.5 if init == "normal" else float(init))
