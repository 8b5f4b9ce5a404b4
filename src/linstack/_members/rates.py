"""A learning rate for each member, under one optimizer."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn, optim

from .._arguments.checks import amount_for_each
from . import shards
from .axis import owners
from .step_hooks import Handle, parameters_of, tensors_with_members
from .undeclared import count_with_foreign

# The step of these is not proportional to the rate, or is not taken element by element.
_UNSUITED = optim.Adafactor, optim.ASGD, optim.LBFGS, optim.Muon, optim.Rprop


def scale_lr(
    model: nn.Module, optimizer: optim.Optimizer, factors: Sequence[float] | Tensor
) -> Handle:
    """Train member m as if its learning rate were `factors[m]` times the optimizer's.

    Each step is scaled after the optimizer has taken it, so schedulers and weight decay follow.
    What the members share keeps the optimizer's rate. A factor above 1 magnifies the rounding of a
    step: give the optimizer the largest rate of a sweep.

    Returns:
        A handle whose `remove()` ends the scaling. It is also a context manager.

    Example:
        >>> layer = linstack.StackedLinearLayer(3, 8, 1)
        >>> optimizer = torch.optim.SGD(layer.parameters(), lr=1.0)
        >>> before = layer.bias.clone()
        >>> with scale_lr(layer, optimizer, [1, 0.5, 0.25]):
        ...     layer(torch.randn(1, 1, 8)).sum().backward()
        ...     optimizer.step()
        >>> (before - layer.bias).detach().flatten()
        tensor([1.0000, 0.5000, 0.2500])
    """
    count = count_with_foreign(model)
    values = amount_for_each("factors", factors, count)
    if math.inf in values:
        raise ValueError(f"expected factors to be finite, got {factors!r}")
    with_members = tensors_with_members("scale_lr", model, count, optimizer)
    scaler = _StepScaler(dict.fromkeys(with_members) | owners(model), values)
    if isinstance(optimizer, _UNSUITED):
        warnings.warn(
            f"scale_lr scales each member's step, and under {type(optimizer).__name__} that "
            "differs from a run at another rate: use SGD, Adam, AdamW, RMSprop or the like",
            stacklevel=2,
        )
    before = optimizer.register_step_pre_hook(scaler.before_step)
    after = optimizer.register_step_post_hook(scaler.after_step)
    return Handle([before.remove, after.remove])


class _StepScaler:
    def __init__(self, with_members: dict[Tensor, int | None], factors: list[float]) -> None:
        """Each tensor comes with its member, or with None if it has a row for each."""
        self._with_members, self._factors = with_members, factors
        self._weights: dict[object, Tensor] = {}
        self._saved: dict[Tensor, Tensor] = {}

    @torch.no_grad()
    def before_step(self, optimizer: optim.Optimizer, *_: object) -> None:
        own = [p for p in parameters_of(optimizer) if p in self._with_members and p.requires_grad]
        self._saved = {parameter: shards.local(parameter).clone() for parameter in own}

    @torch.no_grad()
    def after_step(self, *_: object) -> None:
        for parameter, before in self._saved.items():
            part = shards.local(parameter)
            # This is exact for factors of 0 and 1, and where the step changed nothing.
            torch.lerp(before, part, self._weight(parameter, part), out=part)
        self._saved = {}

    def _weight(self, parameter: Tensor, part: Tensor) -> Any:
        """It is kept, because a CUDA graph cannot hold a copy from the host."""
        if (owner := self._with_members[parameter]) is not None:
            return self._factors[owner]
        key = parameter, part.dtype, part.device
        if key not in self._weights:
            own = [self._factors[member] for member in shards.local_members(parameter)]
            self._weights[key] = part.new_tensor(own).view(len(own), *[1] * (part.dim() - 1))
        return self._weights[key]
