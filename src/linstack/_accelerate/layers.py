"""Faster `forward` methods for other packages' layers.

Each handles the calls on which linstack and the original agree. For any other it returns the
reason, and the original runs, with its own results and errors. So it does where linstack would only
launch the same operators after more Python.
"""

from typing import Any

import torch
from torch import Tensor, nn

from .._arguments import subsets
from .._arguments.calls import check_and_describe_rank_one
from .._arguments.routes import routes_to_stacks
from .._arguments.stacked import check_and_describe_stacked
from .._backends.selection import runs_plain_torch
from .._torch.calls import any_autocast_enabled, autocast_dtype, mode_of
from .._torch.hooks import bare_weight
from .._torch.modules import attributes
from ..functional import stacked_linear

_NO_FASTER = (
    "on this device it would only launch the same operators. On an NVIDIA GPU, "
    'use_backend("triton") asks for its kernels'
)
_OTHER_SHAPE = "the input does not have one row for each of the layer's stacks or members"
_OTHER_INDEX = "the index is not a tensor of integers, or a 1-D mask"


def is_plain_index(index: object, any_rank: bool = False) -> bool:
    if not isinstance(index, Tensor):
        return index is None
    if index.dtype in (torch.int64, torch.int32):
        return any_rank or index.dim() == 1
    return index.dtype == torch.bool and index.dim() == 1


def dtype_after(x: Tensor, *vectors: Tensor | None) -> torch.dtype | None:
    """Under autocast, that of a product with x once these have been added or multiplied in."""
    dtype = autocast_dtype(x) if any_autocast_enabled() else None
    for vector in vectors if dtype else ():
        dtype = dtype if vector is None else torch.promote_types(dtype, vector.dtype)  # type: ignore[arg-type]
    return dtype


def stacked_in(
    dtype: torch.dtype | None,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    output_subset: Tensor | None = None,
    stack_subset: Tensor | None = None,
    reduce: str | None = None,
    keeps_terms: bool = False,
) -> Tensor:
    """`stacked_linear`, with the dtype that the original's result has under autocast."""
    mode, routes, picks = mode_of(x, weight, bias), None, None
    if output_subset is not None:
        weight, bias = subsets.of_outputs(weight, bias, output_subset, mode)
    if stack_subset is not None:
        routes = routes_to_stacks(stack_subset, weight.shape[0], mode, x)
        picks = routes.shape
    call = check_and_describe_stacked(
        mode, x, (weight, bias), picks, reduce, False, dtype, keeps_terms
    )
    return call.run(x, weight, bias, routes)


def _rank_one_in(
    dtype: torch.dtype | None,
    x: Tensor,
    weight: Tensor,
    r: Tensor,
    s: Tensor,
    bias: Tensor | None,
    member_dim: int,
) -> Tensor:
    """The same for `batch_linear`."""
    mode = mode_of(x, weight, r, s, bias)
    call = check_and_describe_rank_one(mode, x, (r, weight, s, bias), member_dim, None, dtype)
    return call.run(x, weight, bias, None, r, s)


def stacks(
    layer: Any, x: Tensor, output_subset: Tensor | None = None, stack_subset: Tensor | None = None
) -> Tensor | str:
    if not (is_plain_index(output_subset) and is_plain_index(stack_subset, any_rank=True)):
        return _OTHER_INDEX
    weight, bias = attributes(layer, "weight", "bias")
    if weight.dim() != 3 or (stack_subset is None and x.shape[-2:-1] != weight.shape[:1]):
        return _OTHER_SHAPE
    if stack_subset is None and runs_plain_torch(x):
        return _NO_FASTER
    return stacked_in(dtype_after(x, bias), x, weight, bias, output_subset, stack_subset)


def transposed_stacks(layer: Any, x: Tensor, output_subset: Tensor | None = None) -> Tensor | str:
    if not is_plain_index(output_subset):
        return _OTHER_INDEX
    weight, bias = attributes(layer, "weight", "bias")
    if x.dim() != 3 or weight.dim() != 3 or x.shape[1] != weight.shape[0]:
        return _OTHER_SHAPE
    if runs_plain_torch(x):
        return _NO_FASTER
    return stacked_in(dtype_after(x, bias), x, weight.mT, bias, output_subset)


def transposed_stacks_by_broadcasting(layer: Any, x: Tensor) -> Tensor | str:
    """The original has no matrix product, so autocast does not touch it."""
    if dtype_after(x) is None:
        return transposed_stacks(layer, x)
    with torch.autocast(x.device.type, enabled=False):
        return transposed_stacks(layer, x)


def packed(layer: Any, inputs: Tensor) -> Tensor | str:
    """The stacks lie end to end along the features. A last layer moves its members into dim 0."""
    (weight, bias), members = attributes(layer, "weight", "bias"), layer.num_estimators
    if layer.implementation not in ("einsum", "full", "conv1d") or weight.dim() != 3:
        return 'its weight is sparse; build it with implementation="einsum"'
    groups, outputs, width = weight.shape
    if (
        groups != layer.groups
        or inputs.dim() < 1 + layer.last
        or inputs.shape[-1] != groups * width
    ):
        return _OTHER_SHAPE
    if runs_plain_torch(inputs):
        return _NO_FASTER
    bias = bias if bias is None else bias.reshape(groups, outputs)
    y = stacked_linear(inputs.unflatten(-1, (groups, width)), weight, bias)
    if not layer.last:
        return y.flatten(-2)
    by_member = y if groups == members else y.flatten(-2).unflatten(-1, (members, -1))
    return by_member.movedim(-2, 0).flatten(0, 1)


def rank_one_in_blocks(layer: Any, inputs: Tensor) -> Tensor | str:
    linear, r, s, bias = attributes(layer, "linear", "r_group", "s_group", "bias")
    if (weight := bare_weight(linear, nn.Linear)) is None:
        return "its `linear` has a hook or a bias, or is no plain nn.Linear"
    if inputs.dim() != 2 or not len(inputs) >= layer.num_estimators == len(r):
        return "the input is no matrix with at least one row for each member"
    return _rank_one_in(dtype_after(inputs, s, bias), inputs, weight, r, s, bias, member_dim=0)


def rank_one_along_dim_1(layer: Any, x: Tensor) -> Tensor | str:
    weight, r, s, bias = attributes(layer, "weight", "r", "s", "bias")
    if x.dim() != 3:
        return _OTHER_SHAPE
    if runs_plain_torch(x):
        return _NO_FASTER
    dtype = dtype_after(x, s, bias)
    # The older TabM may leave out a scale, and share the bias.
    members = next((len(t) for t in (r, s, bias) if t is not None and t.dim() == 2), x.shape[1])
    r = weight.new_ones(members, weight.shape[1]) if r is None else r
    s = weight.new_ones(members, weight.shape[0]) if s is None else s
    bias = bias.expand(members, -1) if bias is not None and bias.dim() == 1 else bias
    return _rank_one_in(dtype, x, weight, r, s, bias, member_dim=-2)
