"""The plan of a chain on the CPU kernel.

The extension has two functions for chains. All their sequences are tuples.

    chain_forward(codes, x, tensors, keeps, kept, y)
    chain_backward(codes, x, tensors, keeps, kept, dy, dx, gradients)

`codes` has the number of each step's kind, the step's own number, and whether a dropout numbers its
rows group by group. A product's number is 1 if its factors may be rounded to bfloat16. x, y, dy and
dx are (rows, groups, C), or (rows, C) for one group. The backward pass repeats the steps between
the products, so it needs only the products' results. `keeps` has a flag for each product, and
`kept` is the memory for those flagged. Whatever is None is left out.
"""

import itertools
import math
import typing
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._op.description import PRODUCTS, Members, Op, Routing, StepKind, Tensors
from .._op.plan import Needed
from . import cpu
from .chain_plan import ChainPlan

# These two are the kernel's `kMostRowSteps` and `kWidestRow`.
MOST_STEPS_IN_A_ROW = 8
WIDEST_ROW = 8192
_CODES = {kind: code for code, kind in enumerate(typing.get_args(StepKind))}


class _Product(NamedTuple):
    floats: int  # In a row of its result for all groups, as the kernel pads it.
    reach: int  # The backward pass reads that for any gradient up to this step's. x is step -1.


class _Keeping(NamedTuple):
    flags: tuple[bool, ...]  # One for each product.
    floats: int  # For each row.


class CpuChainPlan(ChainPlan):
    backend = "cpu"

    def __init__(self, op: Op, x: Tensor, tensors: Tensors) -> None:
        super().__init__(op, x, tensors)
        may_round = float(op.result_dtype is not None or x.dtype == torch.bfloat16)
        in_blocks = op.layout == "blocked"
        self._codes = tuple(
            (
                _CODES[step.kind],
                may_round if step.kind in PRODUCTS else step.number,
                op.lies_by_group(position) if step.kind == "masked dropout" else in_blocks,
            )
            for position, step in enumerate(op.steps)
        )
        self._products: list[_Product] = []
        for position, width in self.product_widths.items():
            floats = op.groups * (width if width < 16 else (width + 15) // 16 * 16)
            self._products.append(_Product(floats, _reach(op, position)))
        self.spares_gradients = len(self._products) > 0
        self._dense = [at for at, s in enumerate(op.steps) if s.kind in ("masked dropout", "ramp")]
        self._keepings: dict[Needed, _Keeping] = {(): _Keeping((False,) * len(self._products), 0)}
        self._is_grouped = x.dim() == 2 and op.groups == 1 if in_blocks else x.dim() == 3

    def for_the_rows_of(self, x: Tensor) -> "CpuChainPlan":
        """The plan for an input that differs only in its number of rows."""
        other = object.__new__(CpuChainPlan)
        vars(other).update(vars(self))
        other._size_for(x, self.result.shape[-1])
        return other

    def _keeping(self, needed: Needed) -> _Keeping:
        if needed not in self._keepings:
            lowest = needed.index(True) - 1 if True in needed else math.inf
            flags = tuple(lowest <= product.reach for product in self._products)
            floats = sum(product.floats for product in itertools.compress(self._products, flags))
            self._keepings[needed] = _Keeping(flags, floats)
        return self._keepings[needed]

    def empty_kept(self, like: Tensor, needed: Needed) -> Tensor:
        # The allocator keeps one large block from step to step. It would give several smaller ones
        # back to the system, and their page faults can take a third of a step.
        floats = self.rows * self._keeping(needed).floats
        return like.new_empty_strided((floats,), (1,), dtype=torch.float32)

    def forward(
        self, x: Tensor, tensors: Any, routing: Routing | None, needed: Needed
    ) -> tuple[Tensor, Tensor | None]:
        y = rows = self.result.allocated(x)
        kept = self.empty_kept(x, needed) if needed else None
        if not self._is_grouped:
            x, rows = self.op.grouped(x), self.op.grouped(y)
        extension: Any = cpu.EXTENSION
        extension.chain_forward(self._codes, x, tensors, self._keepings[needed].flags, kept, rows)
        return y, kept

    def backward(
        self, x: Any, tensors: Any, routing: Routing | None, kept: Any, dy: Tensor, needed: Needed
    ) -> list[Tensor | None]:
        gradients = self.empty_gradients(x, needed)
        dx, grouped = gradients[0], self.op.grouped
        if not self._is_grouped:
            x, dy, dx = grouped(x), grouped(dy), None if dx is None else grouped(dx)
        for at in self._dense:  # A saved-tensor hook may have changed their strides.
            if not tensors[at].is_contiguous():
                tensors = *tensors[:at], tensors[at].contiguous(), *tensors[at + 1 :]
        call = self._codes, x, tensors, self._keeping(needed).flags, kept.contiguous()
        extension: Any = cpu.EXTENSION
        extension.chain_backward(*call, dy, dx, tuple(gradients[1:]))
        return gradients


def chain_for_training(op: Op, x: Tensor, tensors: Any) -> CpuChainPlan | None:
    """For a rank-1 layer with few rows for each member.

    A layer gets the gradients of r and s from a pass over the weight for each member, and a chain
    from the product's result, which it keeps.
    """
    r, weight, _, bias = tensors
    if r is None or x.dtype is not torch.float32 or op.result_dtype or weight.numel() < 1 << 16:
        return None
    is_stacked = op.layout == "stacked" and x.shape[1] == op.groups
    if not (is_stacked or (op.layout == "blocked" and len(x) == op.groups * op.block_rows)):
        return None
    rows = len(x) if is_stacked else op.block_rows
    if not (rows <= 32 and rows * op.groups >= 64 and max(weight.shape) <= WIDEST_ROW):
        return None
    members, count = Members(op.layout), 3 if bias is None else 4
    steps = [s if s.kind == "product" else s._replace(members=members) for s in op.steps[:count]]
    return CpuChainPlan(op._replace(steps=tuple(steps), is_chain=True), x, tensors[:count])


def _reach(op: Op, product: int) -> int:
    kinds = [step.kind for step in op.steps]
    for position in range(product + 1, len(kinds)):
        if kinds[position] in PRODUCTS:
            return position
    return len(kinds) if any(kind != "shift" for kind in kinds[product + 1 :]) else -2
