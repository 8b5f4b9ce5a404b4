"""A plan runs one kind of call, forward and backward. One `autograd.Function` serves them all."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._torch.calls import bare_apply, is_lazy_zero, mode_of, without_autocast
from .spec import Gradients, Operands


class Plan:
    """A forward and a backward pass that are written by hand. It holds no tensors."""

    # The shapes of x, the weight and the bias.
    shapes: tuple[Sequence[int], Sequence[int], Sequence[int]]
    # Unless this is set, x and the weight are kept only if a gradient of the product needs them,
    # and the bias never is. As with `nn.Linear`, what is not kept may be changed in place.
    keeps_operands = False
    keeps_result = False
    # Whether the passes call operators, for which torch's dispatcher unwraps any kind of tensor.
    calls_operators = False
    # A plan that serves a single call may have a list of its own here. Autograd saves the tensors
    # that `forward` leaves in it, and puts them back for the time of `backward`.
    kept: list[Tensor] = []  # noqa: RUF012

    def forward(self, operands: Operands) -> Tensor:
        raise NotImplementedError

    def backward(
        self, operands: Operands, y: Tensor | None, dy: Tensor, needed: Sequence[bool]
    ) -> Gradients:
        """`needed` has a flag for each field of `Gradients`."""
        raise NotImplementedError

    def plain(self, operands: Operands) -> Tensor:
        """What `forward` computes, in operators that autograd and transforms can follow."""
        raise NotImplementedError


class _Planned(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, *fields: Any) -> Tensor:
        x, weight, r, s, bias, routing = operands = Operands(*fields)
        y = plan.forward(operands)
        _, for_x, for_weight, for_r, for_s, _, _ = ctx.needs_input_grad
        keeps_both = plan.keeps_operands or for_r or for_s
        ctx.save_for_backward(
            x if keeps_both or for_weight else None,
            weight if keeps_both or for_x else None,
            r,
            s,
            bias if plan.keeps_operands else None,
            y if plan.keeps_result else None,
            *plan.kept,
        )
        if plan.kept:
            plan.kept.clear()
        ctx.plan, ctx.routing = plan, routing
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        if is_dynamo_compiling():  # Compiled code has started the backward pass of an eager call.
            return torch.compiler.disable(_Planned.backward)(ctx, dy)
        x, weight, r, s, bias, y, *kept = ctx.saved_tensors
        plan, needed = ctx.plan, ctx.needs_input_grad[1:6]
        is_readable = plan.calls_operators or (mode_of(dy) == "eager" and not is_lazy_zero(dy))
        replays = torch.is_grad_enabled() or not is_readable
        x = _stand_in(plan.shapes[0], dy, replays) if x is None else x
        weight = _stand_in(plan.shapes[1], dy, replays) if weight is None else weight
        operands = Operands(x, weight, r, s, bias, ctx.routing)
        if replays:
            return None, *replayed(plan, plan.plain, operands, dy, needed), None
        if not kept:
            return None, *plan.backward(operands, y, dy, needed), None
        plan.kept[:] = kept
        try:
            return None, *plan.backward(operands, y, dy, needed), None
        finally:
            plan.kept.clear()


# It takes a plan and then the fields of `Operands`, because autograd does not look into a tuple.
run_with_autograd = bare_apply(_Planned)


def _stand_in(shape: Sequence[int], dy: Tensor, is_read: bool = True) -> Tensor:
    """In place of an operand that was not kept. No gradient that is needed depends on it."""
    new = torch.zeros if is_read else torch.empty  # On a GPU, filling it takes a launch.
    return new((), dtype=dy.dtype, device=dy.device).expand(shape)


def replayed(
    plan: Plan,
    forward: Callable[[Operands], Tensor],
    operands: Operands,
    dy: Tensor,
    needed: Sequence[bool],
) -> Gradients:
    """Repeat the forward pass in another form, and let autograd differentiate that.

    This serves a backward pass that is itself differentiated, or whose dy a kernel cannot read.
    """
    if operands.bias is None and needed[-1]:
        operands = operands._replace(bias=_stand_in(plan.shapes[2], dy))
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), without_autocast(dy.device):
        # Views keep apart operands that are one tensor, or that were computed from each other.
        x, weight = (t.view_as(t) for t in operands[:2])
        r, s, bias = (t if t is None else t.view_as(t) for t in operands[2:5])
        views = zip((x, weight, r, s, bias), needed, strict=True)
        # A stand-in has no history, so it does not require a gradient yet.
        wanted = [view.requires_grad_() for view, need in views if need and view is not None]
        # The stacks may differ only in a bias that was not kept.
        y = forward(Operands(x, weight, r, s, bias, operands.routing)).expand_as(dy)
        found = iter(torch.autograd.grad(y, wanted, dy, create_graph=create_graph))
    return Gradients(*(next(found) if need else None for need in needed))
