"""The Triton kernels as a `Kernel`, which folds only stacked rows. Importing this imports Triton.

On Python 3.10, Triton refuses to compile a function that names `typing.Any`, even as an annotation.
"""

from torch import Tensor

from ..._op.spec import Gradients, Operands, Spec
from .fold import fold, fold_backward
from .outer import outer_product
from .product import product


def forward(spec: Spec, operands: Operands, y: Tensor) -> None:
    (fold if spec.epilogue.fold else product)(spec, operands, y)


def backward(spec: Spec, operands: Operands, y: Tensor | None, dy: Tensor, into: Gradients) -> None:
    if spec.epilogue.fold:
        return fold_backward(spec, operands, y, dy, into)
    x, weight, r, s, _, routing = operands
    # This is the call that takes dy to dx.
    mirrored = Operands(dy, weight.mT, r=s, s=r, routing=routing)
    if into.x is not None:
        product(spec, mirrored, into.x)
    if into.weight is not None and not into.weight.is_contiguous():
        outer_product(spec, mirrored, x, Gradients(weight=into.weight.mT))
        into = into._replace(weight=None)
    if any(gradient is not None for gradient in (into.weight, into.r, into.s, into.bias)):
        outer_product(spec, operands, dy, into)
