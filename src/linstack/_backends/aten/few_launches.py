"""Each call as a good user would write it for an accelerator, where launches cost the most.

These forms never wait for the host, and autograd differentiates them. They spend memory to save
launches, so `form_for` holds them to a share of the card.
"""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..._op import reference
from ..._op.description import Op
from ..._torch.calls import surely
from ..cards import Card
from ..operands import Operands, Signature
from . import product
from .product import Product
from .tiles import tile_height

# Past this, moving a weight for each routed row takes several times as long as the twenty or so
# launches that sort the rows.
MOST_GATHERED_BYTES = 1 << 29


def form_for(op: Op, signature: Signature, card: Card, is_compiled: bool) -> Product | None:
    """The product with its reduction, or None if that would spend too much of the card's memory.

    Only sizes decide, so a checkpoint's recomputation takes the form that its first pass took.
    """
    rows, size = signature.x_shape[0], signature.dtype.itemsize
    *stacks, outputs, inputs = signature.weight_shape
    run, spare = _BY_LAYOUT[op.layout], 0
    if stacks and op.layout == "routed":
        weight = outputs * inputs * size
        spare = rows * weight
        if not surely(spare <= min(MOST_GATHERED_BYTES, card.room // 2)):
            height = tile_height(rows, op.groups)
            tiled = (rows // height + op.groups) * (weight + height * (inputs + outputs) * size)
            run, spare = (product.in_tiles, tiled) if surely(2 * tiled < spare) else (run, spare)
    if op.reduce == "sum" and _is_one_product(op, signature):
        run, spare = _as_one_product, op.groups * outputs * inputs * size
    elif op.reduce:
        run = _with_reduction(run, is_compiled)
        spare += rows * (op.groups if op.layout == "stacked" else 1) * outputs * size
    # The backward pass makes a gradient for each of these tensors.
    return run if surely(2 * spare <= card.room) else None


def _blocked(op: Op, operands: Operands) -> Tensor:
    x, weight, r, s, bias, _ = operands
    if r is None or s is None:
        return product.product(op, operands)
    rows, in_blocks = x.shape[0], op.groups * op.block_rows
    if surely(rows == in_blocks):
        return product.in_equal_blocks(op, operands)
    if isinstance(rows, torch.SymInt):  # Each choice by size would be a reason to compile again.
        return reference.unreduced(op, x, operands.tensors, None)

    def for_each_row(vectors: Tensor) -> Tensor:
        each = vectors.unsqueeze(1).expand(-1, op.block_rows, -1).flatten(0, 1)
        return each[:rows] if rows < in_blocks else torch.cat([each, each[: rows - in_blocks]])

    bias = None if bias is None else for_each_row(bias)
    return product.with_shared_weight(Operands(x, weight, for_each_row(r), for_each_row(s), bias))


def _gathered(op: Op, operands: Operands) -> Tensor:
    x, weight, r, s, bias, routing = operands
    assert routing is not None
    if routing.is_raw and torch.is_grad_enabled():
        # Indexing checks the range by itself, but it keeps the index, which the user may change.
        routing.index = routing.index.clone()
    index = routing.index
    if weight.dim() == 3:
        return product.with_picked_weights(x.unsqueeze(1), weight, bias, index).squeeze(1)
    r, s, bias = (vectors if vectors is None else vectors[index] for vectors in (r, s, bias))
    return product.with_shared_weight(Operands(x, weight, r, s, bias))


_BY_LAYOUT: dict[str, Product] = {**product.BY_LAYOUT, "blocked": _blocked, "routed": _gathered}


def side_by_side(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Takes (rows, K, I) to a contiguous (rows, K, O), in no more launches than `baddbmm`."""
    # A compiler would give the result other strides, and so might a device that we have not tried.
    if is_dynamo_compiling() or x.device.type not in ("cuda", "meta", "cpu"):
        return product.batched(x.transpose(0, 1), weight, bias).transpose(0, 1).contiguous()
    (rows, stacks, _), outputs = x.shape, weight.shape[1]
    y = x.new_empty_strided((stacks, rows, outputs), (outputs, stacks * outputs, 1))
    if bias is not None:
        y.copy_(bias.unsqueeze(-2))
    return y.baddbmm_(x.transpose(0, 1), weight.mT, beta=int(bias is not None)).transpose(0, 1)


def _is_one_product(op: Op, signature: Signature) -> bool:
    """Whether copying the weights side by side moves less memory than storing every term."""
    if op.layout != "stacked" or len(signature.weight_shape) != 3:
        return False
    (rows, _, inputs), (_, stack_stride, input_stride) = signature.x_shape, signature.x_strides
    return surely(rows >= 2 * inputs) and surely(stack_stride == inputs * input_stride)


def _as_one_product(op: Op, operands: Operands) -> Tensor:
    x, weight, _, _, bias, _ = operands
    bias = None if bias is None else bias.sum(0, dtype=x.dtype)
    return torch.nn.functional.linear(x.flatten(1), weight.transpose(0, 1).flatten(1), bias)


def _with_reduction(run: Product, is_compiled: bool) -> Product:
    def run_and_reduce(op: Op, operands: Operands) -> Tensor:
        z = run(op, operands)
        if op.reduce != "logsumexp" or is_compiled or z.is_complex() or not z.numel():
            return reference.reduced(op, z)
        return _logsumexp(reference.terms_of(op, z))

    return run_and_reduce


def _logsumexp(z: Tensor) -> Tensor:
    """`reference.reduced` in fewer launches than `torch.logsumexp` takes, forward and backward."""
    top = z.detach().amax(1, keepdim=True)
    sums = (z - top.nan_to_num(0, 0, 0)).exp_().sum(1, dtype=z.dtype)
    # The largest term adds 1, so this changes only a sum of nothing but -inf. That keeps its
    # gradient from being 0 / 0. Autograd need not follow the change, and so spends no launch on it.
    if sums.requires_grad:
        sums.detach().clamp_min_(1)
    return sums.log().add_(top.squeeze(1))
