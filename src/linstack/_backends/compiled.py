"""The op under `torch.compile`, whose graphs can call a kernel only through an operator.

Dynamo records the one operator `op`. The compiler then runs that on symbolic sizes, and finds
either torch's operators or `op_forward` and `op_backward`. Those two choose their backend when the
graph runs and the sizes are known.
"""

import ast
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._op import reference
from .._op.description import Members, Op, Routing, Step, Tensors
from .._op.memo import remembered
from .._op.plan import Needed, Plan, run_with_autograd
from .._torch import operators
from .._torch.calls import Mode, surely
from . import cpu, reductions
from .aten import product, routed
from .cpu_chain import CpuChainPlan
from .kernel_plan import KernelPlan
from .layer_plan import LayerPlan, Order, gradient_blanks
from .operands import Operands, signature_of
from .selection import in_few_launches, on_a_kernel

_DTYPES = None, torch.float32, torch.bfloat16
# A schema has no named tuples, and each list in it costs a microsecond at every call. So `options`
# is the `repr` of a tuple with all that cannot be symbolic. It starts with `_options(...)`.
_CALL = "str options, SymInt[] sizes, Tensor x, Tensor?[] tensors, Tensor? index"


def _options(backend: str, op: Op) -> tuple[object, ...]:
    steps = [(step.kind, step.members is not None) for step in op.steps] if op.is_chain else []
    return backend, op.layout, op.reduce, _DTYPES.index(op.result_dtype), tuple(steps)


def _arguments(op: Op, x: Tensor, tensors: Tensors, routing: Routing | None) -> tuple[object, ...]:
    """Those that follow the options."""
    sizes = [op.groups, op.block_rows, op.results, op.terms]
    return sizes, x, list(tensors), None if routing is None else routing.index


def _rebuilt(options: Any, numbers: Sequence[float], sizes: Sequence[int]) -> tuple[str, Op]:
    (backend, layout, reduce, dtype, kinds), (groups, block_rows, results, terms) = options, sizes
    op = Op(layout, groups, block_rows, reduce, results, terms, result_dtype=_DTYPES[dtype])
    steps = tuple(
        Step(kind, number, Members(layout) if has_members else None)
        for (kind, has_members), number in zip(kinds, numbers, strict=False)
    )
    return backend, op._replace(steps=steps, is_chain=True) if steps else op


def run(backend: str, op: Op, x: Tensor, tensors: Tensors, routing: Routing | None) -> Tensor:
    # This is settled under Dynamo, so that no cached graph assumes an extension that is gone.
    may_choose = backend == "auto" and not cpu.absence()
    if op.is_chain or (may_choose and cpu.pays(op, signature_of(x, tensors))):
        backend = "cpu"
    # Dynamo may take a number of a step, such as a rate of dropout, for symbolic.
    numbers = [step.number for step in op.steps]
    return _op(repr(_options(backend, op)), *_arguments(op, x, tensors, routing), numbers)


def _lowered(
    options: str, sizes: Any, x: Tensor, given: Any, index: Tensor | None, numbers: Any
) -> Tensor:
    backend, whole = _rebuilt(ast.literal_eval(options), numbers, sizes)
    tensors, routing = tuple(given), None if index is None else Routing(index)
    if whole.is_chain:
        return _OperatorPlan(backend, whole, x, tensors).run(x, tensors, routing)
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
        y = _OperatorPlan(backend, op, x, tensors).run(x, tensors, routing)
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


def _sketch(op: Op, x: Tensor, tensors: Tensors) -> KernelPlan:
    """A plan that never runs. It tells the shapes of the results, also for symbolic sizes."""
    if op.is_chain:
        return CpuChainPlan(op, x, tensors)
    return LayerPlan(op, signature_of(x, tensors), routed)


