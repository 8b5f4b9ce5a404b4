"""A chain on the CPU kernel: its plan, and its `autograd.Function`.

The extension has two functions for chains. All their sequences are tuples.

    chain_forward(codes, x, tensors, keeps, kept, y)
    chain_backward(codes, x, tensors, keeps, kept, dy, dx, gradients)

`codes` has the number of each step's kind, and the step's own number. x, y, dy and dx are
(rows, groups, C), or (rows, C) for one group. The backward pass repeats the steps between the
products, so it needs only the products' results. `keeps` has a flag for each product, and `kept` is
the memory for those flagged. Whatever is None is left out.
"""

import itertools
import math
import typing
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._op.chain import DROPOUTS, PRODUCTS, Chain, Kind, Tensors, outputs_of, plain
from .._torch.calls import bare_apply, is_lazy_zero, mode_of
from . import cpu
from .results import Form

# These two are the kernel's `kMostRowSteps` and `kWidestRow`.
MOST_STEPS_IN_A_ROW = 8
WIDEST_ROW = 8192
_CODES = {kind: code for code, kind in enumerate(typing.get_args(Kind))}
Results = tuple[Tensor | None, ...]


class _Product(NamedTuple):
    floats: int  # In its result, whose rows the kernel pads.
    reach: int  # The backward pass reads that for any gradient up to this step's. x is step -1.


class _Keeping(NamedTuple):
    flags: tuple[bool, ...]  # One for each product.
    floats: int


