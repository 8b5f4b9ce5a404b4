"""The plan of a chain on the CPU kernel.

The extension has two functions for chains. All their sequences are tuples.

    chain_forward(codes, x, tensors, keeps, kept, y)
    chain_backward(codes, x, tensors, keeps, kept, dy, dx, gradients)

`codes` has the number of each step's kind, the step's own number, and whether the groups are blocks
of the user's rows. A product's number is 1 if its factors may be rounded to bfloat16. x, y, dy and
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

from .._op.chain import PRODUCTS, Chain, Kind, Tensors
from . import cpu
from .chain_plan import ChainPlan, Results

# These two are the kernel's `kMostRowSteps` and `kWidestRow`.
MOST_STEPS_IN_A_ROW = 8
WIDEST_ROW = 8192
_CODES = {kind: code for code, kind in enumerate(typing.get_args(Kind))}


class _Product(NamedTuple):
    floats: int  # In its result, whose rows the kernel pads.
    reach: int  # The backward pass reads that for any gradient up to this step's. x is step -1.


class _Keeping(NamedTuple):
    flags: tuple[bool, ...]  # One for each product.
    floats: int


class CpuChainPlan(ChainPlan):
    def __init__(self, chain: Chain, x: Tensor, tensors: Tensors) -> None:
        super().__init__(chain, x, tensors)
        may_round = float(chain.autocast_result is not None or x.dtype == torch.bfloat16)
        in_blocks = chain.member_dim == 0
        self._codes = tuple(
            (_CODES[step.kind], may_round if step.kind in PRODUCTS else step.number, in_blocks)
            for step in chain.steps
        )
        self._products: list[_Product] = []
        for position, width in self.product_widths.items():
            floats = self.rows * chain.groups * (width if width < 16 else (width + 15) // 16 * 16)
            self._products.append(_Product(floats, _reach(chain, position)))
        self._keeps_nothing = (False,) * len(self._products)
        self._keepings: dict[tuple[bool, ...], _Keeping] = {}
        self._is_grouped = x.dim() == 3 if chain.member_dim else x.dim() == 2 and chain.groups == 1

    def _keeping(self, needed: tuple[bool, ...]) -> _Keeping:
        if needed not in self._keepings:
            lowest = needed.index(True) - 1 if True in needed else math.inf
            flags = tuple(lowest <= product.reach for product in self._products)
            floats = sum(product.floats for product in itertools.compress(self._products, flags))
            self._keepings[needed] = _Keeping(flags, floats)
        return self._keepings[needed]

    def empty_kept(self, x: Tensor, needed: tuple[bool, ...]) -> Tensor:
        # The allocator keeps one large block from step to step. It would give several smaller ones
        # back to the system, and their page faults can take a third of a step.
        return x.new_empty_strided((self._keeping(needed).floats,), (1,), dtype=torch.float32)

    def infer(self, x: Tensor, tensors: Tensors) -> Tensor:
        y = rows = x.new_empty_strided(self._shape, self._strides, dtype=self._dtype)
        if not self._is_grouped:
            x, rows = self.chain.grouped(x), self.chain.grouped(y)
        extension: Any = cpu.EXTENSION
        extension.chain_forward(self._codes, x, tensors, self._keeps_nothing, None, rows)
        return y

    def forward(
        self, x: Tensor, tensors: Tensors, needed: tuple[bool, ...]
    ) -> tuple[Tensor, Tensor]:
        y = rows = self.empty_result(x)
        kept = self.empty_kept(x, needed)
        if not self._is_grouped:
            x, rows = self.chain.grouped(x), self.chain.grouped(y)
        extension: Any = cpu.EXTENSION
        extension.chain_forward(self._codes, x, tensors, self._keepings[needed].flags, kept, rows)
        return y, kept

    def backward(
        self, x: Tensor, tensors: Tensors, kept: Tensor, dy: Tensor, needed: tuple[bool, ...]
    ) -> Results:
        gradients = self.empty_gradients(x, needed)
        dx, grouped = gradients[0], self.chain.grouped
        if not self._is_grouped:
            x, dy, dx = grouped(x), grouped(dy), None if dx is None else grouped(dx)
        call = self._codes, x, tensors, self._keeping(needed).flags, kept.contiguous()
        extension: Any = cpu.EXTENSION
        extension.chain_backward(*call, dy, dx, gradients[1:])
        return gradients


def _reach(chain: Chain, product: int) -> int:
    kinds = [step.kind for step in chain.steps]
    for position in range(product + 1, len(kinds)):
        if kinds[position] in PRODUCTS:
            return position
    return len(kinds) if any(kind != "shift" for kind in kinds[product + 1 :]) else -2
