"""A plan runs one op on tensors of given shapes. One `autograd.Function` serves all plans."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._torch.calls import bare_apply, is_lazy_zero, mode_of, without_autocast
from .._torch.graph import really_needed
from . import second_order
from .description import Routing, Tensors

# For x, and then for each tensor, whether its gradient is needed.
Needed: TypeAlias = tuple[bool, ...]


class Plan:
    """A forward and a backward pass outside autograd. It holds no tensors."""

    # The shape of x, and then that of each tensor or None.
    shapes: Sequence[Sequence[int] | None]
    # The positions of the tensors of which `saved` gives a copy.
    copied: Sequence[int] = ()
    # If this is set, the backward pass gets the result as `kept`.
    keeps_result = False
    # Whether the passes call operators, for which torch's dispatcher unwraps any kind of tensor.
    calls_operators = False
    # If this is set and x needs a gradient, the backward pass leaves out those that nobody wants.
    # To find that out can take longer than a small layer does, and then the plan stops asking.
    spares_gradients = False

    def forward(
        self, x: Tensor, tensors: Any, routing: Routing | None, needed: Needed
    ) -> tuple[Tensor, Tensor | None]:
        """The result, and what else the backward pass will get as `kept`.

        `needed` is empty if no backward pass can follow.
        """
        raise NotImplementedError

    def saved(self, x: Tensor, tensors: Any, needed: Needed) -> Sequence[Tensor | None]:
        """What the backward pass gets for x and for each tensor.

        As with torch's layers, users may change in place whatever is None here, or a copy.
        """
        return x, *tensors

    def backward(
        self, x: Any, tensors: Any, routing: Routing | None, kept: Any, dy: Tensor, needed: Needed
    ) -> Sequence[Tensor | None]:
        """The gradient of x, and then that of each tensor."""
        raise NotImplementedError

    def plain(self, x: Tensor, tensors: Any, routing: Routing | None) -> Tensor:
        """What `forward` computes, in operators that autograd and transforms can follow."""
        raise NotImplementedError


class _Planned(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, plan: Plan, routing: Routing | None, x: Tensor, *tensors: Tensor | None
    ) -> Tensor:
        needed = ctx.needs_input_grad[2:]
        y, kept = plan.forward(x, tensors, routing, needed)
        ctx.save_for_backward(*plan.saved(x, tensors, needed), y if plan.keeps_result else kept)
        ctx.plan, ctx.routing = plan, routing
        ctx.originals = [(at, tensors[at]) for at in plan.copied] if plan.copied else ()
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensors:
        if is_dynamo_compiling():  # Compiled code has started the backward pass of an eager call.
            return torch.compiler.disable(_Planned.backward)(ctx, dy)
        plan, saved, needed = ctx.plan, ctx.saved_tensors, ctx.needs_input_grad[2:]
        x, tensors = saved[0], saved[1:-1]
        if plan.spares_gradients and needed[0]:
            fewer = really_needed(ctx, needed)
            plan.spares_gradients, needed = fewer is not None, fewer or needed
        is_readable = plan.calls_operators or (mode_of(dy) == "eager" and not is_lazy_zero(dy))
        if is_readable and not torch.is_grad_enabled():
            # Autograd sums the gradient of an x that the groups share.
            return None, None, *plan.backward(x, tensors, ctx.routing, saved[-1], dy, needed)
        if torch.is_grad_enabled():
            second_order.record(ctx, needed[0])
        tensors = list(tensors)
        for at, original in ctx.originals:
            tensors[at] = _with_history_of(original, tensors[at])
        return None, None, *replayed(plan, x, tensors, ctx.routing, dy, needed)


# It takes a plan, the routing, x and then each tensor, because autograd does not look into a tuple.
run_with_autograd = bare_apply(_Planned)


@torch.enable_grad()
def _with_history_of(tensor: Tensor, values: Tensor) -> Tensor:
    copy = tensor.clone()
    copy.detach().copy_(values)
    return copy


def replayed(
    plan: Plan, x: Any, tensors: Any, routing: Routing | None, dy: Tensor, needed: Needed
) -> Tensors:
    """Repeat the forward pass in plain torch, with the same masks, and differentiate that.

    This serves a backward pass that is itself differentiated, or whose dy a kernel cannot read.
    """
    create_graph = torch.is_grad_enabled()
    zero = torch.zeros((), dtype=dy.dtype, device=dy.device)
    # No gradient that is needed depends on the values of what was not saved.
    inputs = [
        zero.expand(shape) if tensor is None and shape is not None else tensor
        for tensor, shape in zip((x, *tensors), plan.shapes, strict=True)
    ]
    with torch.enable_grad(), without_autocast(dy.device):
        # Views keep apart inputs that are one tensor, or that were computed from each other.
        views: list[Any] = [t if t is None else t.view_as(t) for t in inputs]
        # Those zeros have no history, and a parameter may have been frozen since the forward pass.
        wanted = [view.requires_grad_() for view, need in zip(views, needed, strict=True) if need]
        y = plan.plain(views[0], views[1:], routing)
        found = iter(torch.autograd.grad(y, wanted, dy, create_graph=create_graph))
    return tuple(next(found) if need else None for need in needed)