class _OperatorPlan(Plan):
    calls_operators = True

    def __init__(self, backend: str, op: Op, x: Tensor, tensors: Tensors) -> None:
        self._sketch = sketch = _sketch(op, x, tensors)
        self._options = _options(backend, op), [float(step.number).hex() for step in op.steps]
        self.shapes, self.copied = sketch.shapes, sketch.copied
        self.keeps_result = sketch.keeps_result

    def run(self, x: Tensor, tensors: Tensors, routing: Routing | None) -> Tensor:
        tensors = self._sketch.with_noise(x, tensors)
        if torch.is_grad_enabled():
            return run_with_autograd(self, routing, x, *tensors)
        return self.forward(x, tensors, routing, ())[0]

    def forward(
        self, x: Tensor, tensors: Any, routing: Routing | None, needed: Needed
    ) -> tuple[Tensor, Tensor | None]:
        options = repr((*self._options, needed, None))
        return _op_forward(options, *_arguments(self._sketch.op, x, tensors, routing))

    def saved(self, x: Tensor, tensors: Any, needed: Needed) -> Sequence[Tensor | None]:
        return self._sketch.saved(x, tensors, needed)

    def backward(
        self, x: Any, tensors: Any, routing: Routing | None, kept: Any, dy: Tensor, needed: Needed
    ) -> Tensors:
        sketch, order = self._sketch, None
        if isinstance(sketch, LayerPlan):
            # A stand-in has lost its strides, so the options say how the gradients lie in memory.
            (x, tensors), order = sketch.with_stand_ins(x, tensors, dy), tuple(sketch.order)
        options = repr((*self._options, needed, order))
        found = iter(_op_backward(options, *_arguments(sketch.op, x, tensors, routing), kept, dy))
        return tuple(next(found) if need else None for need in needed)

    def plain(self, x: Tensor, tensors: Any, routing: Routing | None) -> Tensor:
        return self._sketch.plain(x, tensors, routing)


@remembered
def _plan(
    mode: Mode, x: Tensor, tensors: Tensors, options: str, *sizes: int
) -> tuple[KernelPlan, Needed]:
    for_the_op, numbers, needed, order = ast.literal_eval(options)
    backend, op = _rebuilt(for_the_op, [*map(float.fromhex, numbers)], sizes)
    if mode != "eager" or op.is_chain:
        plan = _sketch(op, x, tensors)
    else:
        plan = on_a_kernel(backend, op, signature_of(x, tensors))
    if order is not None and isinstance(plan, LayerPlan):
        plan.gradients = gradient_blanks(op, plan.signature, Order(*order))
    return plan, needed


def _forward(options: str, sizes: Any, x: Tensor, given: Any, index: Tensor | None) -> Any:
    plan, needed = _plan("eager", x, tensors := tuple(given), options, *sizes)
    return plan.forward(x, tensors, None if index is None else Routing(index), needed)


def _empty_results(options: str, sizes: Any, x: Tensor, given: Any, index: object) -> Any:
    plan, needed = _plan("compiled", x, tuple(given), options, *sizes)
    return plan.result.allocated(x), plan.empty_kept(x, needed) if needed else None


def _backward(
    options: str, sizes: Any, x: Tensor, given: Any, index: Tensor | None, kept: Any, dy: Tensor
) -> list[Tensor]:
    """An operator cannot return None in a list, so this has only the gradients that are needed."""
    plan, needed = _plan("eager", x, tensors := tuple(given), options, *sizes)
    routing = None if index is None else Routing(index)
    return [t for t in plan.backward(x, tensors, routing, kept, dy, needed) if t is not None]


def _empty_gradients(options: str, sizes: Any, x: Tensor, given: Any, *_: object) -> list[Tensor]:
    plan, needed = _plan("compiled", x, tuple(given), options, *sizes)
    return [t for t in plan.empty_gradients(x, needed) if t is not None]


_op = operators.composite("op", f"({_CALL}, float[] numbers) -> Tensor", _lowered)
_op_forward = operators.opaque(
    "op_forward", f"({_CALL}) -> (Tensor, Tensor?)", _forward, _empty_results
)
_op_backward = operators.opaque(
    "op_backward", f"({_CALL}, Tensor? kept, Tensor dy) -> Tensor[]", _backward, _empty_gradients
)
