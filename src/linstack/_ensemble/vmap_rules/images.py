"""The rules for layers on images. `rules.py` says what a rule is.

On a CPU, convolutions with groups and pooling are much faster with the channels last. But in that
format torch crashes on a strided 1x1 kernel, and gives wrong gradients where a size of 1 makes the
format of a tensor ambiguous. So each convolution chooses its format anew, by its own shapes.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..._torch.batching import Level


def _side_by_side(level: Level, images: Tensor) -> Tensor:
    """As one batch, with the members' channels in a row."""
    return level.stacked(images).transpose(0, 1).flatten(1, 2)


def _apart(level: Level, images: Tensor) -> Tensor:
    return level.batched(images.unflatten(1, (level.members, -1)), 1)


def _is_unambiguous(images: Tensor) -> bool:
    rows, _, height, width = images.shape
    return min(rows, height, width) > 1


def _channels_first(tensor: Tensor) -> Tensor:
    """Unlike `contiguous`, this also sets the strides of the dimensions of size 1."""
    return tensor.contiguous().view(-1).view(tensor.shape)


def _is_for_our_rule(level: Level, input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    has_members = level.holds(weight) or (level.holds(input) and not level.holds(bias))
    return has_members and input.is_cpu and input.dim() == weight.dim() == 4 and input.numel() > 0


def _with_one_weight(function: Any, level: Level, input: Tensor, *arguments: Any) -> Tensor:
    y = function(_channels_first(level.stacked(input)).flatten(0, 1), *arguments)
    return level.batched(y.unflatten(0, (level.members, -1)))


def conv2d(
    level: Level,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor | None:
    if not _is_for_our_rule(level, input, weight, bias):
        return None
    geometry = stride, padding, dilation
    if not level.holds(weight):
        return _with_one_weight(F.conv2d, level, input, weight, bias, *geometry, groups)
    x, weights = input, level.stacked(weight).flatten(0, 1)
    if level.holds(input) or groups > 1:
        x, groups = _side_by_side(level, input), groups * level.members
    is_strided = set(stride if isinstance(stride, Sequence) else [stride]) != {1}
    if _is_unambiguous(x) and not (is_strided and weight.shape[2:] == (1, 1)):
        # Unlike `contiguous`, this sets the stride of a single channel, by which torch decides.
        weights = weights.to(memory_format=torch.channels_last)
    else:
        x, weights = _channels_first(x), _channels_first(weights)
    bias = bias if bias is None else level.stacked(bias).flatten()
    y = F.conv2d(x, weights, bias, *geometry, groups)
    return _apart(level, y if _is_unambiguous(y) and len(weight) > 1 else _channels_first(y))


def conv_transpose2d(
    level: Level,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Tensor | None:
    """This only keeps an earlier convolution's format away from it."""
    if not _is_for_our_rule(level, input, weight, bias):
        return None
    geometry = stride, padding, output_padding
    if not level.holds(weight):
        shared = weight, bias, *geometry, groups, dilation
        return _with_one_weight(F.conv_transpose2d, level, input, *shared)
    x, weights = map(_channels_first, (_side_by_side(level, input), level.stacked(weight)))
    bias = bias if bias is None else level.stacked(bias).flatten()
    rest = bias, *geometry, groups * level.members, dilation
    return _apart(level, F.conv_transpose2d(x, weights.flatten(0, 1), *rest))


def pooling(function: Any, level: Level, input: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
    if not (level.holds(input) and input.dim() == 4 and input.stride(1) == 1):
        return None
    y = function(_side_by_side(level, input), *args, **kwargs)
    return _apart(level, y if _is_unambiguous(y) else _channels_first(y))


def batch_norm(level: Level, input: Tensor, *statistics: Any, **options: Any) -> Tensor | None:
    """One call of torch's kernel. vmap takes three, and fails on an input of lower precision."""
    vectors = *statistics, options["weight"], options["bias"]
    if (
        input.dim() < 2
        or not input.numel()
        or not all(t is None or level.holds(t) for t in vectors)
    ):
        return None
    mean, variance, weight, bias = (t if t is None else level.stacked(t) for t in vectors)
    options |= {"weight": weight if weight is None else weight.flatten()}
    options |= {"bias": bias if bias is None else bias.flatten()}
    running: Any = (t if t is None else t.view(-1) for t in (mean, variance))
    x = _side_by_side(level, input)
    x = _channels_first(x) if 1 in x.shape else x
    return _apart(level, F.batch_norm(x, *running, **options))


def group_norm(
    level: Level, input: Tensor, groups: int, weight: Any, bias: Any, eps: float
) -> Tensor | None:
    """vmap has no rule for the channels last."""
    if not (level.holds(input) and input.dim() > 1 and input.numel()):
        return None
    x, groups = _side_by_side(level, input), groups * level.members
    weight, bias = (t if t is None else level.stacked(t).flatten() for t in (weight, bias))
    # In that format, torch's backward pass can crash unless the input needs a gradient.
    is_safe = x.dtype is torch.float32 and (x.requires_grad or not torch.is_grad_enabled())
    if is_safe and x.dim() == 4 and x.stride(1) == 1 and _is_unambiguous(x) and input.shape[1] > 1:
        # Its kernel sums squares, and would lose digits to a large mean. So each group is moved to
        # one of its own values, which changes no result.
        middle = x.detach()[:, :, x.shape[2] // 2, x.shape[3] // 2].unflatten(1, (groups, -1))
        x = x - middle[..., :1].expand_as(middle).flatten(1)[..., None, None]
        x = x.contiguous(memory_format=torch.channels_last)
    else:
        x = _channels_first(x)
    return _apart(level, level.outside(F.group_norm, x, groups, weight, bias, eps))
