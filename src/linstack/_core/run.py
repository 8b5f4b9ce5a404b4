"""Runs a `Spec` on its operands."""

import torch
from torch import Tensor

from .._backends import composed
from .._backends.aten.product import product
from .._op import reference
from .._op.plan import run_with_autograd
from .._op.spec import Operands, Spec, signature_of
from .._torch.calls import Mode, is_watched, unviewed
from .._torch.names import NO_KERNELS
from . import compiled
from .journal import journal, note
from .memos import Memo
from .selection import WATCHED, forced, plan_for, say_why_not, why_not_faster


def run(spec: Spec, operands: Operands, mode: Mode, memo: Memo) -> Tensor:
    """The product and its epilogue, on the best backend or the forced one.

    The result of a fold may be wider than x. The backward pass of a logsumexp reads its result, so
    the user must get a copy.
    """
    plan = memo.plan
    if plan is None:
        name = forced.name
        if mode != "eager" or name == "reference":
            return unviewed(_run_without_a_plan(name, spec, operands, mode))
        plan = memo.plan = plan_for(name, spec, signature_of(operands))
    if journal.notes is not None:
        note(plan.backend, why_not_faster(plan))
    if plan.in_torch is not None:
        y = unviewed(plan.in_torch(plan.spec, operands))
    elif torch.is_grad_enabled():
        if plan.keeps_operands and operands.bias is not None:
            # Torch's layers do not keep their bias, so users may change it before `backward`.
            operands = operands._replace(bias=operands.bias.clone())
        y = run_with_autograd(plan, *operands)
    else:
        y = plan.forward(operands)
    return y if plan.spec.epilogue == spec.epilogue else composed.finished(spec, plan.spec, y)


def _run_without_a_plan(name: str, spec: Spec, operands: Operands, mode: Mode) -> Tensor:
    note("reference", None if name == "reference" else NO_KERNELS or WATCHED)
    if name != "reference":
        # The passes of a compiled call leave out the conjugates that complex numbers need.
        if mode == "compiled" and not operands.x.is_complex():
            return compiled.run(name, spec, operands)
        if NO_KERNELS and not is_watched():
            say_why_not(NO_KERNELS)
            return reference.finish(spec, product(spec, operands))
    return reference.finish(spec, reference.product(spec, operands))
