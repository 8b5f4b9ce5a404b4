"""Picks the parameters that an index names.

On an accelerator, an index that many rows share picks them once, as a user would. Routing those
rows one by one would copy a weight for each.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._backends.aten import by_hand, product
from .._core.selection import forced
from .._torch.calls import Mode, any_autocast_enabled, surely, unviewed
from . import checks, indices, rows
from .casts import autocast
from .indices import IndexLike

Fold = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def of_outputs(
    weight: Tensor, bias: Tensor | None, index: IndexLike, mode: Mode
) -> tuple[Tensor, Tensor | None]:
    name, size, picks = "output_subset", weight.shape[-2], not weight.is_cpu and _may_pick(mode)
    find = _key if picks and not isinstance(index, int) else indices.positions
    key: Any = find(name, index, size, weight.device, mode)
    if isinstance(key, Tensor) and key.dim() != 1:
        raise NotImplementedError(
            f"expected output_subset to have one dimension, got shape {tuple(key.shape)}"
        )
    if not picks:
        bias = None if bias is None else bias.index_select(-1, key)
        if weight.is_cpu and surely(weight.stride(-2) < weight.stride(-1)):
            # A transposed weight, and so its gradient, keeps its order in memory. Along the last
            # dimension, `gather` is several times faster than `index_select`.
            return weight.mT.gather(-1, key.long().expand(*weight.mT.shape[:-1], -1)).mT, bias
        return weight.index_select(-2, key), bias
    key = _to_keep(key)
    return weight[..., key, :], None if bias is None else bias[..., key]


def of_members(
    x: Tensor, member: IndexLike, member_dim: int, mode: Mode, *vectors: Any
) -> list[Any] | None:
    """r, s and the bias with a row for each entry of `member`, or None to route the rows."""
    if not (_may_pick(mode) and surely(x.shape[0] > 0)):
        return None
    if member_dim or type(member) is not int:
        member = rows.checked_member(x, member, member_dim)
    key = _to_keep(_key("member", member, len(vectors[0]), x.device, mode))
    return [t if t is None else t[key] for t in vectors]


def result_of_stacks(
    x: Tensor, weight: Tensor, bias: Tensor | None, index: IndexLike, fold: Fold | None, mode: Mode
) -> Tensor | None:
    """The whole call's result, or None to route the rows."""
    # In 16 bits, torch's products on a CPU are so fast that sorting would be most of the time.
    if x.is_cpu and not (mode == "eager" and (any_autocast_enabled() or x.element_size() == 2)):
        return None
    is_for_each_row = type(index) is Tensor and index.shape == x.shape[:-1]
    if is_for_each_row or weight.dim() != 3 or not _may_pick(mode):
        return None
    key = _key("stack_subset", index, len(weight), weight.device, mode)
    if isinstance(key, Tensor):
        shape = tuple(key.shape)
    else:
        shape = (len(range(len(weight))[key]),) if isinstance(index, slice) else ()
    checks.check_routed_rows(x, shape)
    pairs = itertools.zip_longest(reversed(x.shape[:-1]), reversed(shape), fillvalue=1)
    leading = [own if surely(picks == 1) else picks for own, picks in pairs][::-1]
    count, all_rows = math.prod(list(shape)), math.prod(leading)
    gathered = count * weight.shape[1] * weight.shape[2] * weight.element_size()
    is_small = surely(count <= len(weight)) or surely(gathered <= by_hand.MOST_GATHERED_BYTES)
    if not (is_small and surely(count > 0) and surely(count < all_rows)):
        return None
    # The index must change along the last dimension of the rows alone, or along the first alone.
    is_last = bool(shape) and surely(shape[-1] == count) and surely(leading[-1] == count)
    is_first = surely(count == 1) or (len(shape) == len(leading) and surely(shape[0] == count))
    if not (is_last or (is_first and fold is None)):
        return None

    key = _to_keep(key)
    weight, bias = weight[key], bias if bias is None or bias.dim() == 1 else bias[key]
    if fold is not None:
        return fold(x.expand(*leading[:-1], *x.shape[-2:]), weight, bias)
    x, weight, bias = autocast(x).expand(*leading, -1), autocast(weight), autocast(bias)
    checks.check_like_weight(weight, x, bias)
    others = all_rows // count
    if is_last:
        y = by_hand.side_by_side(x.reshape(others, count, x.shape[-1]), weight, bias)
    else:
        y = product.batched(x.reshape(count, others, x.shape[-1]), weight, bias)
    return unviewed(y.view(*leading, weight.shape[1]))


def _may_pick(mode: Mode) -> bool:
    """Triton's kernels copy nothing for a routed row, and the reference is to stay literal."""
    return mode != "plain" and forced.name in ("auto", "aten")


def _key(
    name: str, index: IndexLike, size: int, device: torch.device, mode: Mode
) -> Tensor | slice:
    """What to put in square brackets. A slice needs no launch, and no copy from the host."""
    if isinstance(index, slice) and range(size)[index].step > 0:
        return index
    if type(index) is int and -size <= index < size:
        return slice(index % size, index % size + 1)
    return indices.maybe_raw_positions(name, index, size, device, mode)


def _to_keep(key: Tensor | slice) -> Tensor | slice:
    """Autograd keeps a tensor that indexes, and the user may change theirs before it is used."""
    if isinstance(key, slice):
        return key
    return key.reshape(-1).clone() if torch.is_grad_enabled() else key.reshape(-1)
