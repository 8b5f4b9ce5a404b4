"""The plan of a single layer, on any backend."""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .._op import reference
from .._op.description import Op, Routing, Tensors
from .._op.plan import Needed
from .._torch.calls import surely
from .aten.product import Product, product
from .kernel_plan import Blank, KernelPlan, blank, transposed_blank
from .operands import Gradients, Operands, Signature


class Kernel(Protocol):
    """Code that computes a layer outside autograd. The operands may have any strides."""

    def forward(self, op: Op, operands: Operands, y: Tensor, /) -> None:
        """Fill y."""

    def backward(
        self, op: Op, operands: Operands, y: Tensor | None, dy: Tensor, into: Gradients, /
    ) -> None:
        """Fill the gradients that are not None. Only a logsumexp gets y, which is contiguous."""


class Order(NamedTuple):
    """How x and the weight lie in memory. Autograd need not copy gradients that lie alike."""

    is_x_by_group: bool
    is_weight_transposed: bool


class LayerPlan(KernelPlan):
    def __init__(
        self, op: Op, signature: Signature, kernel: Kernel, in_torch: Product | None = None
    ) -> None:
        self.op, self.signature, self.kernel, self.in_torch = op, signature, kernel, in_torch
        x, weight = signature.x_strides, signature.weight_strides
        self.order = Order(
            not op.reduce and op.layout == "stacked" and surely(x[0] < x[1]),
            not signature.has_scales and surely(weight[-2] < weight[-1]),
        )
        self.result = _result(op, signature)
        self.gradients = gradient_blanks(op, signature, self.order)
        present = True, signature.has_scales, True, signature.has_scales, signature.has_bias
        pairs: Any = zip(self.gradients, present, strict=True)
        self.shapes = [each.shape if is_there else None for each, is_there in pairs]
        # The backward pass of a logsumexp recomputes the product, and divides by the result.
        self.keeps_result = op.reduce == "logsumexp" and in_torch is None
        self.copied = (3,) if op.reduce and signature.has_bias else ()

    def forward(
        self, x: Tensor, tensors: Any, routing: Routing | None, needed: Needed
    ) -> tuple[Tensor, Tensor | None]:
        (r, weight, s, bias), y = tensors, self.result.allocated(x)
        self.kernel.forward(self.op, Operands(x, weight, r, s, bias, routing), y)
        return y, None

    def saved(self, x: Tensor, tensors: Any, needed: Needed) -> Tensors:
        """No more than `nn.Linear` would keep."""
        (r, weight, s, bias), (for_x, for_r, for_weight, for_s, _) = tensors, needed
        if self.op.reduce:
            return x, r, weight, s, None if bias is None else bias.clone()
        if for_r or for_s:
            return x, r, weight, s, None
        return x if for_weight else None, r, weight if for_x else None, s, None

    def backward(
        self, x: Any, tensors: Any, routing: Routing | None, kept: Any, dy: Tensor, needed: Needed
    ) -> list[Tensor | None]:
        if x is None or tensors[1] is None:
            x, tensors = self.with_stand_ins(x, tensors, dy)
        (r, weight, s, bias), signature = tensors, self.signature
        if kept is not None:
            # A saved-tensor hook may have changed the strides. They decide the order of each sum,
            # and the product must come out exactly as it did in the forward pass.
            x = _with_strides(x, signature.x_strides)
            weight, kept = _with_strides(weight, signature.weight_strides), kept.contiguous()
        dx, dr, dweight, ds, dbias = gradients = self.empty_gradients(x, needed)
        operands = Operands(x, weight, r, s, bias, routing)
        self.kernel.backward(self.op, operands, kept, dy, Gradients(dx, dweight, dr, ds, dbias))
        return gradients

    def with_stand_ins(self, x: Any, tensors: Any, dy: Tensor) -> tuple[Tensor, Tensors]:
        """For x or the weight, if not saved. No gradient that is needed depends on their values."""
        (r, weight, s, bias), signature = tensors, self.signature
        x = dy.new_empty(()).expand(signature.x_shape) if x is None else x
        weight = dy.new_empty(()).expand(signature.weight_shape) if weight is None else weight
        return x, (r, weight, s, bias)

    def plain(self, x: Tensor, tensors: Any, routing: Routing | None) -> Tensor:
        """The reference would copy a weight for each routed row, and lacks the kernel's options."""
        op, ignored = self.op, None
        if op.result_dtype:
            x, tensors = x.float(), [t if t is None else t.float() for t in tensors]
        if routing is not None and (op.block_rows or op.ignores):
            entries = torch.arange(len(x), device=x.device) // (op.block_rows or 1)
            index = routing.index[entries % len(routing.index)]
            ignored = (index == op.groups).unsqueeze(1)
            x, routing = x.masked_fill(ignored, 0), Routing(index % op.groups)
        z = product(op, Operands.of(x, tensors, routing))
        y = reference.reduced(op, z if ignored is None else z.masked_fill(ignored, 0))
        return y.to(op.result_dtype) if op.result_dtype and not op.reduce else y


def _result(op: Op, signature: Signature) -> Blank:
    outputs, dtype = signature.weight_shape[-2], op.result_dtype or signature.dtype
    if op.reduce:
        rows = op.results if op.layout == "routed" else signature.x_shape[0]
        return blank((rows, outputs), torch.promote_types(dtype, torch.float32))
    # With a weight for each stack, each stack's rows lie together, as they do after `bmm`.
    by_group = op.layout == "stacked" and len(signature.weight_shape) == 3
    return blank(op.shape_of(signature.x_shape, outputs), dtype, by_group)


def gradient_blanks(op: Op, signature: Signature, order: Order) -> list[Blank | None]:
    like_weight = transposed_blank if order.is_weight_transposed else blank
    # Autograd casts the gradient of a vector that is no float32.
    dtype = torch.float32 if op.result_dtype else signature.dtype
    outputs, inputs = (blank((op.groups, width), dtype) for width in signature.weight_shape[-2:])
    return [
        blank(signature.x_shape, signature.dtype, order.is_x_by_group),
        inputs,
        like_weight(signature.weight_shape, signature.weight_dtype),
        outputs,
        outputs,
    ]


def _with_strides(saved: Tensor, strides: tuple[int, ...]) -> Tensor:
    if saved.stride() == strides or saved.dim() != len(strides):
        return saved
    distinct = saved[tuple(slice(None if stride else 1) for stride in strides)]
    return saved.new_empty_strided(distinct.shape, strides).copy_(distinct).expand(saved.shape)