class ChainPlan:
    """How one chain runs on tensors of given shapes. It holds no tensors."""

    # Whether the passes call operators, for which torch's dispatcher unwraps any kind of tensor.
    calls_operators = False

    def __init__(self, chain: Chain, x: Tensor, tensors: Tensors) -> None:
        self.chain = chain
        self._codes = tuple((_CODES[step.kind], step.number) for step in chain.steps)
        rows = x.numel() // x.shape[-1] // (x.shape[-2] if chain.member_dim else chain.groups)
        self._products: list[_Product] = []
        self._mask_forms: dict[int, Form] = {}
        # Results lie in memory as those of the separate layers do. That decides which value gets
        # which of torch's random numbers, in this chain and after it.
        width, by_group = x.shape[-1], False
        for position, (step, tensor) in enumerate(zip(chain.steps, tensors, strict=True)):
            if step.kind in PRODUCTS and tensor is not None:
                width, by_group = outputs_of(step, tensor.shape), step.members is not None
                floats = rows * chain.groups * (width if width < 16 else (width + 15) // 16 * 16)
                self._products.append(_Product(floats, _reach(chain, position)))
            elif step.kind == "norm":
                by_group = False
            elif step.kind == "masked dropout":
                self._mask_forms[position] = _form(chain.shape_of(x.shape, width), by_group)
        self._shape, self._strides = _form(chain.shape_of(x.shape, width), by_group)
        self.has_dropout = any(step.kind in DROPOUTS for step in chain.steps)
        self._keeps_nothing = (False,) * len(self._products)
        self._keepings: dict[tuple[bool, ...], _Keeping] = {}
        shapes = [() if tensor is None else tuple(tensor.shape) for tensor in tensors]
        shapes.insert(0, chain.shape_of(x.shape, x.shape[-1]))
        self._gradient_forms = [_form(shape, by_group=False) for shape in shapes]
        self._is_grouped = x.dim() == 3 if chain.member_dim else x.dim() == 2 and chain.groups == 1

    def with_noise(self, x: Tensor, tensors: Tensors) -> Tensors:
        """`tensors`, with a mask or a seed for each dropout from torch's generator."""
        tensors, seed = list(tensors), None
        for position, step in enumerate(self.chain.steps):
            if step.kind == "masked dropout":
                mask = x.new_empty_strided(*self._mask_forms[position], dtype=torch.uint8)
                tensors[position] = self.chain.grouped(mask.bernoulli_(1 - step.number))
            elif step.kind == "seeded dropout":
                if seed is None:
                    seed = torch.randint((1 << 63) - 1, (1,), device=x.device)
                tensors[position] = seed
        return tuple(tensors)

    def empty_result(self, x: Tensor) -> Tensor:
        return x.new_empty_strided(self._shape, self._strides)

    def torch_keeps_input(self, tensors: Tensors) -> bool:
        """Whether the separate layers surely keep x for their backward pass too."""
        first = tensors[0]
        return self.chain.steps[0].kind == "norm" if first is None else first.requires_grad

    def _keeping(self, needed: tuple[bool, ...]) -> _Keeping:
        """`needed` has a flag for the gradient of x, and then one for each tensor."""
        if needed not in self._keepings:
            lowest = needed.index(True) - 1 if True in needed else math.inf
            flags = tuple(lowest <= product.reach for product in self._products)
            floats = sum(product.floats for product in itertools.compress(self._products, flags))
            self._keepings[needed] = _Keeping(flags, floats)
        return self._keepings[needed]

    def empty_kept(self, x: Tensor, needed: tuple[bool, ...]) -> Tensor:
        # The allocator keeps one large block from step to step. It would give several smaller ones
        # back to the system, and their page faults can take a third of a step.
        return x.new_empty_strided((self._keeping(needed).floats,), (1,))

    def empty_gradients(self, x: Tensor, needed: tuple[bool, ...]) -> Results:
        """Where the groups share x, each of them gets its own gradient of it."""
        pairs = zip(self._gradient_forms, needed, strict=True)
        return tuple([x.new_empty_strided(*form) if need else None for form, need in pairs])

    def infer(self, x: Tensor, tensors: Tensors) -> Tensor:
        """The forward pass where no backward pass will follow."""
        y = rows = x.new_empty_strided(self._shape, self._strides)
        if not self._is_grouped:
            x, rows = self.chain.grouped(x), self.chain.grouped(y)
        extension: Any = cpu.EXTENSION
        extension.chain_forward(self._codes, x, tensors, self._keeps_nothing, None, rows)
        return y

    def forward(
        self, x: Tensor, tensors: Tensors, needed: tuple[bool, ...]
    ) -> tuple[Tensor, Tensor]:
        """The result, and what a backward pass for the `needed` gradients will read."""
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


def _form(shape: Sequence[int], by_group: bool) -> Form:
    """Contiguous, except that `by_group` puts dim -2 outermost in memory."""
    dims = list(range(len(shape)))
    if by_group:
        dims.insert(0, dims.pop(-2))
    strides, stride = [1] * len(shape), 1
    for dim in reversed(dims):
        strides[dim], stride = stride, stride * shape[dim]
    return Form(shape, tuple(strides))


class _Chained(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: ChainPlan, x: Tensor, *tensors: Tensor | None) -> Tensor:
        y, kept = plan.forward(x, tensors, ctx.needs_input_grad[1:])
        ctx.save_for_backward(x, *tensors, kept)
        ctx.plan = plan
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Results:
        if is_dynamo_compiling():  # Compiled code has started the backward pass of an eager call.
            return torch.compiler.disable(_Chained.backward)(ctx, dy)
        plan, needed, saved = ctx.plan, ctx.needs_input_grad[1:], ctx.saved_tensors
        x, tensors, kept = saved[0], saved[1:-1], saved[-1]
        is_readable = plan.calls_operators or (mode_of(dy) == "eager" and not is_lazy_zero(dy))
        if is_readable and not torch.is_grad_enabled():
            # Autograd sums the gradient of an x that the groups share.
            return None, *plan.backward(x, tensors, kept, dy, needed)
        return None, *_replayed(plan.chain, (x, *tensors), dy, needed)


# It takes a plan, x and then each step's tensor.
run_with_autograd = bare_apply(_Chained)


def _replayed(chain: Chain, inputs: Tensors, dy: Tensor, needed: Sequence[bool]) -> Results:
    """Repeat the chain in plain torch, with the same masks, and let autograd differentiate that."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views keep apart inputs that are one tensor, or that were computed from each other.
        views: list[Any] = [t if t is None else t.view_as(t) for t in inputs]
        y = plain(chain, views[0], views[1:])
    wanted = [view for view, need in zip(views, needed, strict=True) if need]
    found = iter(torch.autograd.grad(y, wanted, dy, create_graph=create_graph))
    return tuple(next(found) if need else None for need in needed)
