"""Lets a repeated call skip the checks and the planning, which are most of a small call's time."""

import operator
from collections.abc import Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

from .._backends.kernel_plan import KernelPlan
from .._op import caches
from .._op.spec import Operands, Spec
from .._torch.calls import Mode, any_autocast_enabled
from .selection import forced


@dataclass
class Memo:
    """What the first of some like calls found out. Once it has a plan, the checks have passed."""

    groups: int = 0
    plan: KernelPlan | None = None
    is_on_the_cpu_kernel: bool = False  # If this is False, it may still be.
    # This is set only if the user's arguments are the op's operands, just as they were given.
    direct_spec: Spec | None = None

    def note_if_direct(self, spec: Spec, given: Operands, operands: Operands) -> None:
        if all(map(operator.is_, given, operands)):
            self.direct_spec = spec


memo_under = caches.bounded(lambda key: Memo())


def memo_of(
    given: Operands, mode: Mode, option: Hashable, first: object, second: object = None
) -> Memo:
    """The memo of all calls that differ from this one only in the values of their tensors.

    `first` and `second` are the call's indices. If their values could change a shape, as a mask's
    do, the call gets a blank memo of its own. So does a call that is not eager.
    """
    x, weight, r, s, bias, _ = given
    if mode != "eager" or x is None or weight is None:
        return Memo()
    if any_autocast_enabled():
        if not x.is_cpu:
            return Memo()
        option = option, torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
    # fmt: off
    key: tuple[Hashable, ...] = (
        option, forced.name, x.is_cuda and torch.backends.cuda.matmul.fp32_precision,
        x.shape, x.dtype, x.device, x.stride(),
        weight.shape, weight.dtype, weight.device, weight.stride(),
        r is None or (r.shape, r.dtype, r.device),
        s is None or (s.shape, s.dtype, s.device),
        bias is None or (bias.shape, bias.dtype, bias.device),
    )
    # fmt: on
    if first is None and second is None:
        return memo_under(key)
    for position, index in enumerate((first, second)):
        if type(index) is Tensor and index.dtype is torch.int64:
            key += position, index.shape
        elif index is not None:
            return Memo()
    return memo_under(key)
