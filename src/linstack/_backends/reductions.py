"""Which part of a reduction a kernel computes. Torch's operators do the rest."""

from collections.abc import Sequence

from torch import Tensor

from .._op import reference
from .._op.description import Op
from .._torch.calls import surely


def part_for_the_kernel(op: Op, weight_shape: Sequence[int]) -> Op:
    outputs, inputs = weight_shape[-2:]
    # Such a product is much smaller than x, so fusing saves little, and too narrow for a tile.
    is_thin = surely(outputs < 16) and surely(4 * outputs <= inputs)
    if is_thin or not surely(inputs > 0):
        return op._replace(reduce=None)
    return op._replace(reduce="sum") if op.reduce == "mean" else op


def finished(whole: Op, part: Op, y: Tensor) -> Tensor:
    """The result of `whole`, from that of its `part`."""
    if part.reduce == whole.reduce:
        return y
    if part.reduce == "sum":
        return y / (whole.terms if whole.layout == "routed" else whole.groups)
    return reference.reduced(whole, y)
