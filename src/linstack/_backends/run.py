"""Runs an op, in the way that its call allows."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .._op import reference
from .._op.context import forced, journal, note
from .._op.description import Op, Routing, Tensors
from .._op.plan import run_with_autograd
from .._torch.calls import Mode, is_traced, unviewed
from .._torch.names import NO_KERNELS
from . import compiled, reductions
from .aten.product import product
from .cpu_chain import chain_for_training
from .kernel_plan import KernelPlan
from .operands import Operands, signature_of
from .selection import TRACED, plan_for, say_why_not, why_not_faster


@dataclass
class Call:
    """It serves all calls that are alike. An eager layer gets its plan when it first runs."""

    op: Op
    mode: Mode
    plan: KernelPlan | None = None
    as_a_chain: KernelPlan | None = None  # For a layer that trains faster so.


def run(call: Call, x: Tensor, tensors: Tensors, routing: Routing | None = None) -> Tensor:
    """The result of a reduction may be wider than x, and the backward pass may read it."""
    op, plan = call.op, call.plan
    if plan is None:
        if call.mode != "eager" or forced.name == "reference":
            return unviewed(_without_a_plan(op, call.mode, x, tensors, routing))
        plan = call.plan = plan_for(forced.name, op, signature_of(x, tensors))
        if plan.backend == "cpu":
            call.as_a_chain = chain_for_training(op, x, tensors)
    if journal.notes is not None:
        note(plan.backend, why_not_faster(plan))
    if plan.dropouts:
        tensors = plan.with_noise(x, tensors)
    if plan.in_torch is not None:
        y = unviewed(plan.in_torch(plan.op, Operands.of(x, tensors, routing)))
    elif not torch.is_grad_enabled():
        y = plan.forward(x, tensors, routing, ())[0]
    elif call.as_a_chain is None:
        y = run_with_autograd(plan, routing, x, *tensors)
    else:
        y = run_with_autograd(call.as_a_chain, None, x, *tensors[: len(call.as_a_chain.op.steps)])
    return y if op.reduce == plan.op.reduce else reductions.finished(op, plan.op, y)


def _without_a_plan(
    op: Op, mode: Mode, x: Tensor, tensors: Tensors, routing: Routing | None
) -> Tensor:
    name = forced.name
    note("reference", None if name == "reference" else NO_KERNELS or TRACED)
    if name != "reference":
        # The passes of a compiled call leave out the conjugates that complex numbers need.
        if mode == "compiled" and not x.is_complex():
            return compiled.run(name, op, x, tensors, routing)
        if NO_KERNELS and not is_traced():
            say_why_not(NO_KERNELS)
            return reference.reduced(op, product(op, Operands.of(x, tensors, routing)))
    return reference.plain(op, x, tensors, routing)
