"""The "triton" backend. It imports Triton only when a call is to run on it."""

import math

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..._op.description import Op, Tensors
from ..aten import backend as aten
from ..aten.chunked import ChunkedReduction
from ..chain_plan import ChainPlan
from ..layer_plan import LayerPlan
from ..operands import Signature
from . import health, wins


def absence() -> str | None:
    return health.absence()


def runs_on() -> str:
    return health.runs_on()


def refusal(op: Op, signature: Signature) -> str | None:
    return health.refusal_of(signature.dtype, signature.device)


def plan(op: Op, signature: Signature, is_forced: bool) -> LayerPlan:
    fallback = aten.plan(op, signature, is_forced)
    if not math.prod(signature.x_shape + signature.weight_shape):
        return fallback  # There is nothing to multiply.
    try:
        precision = wins.precision_of(signature.dtype, signature.precision)
        kernel = health.kernels("passes").Passes(precision, health.capability_of(signature.device))
    except health.LaunchError as error:
        health.give_up(error, is_forced)
        return fallback
    # A tile needs rows that share a weight, and a fused reduction needs rows that share a result.
    if op.layout == "routed" and op.reduce:
        kernel = ChunkedReduction(kernel)
    found = LayerPlan(
        op, signature, kernel if is_forced else health.OrElse(kernel, fallback.kernel)
    )
    found.backend = "triton"
    return found


def around_cublas(plan: LayerPlan, is_forced: bool) -> LayerPlan:
    return health.kernels("rank_one").AroundCublas(plan, is_forced)


def obstacle_to_chains(x: Tensor, is_forced: bool) -> str | None:
    if is_dynamo_compiling():
        return "Inductor fuses them by itself"
    if is_forced:
        return health.refusal_of(x.dtype, x.device)
    if wins.region_for_chains(x):
        return health.refusal_of(x.dtype, x.device)
    return (
        "its fused kernels were not measured to be faster on this device and in this precision. "
        'On an NVIDIA GPU, use_backend("triton") asks for them'
    )


def chain_plan(op: Op, x: Tensor, tensors: Tensors, is_forced: bool) -> ChainPlan | None:
    """None if the layers are to run one by one."""
    if not (is_forced or wins.chain_was_faster(op, x, tensors)):
        return None
    return health.kernels("chain").TritonChainPlan(op, x, tensors, is_forced)
