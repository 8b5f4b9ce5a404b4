"""A stacked layer whose terms are reduced: from its operands to a `Spec`, and on to the result."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor
from torch.nn import functional as F

from .._core.memos import Memo
from .._core.run import run
from .._op.spec import Epilogue, Fold, Mixed, Operands
from .._torch.calls import Mode, surely, unviewed, without_autocast
from . import checks, rows
from .routes import Routes


def reduced(
    operands: Operands,
    index: Tensor | None,
    reduce: Fold,
    mode: Mode,
    memo: Memo,
    *,
    dtype: torch.dtype,
    mixed: Mixed | None,
    routes: Routes | None,
) -> Tensor:
    """`dtype` is that of the result."""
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
        return getattr(F.linear(x, weight, bias), reduce)(-2).to(dtype).clone()
    is_linear = reduce != "logsumexp"
    folds_first = is_linear and index is None and (weight.dim() == 2 or surely(x.shape[-2] < terms))
    if takes_all_stacks and not (folds_first and weight.dim() == 3):
        x = x if mode == "eager" and x.shape[-2] == terms else x.expand(*x.shape[:-2], terms, -1)

    shared_bias, epilogue = None, Epilogue(fold=reduce)
    precision: AbstractContextManager[object] = nullcontext()
    if folds_first:
        # The stacks share the weight or the input. We reduce the other, and multiply only once.
        # In float16, a sum can pass 65,504 where the result does not.
        wide = torch.float32 if reduce == "sum" and x.dtype is torch.float16 else None
        x, weight, bias = _folded_first(x, weight, bias, reduce, terms, wide)
        precision = without_autocast(x.device) if wide else precision
        batch = rows.in_blocks(x, 1)
    else:
        if bias is not None and bias.dim() == 1:
            bias, shared_bias = (bias.expand(stacks or 1, -1), None) if is_linear else (None, bias)
        if mixed or (memo.is_on_the_cpu_kernel and x.dtype is torch.bfloat16):
            # Where the kernel leaves the fold to torch, the terms must not be rounded before it.
            mixed = Mixed(x.dtype, weight.dtype, torch.float32)
        if index is None:
            batch = rows.by_stack(x, terms, epilogue)
        else:
            batch = rows.by_index(x, stacks, index, mode, epilogue)
            batch = batch if routes is None else routes.applied_to(batch, mode)
    spec = batch.spec._replace(mixed=mixed) if mixed else batch.spec
    with precision:
        y = run(spec, Operands(batch.x, weight, bias=bias, routing=batch.routing), mode, memo)
    keeps_result = not is_linear and (memo.plan.keeps_result if memo.plan else mode == "compiled")
    if shared_bias is not None:
        y = y + shared_bias
    elif keeps_result and y.requires_grad and y.dtype == dtype:
        y = y.clone()  # The backward pass reads y, and the user may change their result in place.
    if y.dtype != dtype:
        y = y.to(dtype)
    return y if x.dim() == 3 else unviewed(y.view(*x.shape[:-2], weight.shape[-2]))


def _folded_first(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    reduce: Fold,
    terms: int,
    wide: torch.dtype | None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The operands of one product that gives the sum or the mean, all `wide` if that is given."""

    def fold(tensor: Tensor, dim: int) -> Tensor:
        # The dtype is explicit because autocast on a GPU would widen a sum to float32.
        return getattr(tensor, reduce)(dim, keepdim=True, dtype=wide or tensor.dtype)

    def kept(tensor: Tensor) -> Tensor:
        return tensor.to(wide) if wide else tensor

    if weight.dim() == 2:
        x, weight = fold(x, -2), kept(weight)
    else:
        x, weight = kept(x), fold(weight, 0).squeeze(0)
    if bias is not None and bias.dim() == 1:
        return x, weight, (kept(bias) * terms if reduce == "sum" else bias).unsqueeze(0)
    return x, weight, None if bias is None else fold(bias, 0)
