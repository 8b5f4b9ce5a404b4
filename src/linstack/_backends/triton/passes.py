"""The product and the head as a `Kernel`, which reduces only stacked rows."""

import torch
from torch import Tensor

from ..._op.description import Op
from ..operands import Gradients, Operands
from . import head
from .outer import outer_product
from .product import product
from .sort import sort_rows
from .tiles import Target


class Passes:
    def __init__(self, precision: str, capability: tuple[int, int]) -> None:
        self._target = Target(precision, capability)

    def forward(self, op: Op, operands: Operands, y: Tensor) -> None:
        x, weight, r, s, bias, routing = operands
        if op.reduce:
            return head.forward((op, self._target), x, weight, bias, y)
        order, starts = (None, None) if routing is None else sort_rows(routing, op.groups)
        product((op, self._target), x, y, weight, r, s, bias, order, starts)

    def backward(
        self, op: Op, operands: Operands, y: Tensor | None, dy: Tensor, into: Gradients
    ) -> None:
        (x, weight, r, s, _, routing), call = operands, (op, self._target)
        if op.reduce:
            if into.weight is None or into.weight.is_contiguous():
                return head.backward(call, operands, y, dy, into)
            dweight = into.weight.new_empty(into.weight.shape)
            head.backward(call, operands, y, dy, into._replace(weight=dweight))
            into.weight.copy_(dweight)
            return None
        sort = (None, None) if routing is None else sort_rows(routing, op.groups)
        if into.x is not None:
            is_shared = op.layout == "stacked" and into.x.shape[1] < op.groups
            dx = x.new_empty(len(x), op.groups, x.shape[2]) if is_shared else into.x
            product(call, dy, dx, weight.mT, s, r, None, *sort)
            if is_shared:
                torch.sum(dx, 1, keepdim=True, out=into.x)
        if into.weight is not None and not into.weight.is_contiguous():
            outer_product(
                call, dy, x, weight.mT, s, r, *sort, into=Gradients(weight=into.weight.mT)
            )
            into = into._replace(weight=None)
        outer_product(call, x, dy, weight, r, s, *sort, into=into)
