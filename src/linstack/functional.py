"""The layers as functions of their parameters: from the user's arguments to a `Spec`."""

import functools

import torch
from torch import Tensor

from ._arguments import checks, rows, subsets
from ._arguments.casts import promoted, safe_to_keep, under_autocast
from ._arguments.folds import reduced
from ._arguments.gates import with_gates
from ._arguments.indices import IndexLike, maybe_raw_positions, positions
from ._arguments.routes import Routes
from ._core.memos import memo_of
from ._core.run import run
from ._core.selection import is_sure_of_the_cpu_kernel
from ._op.spec import NO_EPILOGUE, Operands
from ._torch.calls import any_autocast_enabled, autocast_dtype, mode_of, unviewed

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
    _dtype: torch.dtype | None = None,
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
    # Only linstack itself passes `Routes` for the stack_subset, and `_dtype`, which is that of the
    # result under autocast.
    if reduce not in (None, "sum", "mean", "logsumexp"):
        raise ValueError(f"expected reduce to be 'sum', 'mean' or 'logsumexp', got {reduce!r}")
    mode, given = mode_of(x, weight, bias), Operands(x, weight, None, None, bias)
    if gates is not None or ignore_index is not None:
        return with_gates(
            stacked_linear, given, output_subset, stack_subset, reduce, gates, ignore_index
        )
    if (is_autocast := any_autocast_enabled()) and mode == "eager":
        given = given._replace(x=(x := safe_to_keep(x)))
    routes, option = None, reduce if _dtype is None else (reduce, _dtype)
    if type(stack_subset) is Tensor:
        if mode == "eager" and 0 in stack_subset.stride():
            stack_subset = rows.without_repeats(stack_subset, x)
    elif isinstance(stack_subset, Routes):
        routes, option = stack_subset, (option, stack_subset.skips)
        stack_subset = routes.index
    memo = memo_of(given, mode, option, output_subset, stack_subset)
    if memo.direct_spec is not None:
        return run(memo.direct_spec, given, mode, memo)
    is_new = memo.plan is None
    if is_new:
        memo.groups = checks.check_stacked(x, weight, bias, stack_subset is not None)
    if output_subset is not None:
        weight, bias = subsets.of_outputs(weight, bias, output_subset, mode)
    stacks, index, mixed = memo.groups, None if routes is None else routes.index, None
    if x.is_cpu and stack_subset is not None and index is None:
        stack_subset = index = positions("stack_subset", stack_subset, stacks, weight.device, mode)
    if is_new:
        has_rows = mode == "eager" and (index is None or index.numel() > 0)
        memo.is_on_the_cpu_kernel = has_rows and is_sure_of_the_cpu_kernel(mode, x, weight, bias)
    is_on_the_kernel = memo.is_on_the_cpu_kernel
    if stack_subset is not None and not is_on_the_kernel:
        fold = None if reduce is None else functools.partial(stacked_linear, reduce=reduce)
        if (y := subsets.result_of_stacks(x, weight, bias, stack_subset, fold, mode)) is not None:
            return y if _dtype is None else y.to(_dtype)
    if is_autocast:
        cast, mixed = under_autocast(Operands(x, weight, bias=bias), is_on_the_kernel, _dtype)
        x, weight, _, _, bias, _ = cast
    if is_new and not mixed:
        checks.check_like_weight(weight, x, bias)
    if stack_subset is not None and index is None:
        index = maybe_raw_positions("stack_subset", stack_subset, stacks, weight.device, mode)
    if reduce is not None:
        operands = Operands(x, weight, bias=bias)
        dtype = mixed.result if mixed else _dtype or x.dtype
        return reduced(operands, index, reduce, mode, memo, dtype=dtype, mixed=mixed, routes=routes)  # type: ignore[arg-type]

    if not stacks:
        batch = rows.in_blocks(x, 1)
    elif index is None:
        batch = rows.by_stack(x, stacks)
    else:
        batch = rows.by_index(x, stacks, index, mode, NO_EPILOGUE, may_span=is_on_the_kernel)
        batch = batch if routes is None else routes.applied_to(batch, mode)
    if bias is not None and bias.dim() == 1:
        bias = bias.expand(stacks, -1) if stacks else bias.unsqueeze(0)
    spec = batch.spec._replace(mixed=mixed) if mixed else batch.spec
    operands = Operands(batch.x, weight, bias=bias, routing=batch.routing)
    if is_new and mode == "eager" and (mixed or _dtype is None):
        memo.note_if_direct(spec, given, operands)
    y = run(spec, operands, mode, memo)
    y = y if batch.leading is None else unviewed(y.view(*batch.leading, *y.shape[1:]))
    return y if _dtype is None else y.to(_dtype)


def batch_linear(
    x: Tensor,
    weight: Tensor,
    r: Tensor,
    s: Tensor,
    bias: Tensor | None = None,
    *,
    member: IndexLike | None = None,
    member_dim: int = 0,
    _dtype: torch.dtype | None = None,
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
        return rows.on_nested(
            lambda padded: batch_linear(padded, weight, r, s, bias, member=member), x
        )
    if member_dim not in (0, -2):
        checks.check_member_dim(member_dim)
    mode, given = mode_of(x, weight, r, s, bias), Operands(x, weight, r, s, bias)
    # With `_dtype` this stands in for another package's layer, which keeps x itself.
    if (is_autocast := any_autocast_enabled()) and mode == "eager" and _dtype is None:
        given = given._replace(x=(x := safe_to_keep(x)))
    memo = memo_of(given, mode, member_dim if _dtype is None else (member_dim, _dtype), member)
    if memo.direct_spec is not None:
        return run(memo.direct_spec, given, mode, memo)
    is_new = memo.plan is None
    if is_new:
        checks.check_tensor("weight", weight)
        memo.groups = checks.check_rank_one(x, weight, r, s, bias, member_dim)
        memo.is_on_the_cpu_kernel = is_sure_of_the_cpu_kernel(mode, x, weight, r, s, bias)
    if member is not None and not x.is_cpu:
        picked = subsets.of_members(x, member, member_dim, mode, r, s, bias)
        if picked is not None:
            return batch_linear(x, weight, *picked)
    is_on_the_kernel, mixed = memo.is_on_the_cpu_kernel, None
    if x.dtype != weight.dtype and not (is_on_the_kernel and is_autocast and autocast_dtype(x)):
        x = promoted(x, weight.dtype)
    if is_autocast:
        cast, mixed = under_autocast(Operands(x, weight, r, s, bias), is_on_the_kernel, _dtype)
        x, weight, r, s, bias, _ = cast  # type: ignore[assignment]
    if is_new and not mixed:
        checks.check_like_weight(weight, x, bias, r, s)
    members = memo.groups
    if member is not None:
        batch = rows.by_member(x, members, member, member_dim, mode, may_span=is_on_the_kernel)
    else:
        batch = rows.by_stack(x, members) if member_dim else rows.in_blocks(x, members)
    spec = batch.spec._replace(mixed=mixed) if mixed else batch.spec
    operands = Operands(batch.x, weight, r, s, bias, batch.routing)
    if is_new and mode == "eager" and (mixed or _dtype is None):
        memo.note_if_direct(spec, given, operands)
    y = run(spec, operands, mode, memo)
    y = y if batch.leading is None else unviewed(y.view(*batch.leading, *y.shape[1:]))
    return y if _dtype is None else y.to(_dtype)
