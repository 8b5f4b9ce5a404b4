"""The layers as functions of their parameters."""

import math

from torch import Tensor
from torch.nn import functional as F

from . import _checks, _indices, _rows
from ._casts import cast_like_linear, promoted
from ._ops.linear import grouped_linear
from ._ops.reduction import reduced_linear
from ._torch_internals import (
    any_autocast_enabled,
    is_compiled,
    is_watched,
    surely,
    untraced,
    unviewed,
)

__all__ = ["batch_linear", "stacked_linear"]


def stacked_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    output_subset: _indices.IndexLike | None = None,
    stack_subset: _indices.IndexLike | None = None,
    reduce: str | None = None,
) -> Tensor:
    """Apply one linear map to each stack: `y[..., k, :] = x[..., k, :] @ weight[k].T + bias[k]`.

    Args:
        x: (..., S, I), or (..., 1, I) to give all stacks the same input.
        weight: (S, O, I), or (O, I) if the stacks share it.
        bias: (S, O), or (O,) if the stacks share it.
        output_subset: The outputs to compute, as a 1-D index or mask.
        stack_subset: The stack of each row of `x`. Its shape is broadcast with `x.shape[:-1]`:
            (K,) picks the same stacks for the whole batch, and (N, K) picks them for each row.
        reduce: "sum", "mean" or "logsumexp" over dim -2 of the result, which is never stored whole.

    Returns:
        (..., S, O), or the broadcast shape followed by O. With `reduce`, less its dim -2.

    Example:
        >>> stacked_linear(torch.randn(8, 3, 4), torch.randn(3, 5, 4)).shape
        torch.Size([8, 3, 5])
        >>> stacked_linear(torch.randn(8, 3, 4), torch.randn(5, 4), reduce="logsumexp").shape
        torch.Size([8, 5])
    """
    stacks = _checks.check_stacked(x, weight, bias, stack_subset is not None)
    if output_subset is not None:
        weight, bias = _select_outputs(weight, bias, output_subset)
    if any_autocast_enabled():
        x, weight, bias = cast_like_linear(x, weight, bias)
    _checks.check_like_weight(weight, x, bias)
    index = None
    if stacks is not None and stack_subset is not None:
        index = _indices.positions("stack_subset", stack_subset, stacks, weight.device)
        if reduce is not None:
            _checks.check_stack_dimension_remains(x, index)
        x, index = _indices.broadcast_with_rows(x, index)
    if reduce is None:
        return unviewed(_each_stack(x, weight, bias, stacks, index))
    _checks.check_reduce(reduce)
    return unviewed(_reduced(x, weight, bias, stacks, index, reduce))


def _each_stack(
    x: Tensor, weight: Tensor, bias: Tensor | None, stacks: int | None, index: Tensor | None
) -> Tensor:
    if bias is not None and bias.dim() == 1:
        bias = bias.expand(stacks or 1, -1)
    if stacks is None:
        rows, groups = _rows.rows_by_member(x, 1, 0)
    else:
        rows, groups = _rows.rows_by_stack(x, stacks, index)
    return _rows.shaped_like(grouped_linear(rows, weight, None, None, bias, groups), x)


def _reduced(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stacks: int | None,
    index: Tensor | None,
    reduce: str,
) -> Tensor:
    if stacks is not None and index is None and (is_watched() or x.shape[-2] != stacks):
        x = x.expand(*x.shape[:-2], stacks, -1)
    if _has_no_terms(x):
        # The shortcuts below would give a gradient to parameters that took no part.
        weight = weight[0] if weight.dim() == 3 else weight
        bias = bias[0] if bias is not None and bias.dim() == 2 else bias
        return getattr(F.linear(x, weight, bias), reduce)(-2).to(x.dtype).clone()
    terms, logsumexp = x.shape[-2], reduce == "logsumexp"
    if weight.dim() == 2 and index is None and not logsumexp:
        # One linear map commutes with a sum: reduce first, and multiply once.
        fold = Tensor.sum if reduce == "sum" else Tensor.mean
        if bias is not None:
            bias = fold(bias.expand(terms, -1), 0, dtype=x.dtype)
        return _each_stack(fold(x, -2, True, dtype=x.dtype), weight, bias, None, None).squeeze(-2)

    shared_bias = None
    if bias is not None and bias.dim() == 1:
        bias, shared_bias = (None, bias) if logsumexp else (bias.expand(stacks or 1, -1), None)
    rows, groups = _rows.rows_by_stack(x, stacks or terms, index)
    shape = math.prod(list(x.shape[:-2])), terms
    y = reduced_linear(rows, weight, bias, groups, shape, logsumexp)
    # Each branch makes a new tensor, so the caller may change it in place.
    if shared_bias is not None:
        y = y + shared_bias
    elif reduce == "mean":
        y = y / terms
    elif y.requires_grad and y.dtype == x.dtype and (is_compiled() or not is_watched()):
        y = y.clone()
    if y.dtype != x.dtype:
        y = y.to(x.dtype)
    return y if x.dim() == 3 else y.view(*x.shape[:-2], weight.shape[-2])


@untraced
def _has_no_terms(x: Tensor) -> bool:
    return surely(x.shape[-2] == 0)


def _select_outputs(
    weight: Tensor, bias: Tensor | None, output_subset: _indices.IndexLike
) -> tuple[Tensor, Tensor | None]:
    outputs = _indices.positions("output_subset", output_subset, weight.shape[-2], weight.device)
    if outputs.dim() != 1:
        raise NotImplementedError(
            f"expected output_subset to have one dimension, got shape {tuple(outputs.shape)}"
        )
    bias = None if bias is None else bias.index_select(-1, outputs)
    return weight.index_select(-2, outputs), bias


def batch_linear(
    x: Tensor,
    weight: Tensor,
    r: Tensor,
    s: Tensor,
    bias: Tensor | None = None,
    *,
    member: _indices.IndexLike | None = None,
    member_dim: int = 0,
) -> Tensor:
    """Apply a rank-1 ensemble: member m computes `((x * r[m]) @ weight.T) * s[m] + bias[m]`.

    Args:
        x: (N, ..., I). With q = max(N // M, 1), row i belongs to member `i // q % M`.
        weight: (O, I), shared by the members.
        r: (M, I).
        s: (M, O).
        bias: (M, O).
        member: The member for all rows, or (N,) with one for each, in place of the rule above.
        member_dim: With -2, `x` is (..., M, I), or (..., 1, I) to give all members the same input.

    Returns:
        (N, ..., O), or (..., M, O) with `member_dim=-2`.

    Example:
        >>> r, s = torch.ones(2, 4), torch.ones(2, 5)
        >>> batch_linear(torch.randn(6, 4), torch.randn(5, 4), r, s).shape
        torch.Size([6, 5])
    """
    if getattr(x, "is_nested", False) and member_dim == 0:
        return _rows.on_nested(
            lambda padded: batch_linear(padded, weight, r, s, bias, member=member), x
        )
    _checks.check_tensor("weight", weight)
    members = _checks.check_rank_one(x, weight, r, s, bias, member_dim)
    if x.dtype != weight.dtype:
        x = promoted(x, weight.dtype)
    if any_autocast_enabled():
        x, weight, r, s, bias = cast_like_linear(x, weight, r, s, bias)
    _checks.check_like_weight(weight, x, bias, r, s)
    rows, groups = _rows.rows_by_member(x, members, member_dim, member)
    return unviewed(_rows.shaped_like(grouped_linear(rows, weight, r, s, bias, groups), x))
