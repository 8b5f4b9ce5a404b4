"""A dropout by itself on a CPU, with torch's own mask and, to the last bit, torch's own result."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._op.context import note
from .._op.description import Routing
from .._op.masks import kept_by_mask
from .._op.plan import Needed, Plan, run_with_autograd
from .._torch.calls import mode_of
from .._torch.dispatch import any_dispatch_mode
from . import cpu, masks
from .kernel_plan import blank
from .selection import TRACED

# From this size on, the time that one bit for each value saves repays a node of ours in the graph.
_VALUES_WORTH_A_NODE = 1 << 17


def obstacle(x: Tensor) -> str | None:
    if not (x.is_cpu and x.is_floating_point()) or x.is_nested or x.layout is not torch.strided:
        return "linstack draws torch's masks only for dense floating-point tensors on a CPU"
    if not x.numel() or x.element_size() < 2:
        return "its input is empty, or of a dtype of eight bits"
    return cpu.absence() if mode_of(x) == "eager" else TRACED


def dropout(x: Tensor, p: float, in_place: bool) -> Tensor:
    """x has no `obstacle`, and p is between 0 and 1."""
    mask, noise = masks.draw_mask(x, x.numel(), p), torch.empty_like(x)
    note("cpu", None if any_dispatch_mode() else masks.obstacle(cpu.EXTENSION))
    extension: Any = cpu.EXTENSION
    if x.dtype not in cpu.DTYPES:
        kept = x.new_ones(x.numel(), dtype=torch.float32)
        extension.drop(kept, 0.0, mask, kept)
        _in_memory(noise).copy_(kept).div_(1 - p)
    elif in_place or x.numel() < _VALUES_WORTH_A_NODE or not _knows_the_layout(x, noise):
        factors = _in_memory(noise).fill_(1)
        extension.drop(factors, p, mask, factors)
    else:
        return run_with_autograd(_MaskPlan(x, p), None, x, mask)
    return x.mul_(noise) if in_place else x * noise


def _in_memory(dense: Tensor) -> Tensor:
    return dense.as_strided((dense.numel(),), (1,))


def _knows_the_layout(x: Tensor, noise: Tensor) -> bool:
    """Whether we know the strides that torch would give. Dimensions of size 1 leave it a choice."""
    return x.is_contiguous() or (x.stride() == noise.stride() and 1 not in x.shape)


class _MaskPlan(Plan):
    def __init__(self, x: Tensor, p: float) -> None:
        self.shapes = x.shape, None
        self._shape, self._p = x.shape, p
        self._strides = blank(x.shape, x.dtype).strides if x.is_contiguous() else x.stride()

    def _dropped(self, x: Tensor, mask: Tensor) -> Tensor:
        y = x.new_empty_strided(self._shape, self._strides)
        if not (x.stride() == self._strides or (x.is_contiguous() and y.is_contiguous())):
            x = y.copy_(x)
        extension: Any = cpu.EXTENSION
        extension.drop(_in_memory(x), self._p, mask.contiguous(), _in_memory(y))
        return y

    def forward(
        self, x: Tensor, tensors: Any, routing: Routing | None, needed: Needed
    ) -> tuple[Tensor, Tensor | None]:
        return self._dropped(x, *tensors), None

    def saved(self, x: Tensor, tensors: Any, needed: Needed) -> Sequence[Tensor | None]:
        return None, *tensors

    def backward(
        self, x: Any, tensors: Any, routing: Routing | None, kept: Any, dy: Tensor, needed: Needed
    ) -> Sequence[Tensor | None]:
        return self._dropped(dy, *tensors), None

    def plain(self, x: Tensor, tensors: Any, routing: Routing | None) -> Tensor:
        kept = kept_by_mask(tensors[0], self._shape, self._strides)
        return x * kept.to(x.dtype).div_(1 - self._p)
