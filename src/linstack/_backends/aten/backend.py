"""The "aten" backend: torch's own operators, for any device and dtype."""

from ..._op.description import Op
from ..layer_plan import LayerPlan
from ..operands import Signature
from . import product, routed
from .chunked import ChunkedReduction


def absence() -> None:
    return None


def runs_on() -> str:
    return "any device"


def refusal(op: Op, signature: Signature) -> None:
    return None


def plan(op: Op, signature: Signature, is_forced: bool) -> LayerPlan:
    if op.reduce:
        return LayerPlan(op, signature, ChunkedReduction(routed))
    return LayerPlan(op, signature, routed, in_torch=product.BY_LAYOUT[op.layout])
