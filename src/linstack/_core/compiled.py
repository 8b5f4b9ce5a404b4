"""The op under `torch.compile`, whose graphs can call a kernel only through an operator.

Dynamo records the one operator `planned`. The compiler then runs that on symbolic sizes, and finds
either torch's operators or `kernel_forward` and `kernel_backward`. Those two choose their backend
when the graph runs and the sizes are known.
"""

import ast
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._backends import composed, cpu, results
from .._backends.aten import product
from .._backends.kernel_plan import SpecPlan
from .._op import reference
from .._op.plan import run_with_autograd
from .._op.spec import Epilogue, Gradients, Layout, Operands, Routing, Signature, Spec, signature_of
from .._torch import operators
from .._torch.calls import surely
from .selection import form_by_hand, plan_for

_R = TypeVar("_R")


# A schema has no named tuples, so every operator starts with a call in this flat form. The
# options are the `repr` of a tuple, which lets the epilogue grow while the schemas stay.
_FLAT_CALL = (
    "str options, SymInt[] sizes, Tensor x, Tensor weight, Tensor? r, Tensor? s, Tensor? bias, "
    "Tensor? index"
)


def _flattened(backend: str, spec: Spec, operands: Operands) -> tuple[object, ...]:
    sizes = [spec.groups, spec.run, spec.results, spec.terms]
    index = None if operands.routing is None else operands.routing.index
    return repr((backend, spec.layout, *spec.epilogue)), sizes, *operands[:5], index


@functools.cache
def _parsed(options: str) -> tuple[str, Layout, Epilogue]:
    backend, layout, *epilogue = ast.literal_eval(options)
    return backend, layout, Epilogue(*epilogue)


def _on_a_flat_call(function: Callable[..., _R]) -> Callable[..., _R]:
    def unflatten(options: str, sizes: Sequence[int], *rest: Tensor) -> _R:
        (backend, layout, epilogue), (groups, run, results, terms) = _parsed(options), sizes
        x, weight, r, s, bias, index, *more = rest
        operands = Operands(x, weight, r, s, bias, None if index is None else Routing(index))
        return function(
            backend, Spec(layout, groups, run, results, terms, epilogue), operands, *more
        )

    return unflatten


def run(backend: str, spec: Spec, operands: Operands) -> Tensor:
    # This is settled under Dynamo, so that no cached graph assumes an extension that is gone.
    if backend == "auto" and not cpu.absence() and cpu.pays(spec, signature_of(operands)):
        backend = "cpu"
    return _planned(*_flattened(backend, spec, operands))


def _lowered(backend: str, whole: Spec, operands: Operands) -> Tensor:
    x, weight = operands.x, operands.weight
    if form := form_by_hand(backend, whole, signature_of(operands), is_compiled=True):
        return form(whole, operands)
    spec = composed.part_for_the_kernel(whole, weight.shape)
    if (
        spec.epilogue.fold
        or backend == "cpu"
        or (backend == "triton" and surely(x.numel() * weight.numel() > 0))
        # The compiler would copy a weight for each routed row.
        or (spec.layout == "routed" and weight.dim() == 3)
    ):
        y = run_with_autograd(_OperatorPlan(backend, spec, signature_of(operands)), *operands)
    else:
        y = _for_the_compiler_to_fuse(spec, operands)
    return composed.finished(whole, spec, y)


def _for_the_compiler_to_fuse(spec: Spec, operands: Operands) -> Tensor:
    x = operands.x
    if not isinstance(x.numel(), torch.SymInt):
        return product.product(spec, operands)
    # With a dynamic batch, each choice by size is one more reason to compile again. We make only
    # this one, which is the same in all layers and avoids gathering r, s and the bias for each row.
    if spec.layout == "blocked" and surely(x.shape[0] == spec.groups * spec.run):
        return product.in_equal_blocks(spec, operands)
    return reference.product(spec, operands)


class _OperatorPlan(SpecPlan):
    calls_operators = True

    def __init__(self, backend: str, spec: Spec, signature: Signature) -> None:
        super().__init__(spec, signature)
        self._backend = backend

    def forward(self, operands: Operands) -> Tensor:
        return _kernel_forward(*_flattened(self._backend, self.spec, operands))

    def backward(
        self, operands: Operands, y: Tensor | None, dy: Tensor, needed: Sequence[bool]
    ) -> Gradients:
        call = _flattened(self._backend, self.spec, operands)
        y = None if y is None else y.contiguous()
        x, weight, *_ = self.gradient_forms
        return Gradients(*_kernel_backward(*call, y, dy, needed, x.strides, weight.strides))


def _result(backend: str, spec: Spec, operands: Operands) -> Tensor:
    # The graph has settled what the kernel computes, perhaps without knowing the sizes.
    return plan_for(backend, spec, signature_of(operands), whole=True).forward(operands)


def _empty_result(backend: str, spec: Spec, operands: Operands) -> Tensor:
    form, dtype = results.form_of_result(spec, signature_of(operands))
    return operands.x.new_empty_strided(*form, dtype=dtype)


def _gradients(backend: str, spec: Spec, operands: Operands, *rest: Any) -> Gradients:
    plan, (y, dy, *wanted) = plan_for(backend, spec, signature_of(operands), whole=True), rest
    gradients = _allocated(operands.x, plan.gradient_forms, *wanted)
    plan.kernel.backward(spec, operands, y, dy, gradients)
    return gradients


def _empty_gradients(backend: str, spec: Spec, operands: Operands, *rest: Any) -> Gradients:
    forms, (_, _, *wanted) = results.forms_of_gradients(spec, signature_of(operands)), rest
    return _allocated(operands.x, forms, *wanted)


def _allocated(like: Tensor, forms: list[results.Form], *wanted: Sequence[int]) -> Gradients:
    """The strides come as arguments, because x or the weight may be a stand-in."""
    (x, weight, *vectors), (needed, x_strides, weight_strides) = forms, wanted
    forms = [results.Form(x.shape, x_strides), results.Form(weight.shape, weight_strides), *vectors]
    return results.empty_gradients(like, forms, needed)


_planned = operators.composite("planned", f"({_FLAT_CALL}) -> Tensor", _on_a_flat_call(_lowered))
_kernel_forward = operators.opaque(
    "kernel_forward",
    f"({_FLAT_CALL}) -> Tensor",
    run=_on_a_flat_call(_result),
    allocate=_on_a_flat_call(_empty_result),
)
_kernel_backward = operators.opaque(
    "kernel_backward",
    f"({_FLAT_CALL}, Tensor? y, Tensor dy, bool[] needed, SymInt[] x_strides, "
    "SymInt[] weight_strides) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    run=_on_a_flat_call(_gradients),
    allocate=_on_a_flat_call(_empty_gradients),
)
