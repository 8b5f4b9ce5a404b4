"""The plan of a call on a kernel. The plan allocates the results, and the kernel fills them."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from .._op.plan import Plan
from .._op.spec import Gradients, Operands, Signature, Spec
from . import composed, results
from .aten.product import Product, product


class Kernel(Protocol):
    """Code that computes a `Spec` outside autograd. The operands may have any strides."""

    def forward(self, spec: Spec, operands: Operands, y: Tensor, /) -> None:
        """Fill y."""

    def backward(
        self, spec: Spec, operands: Operands, y: Tensor | None, dy: Tensor, into: Gradients, /
    ) -> None:
        """Fill the gradients that are not None. Only a logsumexp gets y, which is contiguous."""


class SpecPlan(Plan):
    """What the plans of a `Spec` have in common, in eager and in compiled code."""

    def __init__(self, spec: Spec, signature: Signature) -> None:
        self.spec, self.signature = spec, signature
        outputs = signature.weight_shape[-2]
        self.shapes = signature.x_shape, signature.weight_shape, (spec.groups, outputs)
        self.gradient_forms = results.forms_of_gradients(spec, signature)
        # The backward pass of a logsumexp recomputes the product, and divides by the result.
        self.keeps_operands = spec.epilogue.fold is not None
        self.keeps_result = spec.epilogue.fold == "logsumexp"

    def plain(self, operands: Operands) -> Tensor:
        return composed.in_full(product, self.spec, operands)


class KernelPlan(SpecPlan):
    """With `in_torch`, eager calls run that under autograd, and only compiled ones the kernel."""

    backend = "aten"  # Another backend writes its own name into its plans.

    def __init__(
        self, spec: Spec, signature: Signature, kernel: Kernel, in_torch: Product | None = None
    ) -> None:
        super().__init__(spec, signature)
        self.kernel, self.in_torch = kernel, in_torch
        self._result = results.form_of_result(spec, signature)

    def forward(self, operands: Operands) -> Tensor:
        (shape, strides), dtype = self._result
        y = operands.x.new_empty_strided(shape, strides, dtype=dtype)
        self.kernel.forward(self.spec, operands, y)
        return y

    def backward(
        self, operands: Operands, y: Tensor | None, dy: Tensor, needed: Sequence[bool]
    ) -> Gradients:
        if y is not None:
            # A saved-tensor hook may have changed the strides. They decide the order of each sum,
            # and the product must come out exactly as it did in the forward pass.
            x = _with_strides(operands.x, self.signature.x_strides)
            weight = _with_strides(operands.weight, self.signature.weight_strides)
            operands, y = operands._replace(x=x, weight=weight), y.contiguous()
        gradients = results.empty_gradients(
            operands.x, self.gradient_forms, needed, self.spec.mixed
        )
        self.kernel.backward(self.spec, operands, y, dy, gradients)
        return gradients


def _with_strides(saved: Tensor, strides: tuple[int, ...]) -> Tensor:
    if saved.stride() == strides or saved.dim() != len(strides):
        return saved
    distinct = saved[tuple(slice(None if stride else 1) for stride in strides)]
    return saved.new_empty_strided(distinct.shape, strides).copy_(distinct).expand(saved.shape)
