"""The layers as functions of their parameters: from the user's arguments to a `Spec`."""

import functools

from torch import Tensor
from torch.nn import functional as F

from ._arguments import checks, rows, subsets
from ._arguments.casts import autocast, promoted
from ._arguments.indices import IndexLike, maybe_raw_positions, positions
from ._core.memos import Memo, memo_of
from ._core.run import run
from ._op.spec import Epilogue, Fold, Operands
from ._torch.calls import Mode, any_autocast_enabled, mode_of, surely, unviewed

__all__ = ["batch_linear", "stacked_linear"]


def stacked_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    output_subset: IndexLike | None = None,
    stack_subset: IndexLike | None = None,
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
        reduce: "sum", "mean" or "logsumexp" over dim -2 of the result. That is never stored whole,
            except on an accelerator that has ample room for it.

    Returns:
        (..., S, O), or the broadcast shape followed by O. With `reduce`, less its dim -2.

    Example:
        >>> stacked_linear(torch.randn(8, 3, 4), torch.randn(3, 5, 4)).shape
        torch.Size([8, 3, 5])
        >>> stacked_linear(torch.randn(8, 3, 4), torch.randn(5, 4), reduce="logsumexp").shape
        torch.Size([8, 5])
    """
    if reduce not in (None, "sum", "mean", "logsumexp"):
        raise ValueError(f"expected reduce to be 'sum', 'mean' or 'logsumexp', got {reduce!r}")
    mode, given = mode_of(x, weight, bias), Operands(x, weight, None, None, bias)
    memo = memo_of(given, mode, reduce, output_subset, stack_subset)
    if memo.direct_spec is not None:
        return run(memo.direct_spec, given, mode, memo)
    is_new = memo.plan is None
    if is_new:
        memo.groups = checks.check_stacked(x, weight, bias, stack_subset is not None)
    if output_subset is not None:
        weight, bias = subsets.of_outputs(weight, bias, output_subset, mode)
    if stack_subset is not None and not x.is_cpu:
        is_for_each_row = type(stack_subset) is Tensor and stack_subset.shape == x.shape[:-1]
        if not is_for_each_row:
            fold = None if reduce is None else functools.partial(stacked_linear, reduce=reduce)
            y = subsets.result_of_stacks(x, weight, bias, stack_subset, fold, mode)
            if y is not None:
                return y
    if any_autocast_enabled():
        x, weight, bias = autocast(x), autocast(weight), autocast(bias)
    if is_new:
        checks.check_like_weight(weight, x, bias)
    stacks, index = memo.groups, None
    if stack_subset is not None:
        find = positions if x.is_cpu else maybe_raw_positions
        index = find("stack_subset", stack_subset, stacks, weight.device, mode)
    if reduce is not None:
        return _reduced(Operands(x, weight, bias=bias), index, reduce, mode, memo)  # type: ignore[arg-type]

    if not stacks:
        batch = rows.in_blocks(x, 1)
    else:
        batch = rows.by_stack(x, stacks) if index is None else rows.by_index(x, stacks, index, mode)
    if bias is not None and bias.dim() == 1:
        bias = bias.expand(stacks, -1) if stacks else bias.unsqueeze(0)
    operands = Operands(batch.x, weight, bias=bias, routing=batch.routing)
    if is_new and mode == "eager":
        memo.note_if_direct(batch.spec, given, operands)
    y = run(batch.spec, operands, mode, memo)
    return y if batch.leading is None else unviewed(y.view(*batch.leading, *y.shape[1:]))


def _reduced(
    operands: Operands, index: Tensor | None, reduce: Fold, mode: Mode, memo: Memo
) -> Tensor:
    x, weight, bias, stacks = operands.x, operands.weight, operands.bias, memo.groups
    if index is not None:
        checks.check_stack_dimension_remains(x, index)
        x, index = rows.broadcast(x, index)
    takes_all_stacks = stacks > 0 and index is None
    terms = stacks if takes_all_stacks else x.shape[-2]
    if not takes_all_stacks and surely(terms == 0):
        # The ways below would give a gradient to parameters that took no part.
        weight = weight[0] if weight.dim() == 3 else weight
        bias = bias[0] if bias is not None and bias.dim() == 2 else bias
        return getattr(F.linear(x, weight, bias), reduce)(-2).to(x.dtype).clone()
    is_linear = reduce != "logsumexp"
    folds_first = is_linear and index is None and (weight.dim() == 2 or surely(x.shape[-2] < terms))
    if takes_all_stacks and not (folds_first and weight.dim() == 3):
        x = x if mode == "eager" and x.shape[-2] == terms else x.expand(*x.shape[:-2], terms, -1)

    shared_bias, epilogue = None, Epilogue(fold=reduce)
    if folds_first:
        # The stacks share the weight or the input. We reduce the other, and multiply only once.
        # The dtype is explicit because autocast on a GPU would widen a sum to float32.
        fold = Tensor.sum if reduce == "sum" else Tensor.mean
        x = fold(x, -2, True, dtype=x.dtype) if weight.dim() == 2 else x
        weight = weight if weight.dim() == 2 else fold(weight, 0, dtype=x.dtype)
        if bias is not None and bias.dim() == 1:
            bias = (bias * terms if reduce == "sum" else bias).unsqueeze(0)
        elif bias is not None:
            bias = fold(bias, 0, True, dtype=x.dtype)
        batch = rows.in_blocks(x, 1)
    else:
        if bias is not None and bias.dim() == 1:
            bias, shared_bias = (bias.expand(stacks or 1, -1), None) if is_linear else (None, bias)
        if index is None:
            batch = rows.by_stack(x, terms, epilogue)
        else:
            batch = rows.by_index(x, stacks, index, mode, epilogue)
    y = run(batch.spec, Operands(batch.x, weight, bias=bias, routing=batch.routing), mode, memo)
    keeps_result = not is_linear and (memo.plan.keeps_result if memo.plan else mode == "compiled")
    if shared_bias is not None:
        y = y + shared_bias
    elif keeps_result and y.requires_grad and y.dtype == x.dtype:
        y = y.clone()  # The backward pass reads y, and the user may change their result in place.
    if y.dtype != x.dtype:
        y = y.to(x.dtype)
    return y if x.dim() == 3 else unviewed(y.view(*x.shape[:-2], weight.shape[-2]))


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
    if getattr(x, "is_nested", False) and member_dim == 0:
        return rows.on_nested(
            lambda padded: batch_linear(padded, weight, r, s, bias, member=member), x
        )
    if member_dim not in (0, -2):
        checks.check_member_dim(member_dim)
    mode, given = mode_of(x, weight, r, s, bias), Operands(x, weight, r, s, bias)
    memo = memo_of(given, mode, member_dim, member)
    if memo.direct_spec is not None:
        return run(memo.direct_spec, given, mode, memo)
    is_new = memo.plan is None
    if is_new:
        checks.check_tensor("weight", weight)
        memo.groups = checks.check_rank_one(x, weight, r, s, bias, member_dim)
    if member is not None and not x.is_cpu:
        picked = subsets.of_members(x, member, member_dim, mode, r, s, bias)
        if picked is not None:
            return batch_linear(x, weight, *picked)
    if x.dtype != weight.dtype:
        x = promoted(x, weight.dtype)
    if any_autocast_enabled():
        x, weight, r, s = autocast(x), autocast(weight), autocast(r), autocast(s)
        bias = autocast(bias)
    if is_new:
        checks.check_like_weight(weight, x, bias, r, s)
    members = memo.groups
    if member is not None:
        batch = rows.by_member(x, members, member, member_dim, mode)
    else:
        batch = rows.by_stack(x, members) if member_dim else rows.in_blocks(x, members)
    operands = Operands(batch.x, weight, r, s, bias, batch.routing)
    if is_new and mode == "eager":
        memo.note_if_direct(batch.spec, given, operands)
    y = run(batch.spec, operands, mode, memo)
    return y if batch.leading is None else unviewed(y.view(*batch.leading, *y.shape[1:]))
