"""What the plans of a chain have in common on every backend."""

from typing import Any

from torch import Tensor

from .._op.description import DROPOUTS, PRODUCTS, Op, Tensors
from .._op.masks import draw_seed
from .._op.plan import Needed
from .kernel_plan import KernelPlan, blank
from .masks import draw_mask


class ChainPlan(KernelPlan):
    def __init__(self, op: Op, x: Tensor, tensors: Tensors) -> None:
        self.op = op
        self.product_widths: dict[int, int] = {}  # The key is the step's position.
        self._mask_widths: dict[int, int] = {}  # The same.
        width = x.shape[-1]
        for position, (step, tensor) in enumerate(zip(op.steps, tensors, strict=True)):
            if step.kind in PRODUCTS and tensor is not None:
                width = self.product_widths[position] = step.outputs(tensor.shape)
            elif step.kind == "masked dropout":
                self._mask_widths[position] = width
        self.gradients = [None, *(t if t is None else blank(t.shape, t.dtype) for t in tensors)]
        self._size_for(x, width)
        self.shapes = [None] * len(self.gradients)  # It saves all of them.
        self.copied = [at for at, step in enumerate(op.steps) if step.kind == "shift"]
        self.dropouts = [at for at, step in enumerate(op.steps) if step.kind in DROPOUTS]

    def _size_for(self, x: Tensor, outputs: int) -> None:
        op, shape, is_stacked = self.op, x.shape, self.op.layout == "stacked"
        self.rows = x.numel() // shape[-1] // (shape[-2] if is_stacked else op.groups)
        by_group = is_stacked and op.lies_by_group(len(op.steps))
        self.result = blank(op.shape_of(shape, outputs), op.result_dtype or x.dtype, by_group)
        # Where the groups share x, each of them gets its own gradient of it.
        self.gradients = [blank(op.shape_of(shape, shape[-1]), x.dtype), *self.gradients[1:]]

    def with_noise(self, x: Tensor, tensors: Tensors) -> Tensors:
        filled = list(tensors)
        for position in self.dropouts:
            if position in self._mask_widths:
                count = self.rows * self.op.groups * self._mask_widths[position]
                filled[position] = draw_mask(x, count, self.op.steps[position].number)
            else:
                filled[position] = draw_seed(x.device)
        return tuple(filled)

    def saved(self, x: Tensor, tensors: Any, needed: Needed) -> Tensors:
        """The backward pass adds the biases again, which torch's layers do not keep."""
        saved = list(tensors)
        for at in self.copied:
            # No gradient depends on the last step's values, so that one need not be copied.
            saved[at] = saved[at].clone() if at + 1 < len(saved) else saved[at].data
        return x, *saved
