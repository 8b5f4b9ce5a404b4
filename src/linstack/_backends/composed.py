"""Any `Spec` runs on any backend: as a bare product, whose epilogue torch's operators then apply.

A kernel sees an epilogue only if it is listed here.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._op import reference
from .._op.spec import NO_EPILOGUE, Epilogue, Operands, Routing, Spec
from .._torch.calls import surely

_SUM, _LOGSUMEXP = Epilogue(fold="sum"), Epilogue(fold="logsumexp")
# For each epilogue, the part of it that the kernels compute.
_FUSED = {_SUM: _SUM, Epilogue(fold="mean"): _SUM, _LOGSUMEXP: _LOGSUMEXP}


def part_for_the_kernel(spec: Spec, weight_shape: Sequence[int]) -> Spec:
    outputs, inputs = weight_shape[-2:]
    # Such a product is much smaller than x, so fusing saves little, and too narrow for a tile.
    is_thin = surely(outputs < 16) and surely(4 * outputs <= inputs)
    fuses = spec.epilogue in _FUSED and surely(inputs > 0) and not is_thin
    return spec._replace(epilogue=_FUSED[spec.epilogue] if fuses else NO_EPILOGUE)


def finished(whole: Spec, part: Spec, y: Tensor) -> Tensor:
    """The result of `whole`, from that of its `part`."""
    if part.epilogue == whole.epilogue:
        return y
    if part.epilogue == _SUM:
        return y / (whole.terms if whole.layout == "routed" else whole.groups)
    return reference.finish(whole, y)


def in_full(product: Callable[[Spec, Operands], Tensor], spec: Spec, operands: Operands) -> Tensor:
    """The product and its epilogue, by a function that lacks the CPU kernel's own options."""
    x, weight, r, s, bias, routing = operands
    if spec.mixed:
        x, weight = x.float(), weight.float()
        r, s, bias = (t if t is None else t.float() for t in (r, s, bias))
    ignored = None
    if routing is not None and (spec.run or spec.ignores):
        index = routing.index
        index = index[torch.arange(len(x), device=x.device) // (spec.run or 1) % len(index)]
        ignored = (index == spec.groups).unsqueeze(1)
        x, routing = x.masked_fill(ignored, 0), Routing(index % spec.groups)
    z = product(spec, Operands(x, weight, r, s, bias, routing))
    y = reference.finish(spec, z if ignored is None else z.masked_fill(ignored, 0))
    return y.to(spec.mixed.result) if spec.mixed and not spec.epilogue.fold else y
