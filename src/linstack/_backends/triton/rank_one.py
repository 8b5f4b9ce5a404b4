"""A rank-1 layer with equal groups as a short chain, so that cuBLAS does its products."""

from typing import Any

from torch import Tensor

from ..._op.description import LAYER, Members, Routing
from ..._op.plan import Needed, replayed
from ..gpu import health
from ..layer_plan import LayerPlan
from .chain import TritonChainPlan


class AroundCublas(LayerPlan):
    """Unlike a chain's own plan, it saves only the tensors that a gradient needs."""

    backend = "triton"

    def __init__(self, plan: LayerPlan, is_forced: bool) -> None:
        super().__init__(plan.op, plan.signature, plan.kernel)
        self._is_forced, self._count = is_forced, 3 + plan.signature.has_bias
        self._chain: Any = None

    def forward(
        self, x: Tensor, tensors: Any, routing: Routing | None, needed: Needed
    ) -> tuple[Tensor, Tensor | None]:
        if self._chain is None:
            members = Members(self.op.layout)
            steps = [s if s.kind == "product" else s._replace(members=members) for s in LAYER]
            op = self.op._replace(steps=tuple(steps[: self._count]), is_chain=True)
            self._chain = TritonChainPlan(op, x, tensors[: self._count], self._is_forced)
        try:
            return self._chain.forward(x, tensors[: self._count], None, needed)
        except health.LaunchError as error:
            health.give_up(error, self._is_forced)
        return self.plain(x, tensors, routing).clone(), None

    def backward(
        self, x: Any, tensors: Any, routing: Routing | None, kept: Any, dy: Tensor, needed: Needed
    ) -> list[Tensor | None]:
        if kept is not None:
            (rows, own), count = self.with_stand_ins(x, tensors, dy), self._count
            try:
                found = self._chain.on_triton(rows, own[:count], kept, dy, needed[: count + 1])
                return [*found, None][:5]
            except health.LaunchError as error:
                health.give_up(error, self._is_forced)
        return [*replayed(self, x, tensors, routing, dy, needed)]
