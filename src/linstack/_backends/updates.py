"""One step of AdamW or SGD, with settings for each member.

The extension has `update(rule, rate, settings, parameters)`. `rule` is 0 for AdamW and 1 for SGD,
`settings` has the doubles of each `Settings`, and `parameters` is a tuple of `Trained` tuples.
"""

import array
import collections
import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from .._op.context import forced
from .._torch.calls import ORDINARY_TYPES, is_traced
from . import cpu

Rule = Literal["AdamW", "SGD"]


class Settings(NamedTuple):
    """Those of one member. SGD's momentum is `beta1`."""

    rate_factor: float
    weight_decay: float
    beta1: float
    beta2: float = 0
    eps: float = 0


class Table:
    """The settings of each member, and last those of what they share."""

    def __init__(self, rows: Sequence[Settings]) -> None:
        self.rows = rows
        self.packed = array.array("d", itertools.chain(*rows)).tobytes()
        self.has_momentum = any(row.beta1 for row in rows)


class Trained(NamedTuple):
    """A parameter and its state. It has the members from `first` to before `end` along dim 0."""

    first: int
    end: int
    values: Tensor
    gradient: Tensor
    mean: Any  # Each of these is a tensor, or None if the rule keeps none.
    mean_square: Any
    step: Any


def is_for_the_kernel(each: Trained) -> bool:
    for tensor in each[2:]:
        if tensor is not None and not (
            type(tensor) in ORDINARY_TYPES
            and tensor.is_cpu
            and tensor.dtype is torch.float32
            and tensor.layout is torch.strided
            and tensor.is_contiguous()
        ):
            return False
    return True


def has_the_kernel() -> bool:
    return forced.name in ("auto", "cpu") and not cpu.absence() and not is_traced()


def update_on_the_kernel(rule: Rule, rate: float, table: Table, parameters: list[Trained]) -> None:
    extension: Any = cpu.EXTENSION
    extension.update(int(rule == "SGD"), rate, table.packed, tuple(parameters))
    torch.autograd.graph.increment_version([each.values for each in parameters])


def update_in_torch(
    rule: Rule, rate: float, parameters: list[tuple[Trained, Sequence[Settings]]]
) -> None:
    """Each comes with the settings of its rows. Nothing is read from a device."""
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            f"a CUDA graph cannot capture linstack's {rule}, whose rates and counts of steps are "
            "on the host: call its step outside the graph"
        )
    alike = collections.defaultdict(list)
    for each, rows in parameters:
        if len(set(rows)) == 1:
            alike[rows[0]].append(each)
        elif rows:
            (_adamw_on_rows if rule == "AdamW" else _sgd_on_rows)(rate, each, rows)
        elif each.step is not None:  # This process has none of its rows.
            each.step.add_(1)
    for settings, group in alike.items():
        _update_alike(rule, rate * settings.rate_factor, settings, group)


def _update_alike(rule: Rule, rate: float, settings: Settings, group: list[Trained]) -> None:
    """Torch's own step, which takes all the tensors in a few launches."""
    _, _, values, gradients, means, mean_squares, steps = map(list, zip(*group, strict=True))
    _, decay, beta1, beta2, eps = settings
    common: Any = {"lr": rate, "weight_decay": decay, "maximize": False}
    if rule == "AdamW":
        has_complex = any(map(torch.is_complex, values))
        common |= {"beta1": beta1, "beta2": beta2, "eps": eps, "has_complex": has_complex}
        adamw(values, gradients, means, mean_squares, [], steps, amsgrad=False, **common)
    else:
        common |= {"has_sparse_grad": any(gradient.is_sparse for gradient in gradients)}
        sgd(values, gradients, means, momentum=beta1, dampening=0, nesterov=False, **common)


def _adamw_on_rows(rate: float, each: Trained, rows: Sequence[Settings]) -> None:
    step = each.step.add_(1).item()  # It lies on the host.
    numbers = [
        (
            1 - rate * factor * decay,
            -rate * factor / (1 - beta1**step),
            1 - beta1,
            1 - beta2,
            1 / math.sqrt(1 - beta2**step),
            eps,
        )
        for factor, decay, beta1, beta2, eps in rows
    ]
    with _widened(each.values, each.mean, each.mean_square) as (values, mean, mean_square):
        gradient = _real(each.gradient).to(values.dtype)
        kept, stride, share1, share2, root_correction, eps = _for_each_row(numbers, values)
        mean.lerp_(gradient, share1)
        mean_square.lerp_(gradient.square(), share2)
        divisor = mean_square.sqrt().mul_(root_correction).add_(eps)
        values.mul_(kept).addcmul_(torch.div(mean, divisor, out=divisor), stride)


def _sgd_on_rows(rate: float, each: Trained, rows: Sequence[Settings]) -> None:
    numbers = [(-rate * row.rate_factor, row.weight_decay, row.beta1) for row in rows]
    state = [] if each.mean is None else [each.mean]
    with _widened(each.values, *state) as (values, *means):
        stride, decay, momentum = _for_each_row(numbers, values)
        direction = _real(each.gradient.to_dense()).addcmul(values, decay)
        for mean in means:
            direction = mean.mul_(momentum).add_(direction)
        values.addcmul_(direction, stride)


def _for_each_row(numbers: Sequence[Sequence[float]], like: Tensor) -> Sequence[Tensor]:
    table = torch.tensor(numbers, dtype=like.dtype, device="cpu").to(like.device, non_blocking=True)
    return table.view(*table.shape, *[1] * (like.dim() - 1)).unbind(1)


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


@contextlib.contextmanager
def _widened(*tensors: Tensor) -> Iterator[list[Tensor]]:
    """As real numbers of at least 32 bits, in which a decay near 1 keeps its value."""
    real = list(map(_real, tensors))
    wide = [tensor.to(torch.promote_types(tensor.dtype, torch.float32)) for tensor in real]
    yield wide
    for tensor, values in zip(real, wide, strict=True):
        if values is not tensor:
            tensor.copy_(values)
