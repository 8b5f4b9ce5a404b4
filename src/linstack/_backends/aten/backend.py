"""The "aten" backend: torch's own operators, for any device and dtype."""

from ..._op.spec import Signature, Spec
from ..kernel_plan import KernelPlan
from . import product, routed
from .chunked import ChunkedFold


def absence() -> None:
    return None


def runs_on() -> str:
    return "any device"


def refusal(spec: Spec, signature: Signature) -> None:
    return None


def plan(spec: Spec, signature: Signature, is_forced: bool) -> KernelPlan:
    if spec.epilogue.fold:
        return KernelPlan(spec, signature, ChunkedFold(routed))
    return KernelPlan(spec, signature, routed, in_torch=product.BY_LAYOUT[spec.layout])
