"""A chain under `torch.compile`. As in `compiled.py`, Dynamo records one operator, in which the
compiler finds torch's random draws and the kernel's two passes.
"""

import ast
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._backends.chain_plan import Results, run_with_autograd
from .._backends.cpu_chain import CpuChainPlan
from .._op.chain import Chain, Members, Step, Tensors
from .._torch import operators
from .fusing import memo_under

_R = TypeVar("_R")
# A schema has no named tuples. The options are the `repr` of each step's kind and member dim.
# Under autocast, a bar and the name of the result's dtype follow.
_FLAT_CHAIN = "str options, float[] numbers, int member_dim, SymInt groups"


def _flattened(chain: Chain) -> tuple[object, ...]:
    options = tuple((s.kind, None if s.members is None else s.members.dim) for s in chain.steps)
    dtype = {None: "", torch.float32: "|float32", torch.bfloat16: "|bfloat16"}[
        chain.autocast_result
    ]
    return (
        repr(options) + dtype,
        [step.number for step in chain.steps],
        chain.member_dim,
        chain.groups,
    )


def _plan(
    kind: type[CpuChainPlan], flat_chain: Sequence[Any], x: Tensor, tensors: Tensors
) -> CpuChainPlan:
    options, numbers, member_dim, groups = flat_chain
    options, _, dtype = options.partition("|")
    steps = tuple(
        Step(step_kind, number, None if dim is None else Members(dim))
        for (step_kind, dim), number in zip(ast.literal_eval(options), numbers, strict=True)
    )
    return kind(
        Chain(steps, member_dim, groups, getattr(torch, dtype) if dtype else None), x, tensors
    )


def _cached_plan(flat_chain: Sequence[Any], x: Tensor, tensors: Tensors) -> CpuChainPlan:
    """For real tensors. Symbolic sizes cannot be a key."""
    options, numbers, member_dim, groups = flat_chain
    shapes = [t is None or (t.shape, t.dtype) for t in (x, *tensors)]
    memo = memo_under((options, member_dim, groups, *numbers, *shapes))
    if not isinstance(memo.plan, CpuChainPlan):
        memo.plan = _plan(CpuChainPlan, flat_chain, x, tensors)
    return memo.plan


def run(chain: Chain, x: Tensor, tensors: Tensors) -> Tensor:
    return _chain(*_flattened(chain), x, list(tensors))


class _OperatorPlan(CpuChainPlan):
    calls_operators = True

    def forward(
        self, x: Tensor, tensors: Tensors, needed: tuple[bool, ...]
    ) -> tuple[Tensor, Tensor]:
        return _chain_forward(*_flattened(self.chain), x, tensors, needed)

    def backward(
        self, x: Tensor, tensors: Tensors, kept: Tensor, dy: Tensor, needed: tuple[bool, ...]
    ) -> Results:
        found = iter(_chain_backward(*_flattened(self.chain), x, tensors, kept, dy, needed))
        return tuple(next(found) if need else None for need in needed)


def _on_a_flat_chain(
    function: Callable[..., _R], plan_for: Callable[..., CpuChainPlan]
) -> Callable[..., _R]:
    def unflatten(*arguments: Any) -> _R:
        rest: list[Any] = [tuple(a) if type(a) is list else a for a in arguments[4:]]
        x, tensors, *more = rest
        return function(plan_for(arguments[:4], x, tensors), x, tensors, *more)

    return unflatten


def _lowered(plan: CpuChainPlan, x: Tensor, tensors: Tensors) -> Tensor:
    tensors = plan.with_noise(x, tensors)
    if not torch.is_grad_enabled():
        return plan.forward(x, tensors, ())[0]
    return run_with_autograd(plan, x, *tensors)


def _empty_results(
    plan: CpuChainPlan, x: Tensor, tensors: Tensors, needed: tuple[bool, ...]
) -> tuple[Tensor, Tensor]:
    return plan.empty_result(x), plan.empty_kept(x, needed)


def _gradients(plan: CpuChainPlan, x: Tensor, tensors: Tensors, *rest: Any) -> list[Tensor]:
    """An operator cannot return None in a list, so this has only those that are needed."""
    return [t for t in plan.backward(x, tensors, *rest) if t is not None]


def _empty_gradients(plan: CpuChainPlan, x: Tensor, tensors: Tensors, *rest: Any) -> list[Tensor]:
    return [t for t in plan.empty_gradients(x, needed=rest[-1]) if t is not None]


_traced_plan = functools.partial(_plan, _OperatorPlan)
_CALL = f"{_FLAT_CHAIN}, Tensor x, Tensor?[] tensors"
_chain = operators.composite(
    "chain", f"({_CALL}) -> Tensor", _on_a_flat_chain(_lowered, _traced_plan)
)
_chain_forward = operators.opaque(
    "chain_forward",
    f"({_CALL}, bool[] needed) -> (Tensor, Tensor)",
    run=_on_a_flat_chain(CpuChainPlan.forward, _cached_plan),
    allocate=_on_a_flat_chain(_empty_results, _traced_plan),
)
_chain_backward = operators.opaque(
    "chain_backward",
    f"({_CALL}, Tensor kept, Tensor dy, bool[] needed) -> Tensor[]",
    run=_on_a_flat_chain(_gradients, _cached_plan),
    allocate=_on_a_flat_chain(_empty_gradients, _traced_plan),
)
