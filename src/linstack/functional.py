"""The layers as functions of their parameters."""

from torch import Tensor

from . import _checks, _indices, _members
from ._autocast import cast_like_linear
from ._groups import Groups
from ._ops.linear import grouped_linear
from ._torch_internals import any_autocast_enabled

__all__ = ["batch_linear", "stacked_linear"]


def stacked_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    output_subset: _indices.IndexLike | None = None,
    stack_subset: _indices.IndexLike | None = None,
) -> Tensor:
    """Apply one linear map to each stack: `y[..., k, :] = x[..., k, :] @ weight[k].T + bias[k]`.

    Args:
        x: (..., S, I), or (..., 1, I) to give all stacks the same input.
        weight: (S, O, I), or (O, I) if the stacks share it.
        bias: (S, O), or (O,) if the stacks share it.
        output_subset: The outputs to compute, as a 1-D index or mask.
        stack_subset: The stack of each row of `x`. Its shape is broadcast with `x.shape[:-1]`:
            (K,) picks the same stacks for the whole batch, and (N, K) picks them for each row.

    Returns:
        (..., S, O), or the broadcast shape followed by O.

    Example:
        >>> stacked_linear(torch.randn(8, 3, 4), torch.randn(3, 5, 4)).shape
        torch.Size([8, 3, 5])
    """
    stacks = _checks.check_stacked(x, weight, bias, stack_subset is not None)
    if output_subset is not None:
        weight, bias = _select_outputs(weight, bias, output_subset)
    if any_autocast_enabled():
        x, weight, bias = cast_like_linear(x, weight, bias)
    _checks.check_like_weight(weight, input=x, bias=bias)
    if bias is not None and bias.dim() == 1:
        bias = bias.expand(stacks or 1, -1)

    if stacks is None:
        rows, groups = _members.rows_by_member(x, 1, 0)
    elif stack_subset is None:
        rows, groups = _members.as_stacked(x), Groups(stacks)
    else:
        index = _indices.positions("stack_subset", stack_subset, stacks, weight.device)
        _checks.check_routed_rows(x, index)
        x, index = _indices.broadcast_with_rows(x, index)
        rows, groups = x.unsqueeze(0).flatten(0, -2), Groups(stacks, index=index.flatten())
    return _members.shaped_like(grouped_linear(rows, weight, None, None, bias, groups), x)


def _select_outputs(
    weight: Tensor, bias: Tensor | None, output_subset: _indices.IndexLike
) -> tuple[Tensor, Tensor | None]:
    outputs = _indices.positions("output_subset", output_subset, weight.shape[-2], weight.device)
    if outputs.dim() != 1:
        raise NotImplementedError(
            f"expected output_subset to have one dimension, got shape {tuple(outputs.shape)}"
        )
    return weight.index_select(-2, outputs), None if bias is None else bias.index_select(-1, outputs)


def batch_linear(
    x: Tensor,
    weight: Tensor,
    r: Tensor,
    s: Tensor,
    bias: Tensor | None = None,
    *,
    member_dim: int = 0,
) -> Tensor:
    """Apply a rank-1 ensemble: member m computes `((x * r[m]) @ weight.T) * s[m] + bias[m]`.

    Args:
        x: (N, ..., I). With q = max(N // M, 1), row i belongs to member `i // q % M`.
        weight: (O, I), shared by the members.
        r: (M, I).
        s: (M, O).
        bias: (M, O).
        member_dim: With -2, `x` is (..., M, I), or (..., 1, I) to give all members the same input.

    Returns:
        (N, ..., O), or (..., M, O) with `member_dim=-2`.

    Example:
        >>> r, s = torch.ones(2, 4), torch.ones(2, 5)
        >>> batch_linear(torch.randn(6, 4), torch.randn(5, 4), r, s).shape
        torch.Size([6, 5])
    """
    if getattr(x, "is_nested", False) and member_dim == 0:
        return _members.on_nested(lambda padded: batch_linear(padded, weight, r, s, bias), x)
    _checks.check_tensor("weight", weight)
    members = _checks.check_rank_one(x, weight, r, s, bias, member_dim)
    x = _checks.promoted(x, weight.dtype)
    if any_autocast_enabled():
        x, weight, r, s, bias = cast_like_linear(x, weight, r, s, bias)
    _checks.check_like_weight(weight, input=x, r=r, s=s, bias=bias)
    rows, groups = _members.rows_by_member(x, members, member_dim)
    return _members.shaped_like(grouped_linear(rows, weight, r, s, bias, groups), x)
