"""The plan of a logsumexp that keeps its terms, and so spares the backward pass their product."""

from typing import Any

from torch import Tensor

from .._op.description import Op, Routing
from .._op.plan import Needed
from .layer_plan import Kernel, LayerPlan
from .operands import Operands, Signature

MOST_KEPT_BYTES = 128 << 20
_FEWEST_INPUTS = 32  # With fewer, the product takes no longer than the trip through memory.


def pays_to_keep_terms(op: Op, signature: Signature) -> bool:
    if not (op.keeps_terms and op.reduce == "logsumexp" and op.layout == "stacked"):
        return False
    outputs, inputs = signature.weight_shape[-2:]
    terms = signature.x_shape[0] * op.groups * outputs
    return inputs >= _FEWEST_INPUTS and 4 * terms <= MOST_KEPT_BYTES


class KeptTermsPlan(LayerPlan):
    """The CPU kernel gets a y with more rows. Below the result, it has one for each term."""

    def __init__(self, op: Op, signature: Signature, kernel: Kernel) -> None:
        super().__init__(op, signature, kernel)
        self.keeps_result = False

    def forward(
        self, x: Tensor, tensors: Any, routing: Routing | None, needed: Needed
    ) -> tuple[Tensor, Tensor | None]:
        if not any(needed):
            return super().forward(x, tensors, routing, needed)
        (rows, outputs), _, dtype = self.result
        kept = x.new_empty(rows * (1 + self.op.groups), outputs, dtype=dtype)
        self.kernel.forward(self.op, Operands.of(x, tensors, None), kept)
        return kept[:rows].clone(), kept
