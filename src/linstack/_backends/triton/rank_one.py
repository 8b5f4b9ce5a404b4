"""A rank-1 layer with equal groups as a short chain, so that cuBLAS does its products."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._op.chain import Chain, Members, Step
from ..._op.plan import Plan, replayed, run_with_autograd
from ..._op.spec import Gradients, Operands, Spec
from ..gpu import health
from ..kernel_plan import SpecPlan
from .chain import TritonChainPlan


class AroundCublas:
    """A `Product`."""

    def __init__(self, plan: SpecPlan, is_forced: bool) -> None:
        self._plan, self._is_forced = plan, is_forced
        self._chains: dict[bool, TritonChainPlan] = {}  # The key says whether there is a bias.

    def __call__(self, spec: Spec, operands: Operands) -> Tensor:
        x, weight, r, s, bias, _ = operands
        has_bias = bias is not None
        tensors = (r, weight, s, bias)[: 3 + has_bias]
        if has_bias not in self._chains:
            members = Members(-2 if spec.layout == "stacked" else 0)
            scale, shift = Step("scale", members=members), Step("shift", members=members)
            steps = (scale, Step("product"), scale, shift)[: len(tensors)]
            chain = Chain(steps, members.dim, spec.groups)
            self._chains[has_bias] = TritonChainPlan(chain, x, tensors, self._is_forced)
        try:
            if not torch.is_grad_enabled():
                return self._chains[has_bias].infer(x, tensors)
            call = _Call(self._plan, self._chains[has_bias], self._is_forced)
            return run_with_autograd(call, *operands)
        except health.LaunchError as error:
            health.give_up(error, self._is_forced)
        return self._plan.plain(operands)


class _Call(Plan):
    """Unlike a chain's own Function, this keeps only the operands that a gradient needs."""

    def __init__(self, plan: SpecPlan, chain: TritonChainPlan, is_forced: bool) -> None:
        self._plan, self._chain, self._is_forced = plan, chain, is_forced
        self.shapes, self.kept = plan.shapes, []

    def _tensors(self, operands: Operands) -> tuple[Tensor | None, ...]:
        _, weight, r, s, bias, _ = operands
        return (r, weight, s, bias)[: len(self._chain.chain.steps)]

    def forward(self, operands: Operands) -> Tensor:
        y, kept = self._chain.forward(operands.x, self._tensors(operands), ())
        self.kept.append(kept)
        return y

    def backward(
        self, operands: Operands, y: Tensor | None, dy: Tensor, needed: Sequence[bool]
    ) -> Gradients:
        (for_x, for_weight, for_r, for_s, for_bias), tensors = needed, self._tensors(operands)
        flags = (for_x, for_r, for_weight, for_s, for_bias)[: 1 + len(tensors)]
        try:
            dx, dr, dweight, *rest = self._chain.gradients(
                operands.x, tensors, self.kept[0], dy, flags
            )
            return Gradients(dx, dweight, dr, *rest)
        except health.LaunchError as error:
            health.give_up(error, self._is_forced)
        return replayed(self, self.plain, operands, dy, needed)

    def plain(self, operands: Operands) -> Tensor:
        return self._plan.plain(operands)
