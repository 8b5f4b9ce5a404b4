"""Any `Spec` runs on any backend: as a bare product, whose epilogue torch's operators then apply.

A kernel sees an epilogue only if it is listed here.
"""

from collections.abc import Sequence

from torch import Tensor

from .._op import reference
from .._op.spec import NO_EPILOGUE, Epilogue, Spec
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
