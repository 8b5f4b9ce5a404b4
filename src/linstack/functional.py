"""The layers as functions of their parameters. Each checks, describes and runs a call."""

from torch import Tensor

from ._arguments import checks, rows, subsets
from ._arguments.calls import check_and_describe_rank_one
from ._arguments.gates import with_gates
from ._arguments.indices import IndexLike
from ._arguments.routes import routes_to_members, routes_to_stacks
from ._arguments.stacked import check_and_describe_stacked
from ._torch.calls import mode_of

__all__ = ["batch_linear", "stacked_linear"]


def stacked_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    output_subset: IndexLike | None = None,
    stack_subset: IndexLike | None = None,
    reduce: str | None = None,
    gates: Tensor | None = None,
    ignore_index: int | None = None,
) -> Tensor:
    """Apply one linear map to each stack: `y[..., k, :] = x[..., k, :] @ weight[k].T + bias[k]`.

    Args:
        x: (..., S, I), or (..., 1, I) to give all stacks the same input.
        weight: (S, O, I), or (O, I) if the stacks share it.
        bias: (S, O), or (O,) if the stacks share it.
        output_subset: The outputs to compute, as a 1-D index or mask.
        stack_subset: The stack of each row of `x`. Its shape is broadcast with `x.shape[:-1]`:
            (K,) picks the same stacks for the whole batch, and (N, K) picks them for each row.
        reduce: "sum", "mean" or "logsumexp" over dim -2 of the result. That is never stored whole,
            except on an accelerator that has ample room for it.
        gates: A weight for each term of `reduce="sum"`, such as (N, K). They get gradients too.
        ignore_index: A row whose entry of `stack_subset` is this value gives zeros, and takes no
            part in a reduction.

    Returns:
        (..., S, O), or the broadcast shape followed by O. With `reduce`, less its dim -2.

    Example:
        >>> stacked_linear(torch.randn(8, 3, 4), torch.randn(3, 5, 4)).shape
        torch.Size([8, 3, 5])
        >>> stacked_linear(torch.randn(8, 3, 4), torch.randn(5, 4), reduce="logsumexp").shape
        torch.Size([8, 5])
        >>> gates, experts = torch.randn(8, 3).softmax(1).topk(2)
        >>> x, weight = torch.randn(8, 1, 4), torch.randn(3, 5, 4)
        >>> stacked_linear(x, weight, stack_subset=experts, reduce="sum", gates=gates).shape
        torch.Size([8, 5])
    """
    if reduce is not None:
        checks.check_reduce(reduce)
    mode, routes, picks = mode_of(x, weight, bias), None, None
    if output_subset is not None:
        checks.check_stacked(x, weight, bias, is_routed=stack_subset is not None)
        weight, bias = subsets.of_outputs(weight, bias, output_subset, mode)
    if gates is not None or ignore_index is not None:
        return with_gates(x, weight, bias, stack_subset, reduce, gates, ignore_index)
    if stack_subset is not None:
        stacks = checks.check_stacked(x, weight, bias, is_routed=True)
        routes = routes_to_stacks(stack_subset, stacks, mode, x)
        picks = routes.shape

    # For a repeated call this is one look-up.
    call = check_and_describe_stacked(mode, x, (weight, bias), picks, reduce)
    return call.run(x, weight, bias, routes)


def batch_linear(
    x: Tensor,
    weight: Tensor,
    r: Tensor,
    s: Tensor,
    bias: Tensor | None = None,
    *,
    member: IndexLike | None = None,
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
    if member_dim != 0:
        checks.check_member_dim(member_dim)
    elif getattr(x, "is_nested", False):
        return rows.on_nested(lambda each: batch_linear(each, weight, r, s, bias, member=member), x)
    mode, routes, picks = mode_of(x, weight, r, s, bias), None, None
    if member is not None:
        members = checks.check_rank_one(x, weight, r, s, bias, member_dim)
        if picked := subsets.of_members(x, member, member_dim, mode, r, s, bias):
            return batch_linear(x, weight, *picked)
        routes = routes_to_members(member, members, member_dim, mode, x)
        picks = routes.shape

    call = check_and_describe_rank_one(mode, x, (r, weight, s, bias), member_dim, picks)
    return call.run(x, weight, bias, routes, r, s)
