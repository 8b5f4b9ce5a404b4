"""Checks and describes a call of a stacked layer."""

from typing import Any

import torch
from torch import Tensor

from .._backends.selection import is_sure_of_the_cpu_kernel
from .._op.memo import remembered
from .._torch.calls import Mode
from . import checks, rows
from .calls import Description, layer_call
from .reductions import describe_reduction
from .subsets import PickedStacks


@remembered
def check_and_describe_stacked(
    mode: Mode,
    x: Tensor,
    parameters: Any,
    picks: rows.Shape | None,
    reduce: Any,
    ignores: bool = False,
    result_dtype: torch.dtype | None = None,
    keeps_terms: bool = False,
) -> Description:
    """`parameters` are the weight and the bias, and `picks` is the shape of the index, if any.

    `result_dtype` is for another package's layer, whose result under autocast is wider than ours.
    """
    weight, bias = parameters
    stacks = checks.check_stacked(x, weight, bias, picks is not None)
    is_on_the_kernel = is_sure_of_the_cpu_kernel(mode, x, weight, bias) and 0 not in (picks or ())
    if picks is not None and not is_on_the_kernel:
        picked = PickedStacks.if_faster(mode, x, weight, bias, picks, reduce, result_dtype)
        if picked is not None:
            return picked
    if reduce is not None:
        return describe_reduction(
            mode, x, parameters, stacks, picks, ignores, reduce, result_dtype, keeps_terms
        )
    if picks is not None:
        found = rows.by_index(x, stacks, picks, mode, ignores, may_span=is_on_the_kernel)
    else:
        found = rows.by_stack(x, stacks) if stacks else rows.in_blocks(x, 1)
    return layer_call(mode, x, (None, weight, None, bias), found, is_on_the_kernel, result_dtype)
