"""The op under `torch.compile`, whose graphs can call a kernel only through an operator.

Dynamo records the one operator `op`. The compiler then runs that on symbolic sizes, and finds
either torch's operators or `op_forward` and `op_backward`. Those two choose their backend when the
graph runs and the sizes are known.
"""

import ast
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .._op import reference
from .._op.description import LAYER, Members, Op, Routing, Step, Tensors
from .._op.memo import remembered
from .._op.plan import Needed, Plan, run_with_autograd
from .._torch import operators
from .._torch.calls import Mode, surely
from . import cpu, reductions
from .aten import product, routed
from .cpu_chain import CpuChainPlan
from .kernel_plan import KernelPlan
from .layer_plan import LayerPlan, stand_in
from .operands import Operands, signature_of
from .selection import in_few_launches, on_a_kernel

_R = TypeVar("_R")
_DTYPES = None, torch.float32, torch.bfloat16
# A schema has no named tuples, so every operator starts with these arguments. The options are the
# `repr` of all that is no number, which lets the op grow while the schemas stay.
_FLAT = "str options, float[] numbers, SymInt[] sizes, Tensor x, Tensor?[] tensors, Tensor? index"


class _Target(NamedTuple):
    backend: str
    op: Op


def _flattened(target: _Target, x: Tensor, tensors: Tensors, routing: Routing | None) -> Any:
    backend, op = target
    steps = op.steps if op.is_chain else ()
    kinds = tuple([(step.kind, step.members is not None) for step in steps])
    options = repr((backend, op.layout, op.reduce, _DTYPES.index(op.result_dtype), kinds))
    sizes = [op.groups, op.block_rows, op.results, op.terms]
    index = None if routing is None else routing.index
    return options, [step.number for step in steps], sizes, x, list(tensors), index


def _unflattened(options: str, numbers: Sequence[float], sizes: Sequence[int]) -> _Target:
    backend, layout, reduce, dtype, kinds = ast.literal_eval(options)
    steps = tuple(
        Step(kind, number, Members(layout) if has_members else None)
        for (kind, has_members), number in zip(kinds, numbers, strict=True)
    )
    groups, block_rows, results, terms = sizes
    op = Op(layout, groups, block_rows, reduce, results, terms, result_dtype=_DTYPES[dtype])
    return _Target(backend, op._replace(steps=steps or LAYER, is_chain=bool(steps)))


def run(backend: str, op: Op, x: Tensor, tensors: Tensors, routing: Routing | None) -> Tensor:
    # This is settled under Dynamo, so that no cached graph assumes an extension that is gone.
    may_choose = backend == "auto" and not cpu.absence()
    if op.is_chain or (may_choose and cpu.pays(op, signature_of(x, tensors))):
        backend = "cpu"
    return _op(*_flattened(_Target(backend, op), x, tensors, routing))


def _lowered(flat: Any, x: Tensor, tensors: Any, routing: Routing | None) -> Tensor:
    backend, whole = target = _unflattened(*flat)
    if whole.is_chain:
        return _through_operators(target, x, tensors, routing)
    operands = Operands.of(x, tensors, routing)
    if in_torch := in_few_launches(backend, whole, signature_of(x, tensors), is_compiled=True):
        return in_torch(whole, operands)
    op = reductions.part_for_the_kernel(whole, operands.weight.shape)
    if (
        op.reduce
        or backend == "cpu"
        or (backend == "triton" and surely(x.numel() * operands.weight.numel() > 0))
        # The compiler would copy a weight for each routed row.
        or (op.layout == "routed" and operands.weight.dim() == 3)
    ):
        y = _through_operators(_Target(backend, op), x, tensors, routing)
    else:
        y = _for_the_compiler_to_fuse(op, operands)
    return reductions.finished(whole, op, y)


def _for_the_compiler_to_fuse(op: Op, operands: Operands) -> Tensor:
    x = operands.x
    if not isinstance(x.numel(), torch.SymInt):
        return product.product(op, operands)
    # With a dynamic batch, each choice by size is one more reason to compile again. We make only
    # this one, which is the same in all layers and avoids gathering r, s and the bias for each row.
    if op.layout == "blocked" and surely(x.shape[0] == op.groups * op.block_rows):
        return product.in_equal_blocks(op, operands)
    return reference.unreduced(op, x, operands.tensors, operands.routing)


def _through_operators(target: _Target, x: Tensor, tensors: Any, routing: Routing | None) -> Tensor:
    sketch = _sketch(target.op, x, tensors)
    plan, tensors = _OperatorPlan(target, sketch), sketch.with_noise(x, tensors)
    if torch.is_grad_enabled():
        return run_with_autograd(plan, routing, x, *tensors)
    return plan.forward(x, tensors, routing, ())[0]


