"""Any `Spec` runs on any backend: as a bare product, whose epilogue torch's operators then apply.

A kernel sees an epilogue only if it is listed here.
"""

from collections.abc import Sequence

from .._op.spec import NO_EPILOGUE, Epilogue, Spec
from .._torch.calls import surely

_FUSED = (Epilogue(fold="sum"), Epilogue(fold="logsumexp"))


def part_for_the_kernel(spec: Spec, weight_shape: Sequence[int]) -> Spec:
    """The whole `spec`, or its product alone."""
    outputs, inputs = weight_shape[-2:]
    # Such a product is much smaller than x, so fusing saves little, and too narrow for a tile.
    is_thin = surely(outputs < 16) and surely(4 * outputs <= inputs)
    if spec.epilogue in _FUSED and surely(inputs > 0) and not is_thin:
        return spec
    return spec._replace(epilogue=NO_EPILOGUE)