def _sketch(op: Op, x: Tensor, tensors: Tensors) -> KernelPlan:
    """A plan that never runs. It tells the shapes of the results, also for symbolic sizes."""
    if op.is_chain:
        return CpuChainPlan(op, x, tensors)
    return LayerPlan(op, signature_of(x, tensors), routed)


class _OperatorPlan(Plan):
    calls_operators = True

    def __init__(self, target: _Target, sketch: KernelPlan) -> None:
        self._target, self._sketch = target, sketch
        self.shapes, self.copied = sketch.shapes, sketch.copied
        self.keeps_result = sketch.keeps_result

    def forward(
        self, x: Tensor, tensors: Any, routing: Routing | None, needed: Needed
    ) -> tuple[Tensor, Tensor | None]:
        return _op_forward(*_flattened(self._target, x, tensors, routing), needed)

    def saved(self, x: Tensor, tensors: Any, needed: Needed) -> Sequence[Tensor | None]:
        return self._sketch.saved(x, tensors, needed)

    def backward(
        self, x: Any, tensors: Any, routing: Routing | None, kept: Any, dy: Tensor, needed: Needed
    ) -> Tensors:
        inputs: list[Any] = [
            stand_in(shape, dy) if tensor is None and shape is not None else tensor
            for tensor, shape in zip((x, *tensors), self.shapes, strict=True)
        ]
        # The strides of the gradients come as an argument, because a stand-in has lost its own.
        blanks: Any = itertools.compress(self._sketch.gradients, needed)
        strides = [stride for each in blanks for stride in each.strides]
        flat = _flattened(self._target, inputs[0], tuple(inputs[1:]), routing)
        found = iter(_op_backward(*flat, needed, strides, kept, dy))
        return tuple(next(found) if need else None for need in needed)

    def plain(self, x: Tensor, tensors: Any, routing: Routing | None) -> Tensor:
        return self._sketch.plain(x, tensors, routing)


@remembered
def _plan(mode: Mode, x: Tensor, tensors: Tensors, flat: Any, *gradients: Any) -> KernelPlan:
    """`gradients` are those that are needed and their strides, for a backward pass."""
    backend, op = _unflattened(*flat)
    if mode != "eager" or op.is_chain:
        plan = _sketch(op, x, tensors)
    else:
        plan = on_a_kernel(backend, op, signature_of(x, tensors))
    if gradients:
        needed, strides = gradients[0], iter(gradients[1])
        plan.gradients = [
            each._replace(strides=[next(strides) for _ in each.shape]) if each and need else None
            for each, need in zip(plan.gradients, needed, strict=True)
        ]
    return plan


def _forward(
    mode: Mode, flat: Any, x: Tensor, tensors: Tensors, routing: Routing | None, needed: Needed
) -> tuple[Tensor, Tensor | None]:
    plan = _plan(mode, x, tensors, flat)
    if mode == "eager":
        return plan.forward(x, tensors, routing, needed)
    return plan.result.allocated(x), plan.empty_kept(x, needed) if needed else None


def _backward(
    mode: Mode, flat: Any, x: Tensor, tensors: Tensors, routing: Routing | None, *rest: Any
) -> list[Tensor]:
    """An operator cannot return None in a list, so this has only the gradients that are needed."""
    needed, strides, kept, dy = rest
    plan = _plan(mode, x, tensors, flat, needed, strides)
    if mode == "eager":
        gradients = plan.backward(x, tensors, routing, kept, dy, needed)
    else:
        gradients = plan.empty_gradients(x, needed)
    return [gradient for gradient in gradients if gradient is not None]


def _from_a_schema(function: Callable[..., _R], *mode: Mode) -> Callable[..., _R]:
    def call(*arguments: Any) -> _R:
        given: list[Any] = [tuple(each) if type(each) is list else each for each in arguments]
        options, numbers, sizes, x, tensors, index, *rest = given
        routing = None if index is None else Routing(index)
        return function(*mode, (options, numbers, sizes), x, tensors, routing, *rest)

    return call


_op = operators.composite("op", f"({_FLAT}) -> Tensor", _from_a_schema(_lowered))
_op_forward = operators.opaque(
    "op_forward",
    f"({_FLAT}, bool[] needed) -> (Tensor, Tensor?)",
    run=_from_a_schema(_forward, "eager"),
    allocate=_from_a_schema(_forward, "compiled"),
)
_op_backward = operators.opaque(
    "op_backward",
    f"({_FLAT}, bool[] needed, SymInt[] strides, Tensor? kept, Tensor dy) -> Tensor[]",
    run=_from_a_schema(_backward, "eager"),
    allocate=_from_a_schema(_backward, "compiled"),
)
