"""A faster `forward` for the piecewise-linear embeddings of numerical features, as in TabM.

The original spreads each value over its feature's bins, clamps and joins those in three tensors of
that size, and multiplies. As one chain, the bins exist only for a few rows at a time.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._backends.run import run
from .._backends.selection import is_sure_of_the_cpu_kernel
from .._fusing import chains, costs
from .._op import second_order
from .._op.context import note
from .._op.description import Members, Step
from .._other_packages.matching import UNACCELERATED, match_of
from .._other_packages.table import LINEAR_EMBEDDINGS, PIECEWISE_ENCODING, KnownClass
from .._torch.calls import any_autocast_enabled, mode_of
from .._torch.hooks import bare_state
from .._torch.modules import attributes, stand_in
from .readers import read

_OTHER_PARTS = "one of its parts has a hook, or is not as linstack knows it"
_OTHER_INPUT = "linstack runs it only on a contiguous float32 matrix on a CPU, without autocast"
_RAMP, _PRODUCT, _BIAS = (
    Step(kind, members=Members("stacked")) for kind in ("ramp", "transposed product", "shift")
)
_OF_THE_PRODUCT = [_PRODUCT.kind], [_PRODUCT.kind, _BIAS.kind]


def piecewise_linear(module: Any, x: Tensor) -> Tensor | str:
    if is_dynamo_compiling():
        return "the compiler fuses it"
    encoding, linear, direct = attributes(module, "impl", "linear", "linear0")
    reading = read(linear)
    if reading is None or [step.kind for step in reading[0]] not in _OF_THE_PRODUCT:
        return _OTHER_PARTS
    tensors: tuple[Any, ...] = reading[1]
    if not costs.embedding_pays(x, tensors[0]):
        note(None, costs.TORCH_IS_AS_FAST)
        original = functools.partial(getattr(linear, UNACCELERATED).forward, linear)
        return stand_in(module, getattr(module, UNACCELERATED), {"linear": original}).forward(x)
    if reason := _obstacle(module, x, encoding, direct):
        return reason
    joins = direct is not None and module.activation is None and _can_join(direct, *tensors)
    if joins:
        tensors = torch.cat([tensors[0], direct.weight[:, None]], 1), direct.bias
    if (y := _as_a_chain(x, (_ramps(encoding, joins), *tensors))) is None:
        return _OTHER_PARTS
    second_order.follow(y, module)
    if joins:
        return y.contiguous()  # The original's sum lies as the linear embedding does.
    y = y if module.activation is None else module.activation(y)
    return y if direct is None else direct(x) + y


def _obstacle(module: nn.Module, x: Tensor, encoding: Any, direct: Any) -> str | None:
    if not _is_known_as(encoding, PIECEWISE_ENCODING):
        return _OTHER_PARTS
    if x.dtype is not torch.float32 or any_autocast_enabled() or x.dim() != 2:
        return _OTHER_INPUT
    if not (x.is_contiguous() and is_sure_of_the_cpu_kernel(mode_of(x), x)):
        return _OTHER_INPUT
    # Versions of torch differ on the slope of a clamp at its bound, where many values lie.
    clamped = x, encoding.weight, encoding.bias
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in clamped):
        return "its input or its bins need a gradient"
    if direct is not None and not _is_known_as(direct, LINEAR_EMBEDDINGS):
        return _OTHER_PARTS
    return second_order.REASON if second_order.is_expected(module, x) else None


def _is_known_as(module: nn.Module, row: KnownClass) -> bool:
    match = match_of(module)
    is_known = match is not None and match.row is row and match.obstacle is None
    return is_known and bare_state(module) is not None


def _can_join(direct: Any, weight: Tensor, bias: Tensor | None = None) -> bool:
    expected = weight.shape[::2], weight.dtype, weight.device
    parts = direct.weight, direct.bias
    return bias is None and all((t.shape, t.dtype, t.device) == expected for t in parts)


def _ramps(encoding: Any, has_a_line: bool) -> Tensor:
    """A linear embedding is one more bin, which takes x as it is."""
    slopes, offsets, is_single = attributes(encoding, "weight", "bias", "single_bin_mask")
    features, bins = slopes.shape
    ramps = slopes.new_empty(features, 4, bins + has_a_line)
    ramps[:] = slopes.new_tensor([1, 0, -math.inf, math.inf])[:, None]
    ramps[:, 0, :bins], ramps[:, 1, :bins] = slopes, offsets
    # The first bin is open below, and the last above. A feature's only bin is the last.
    ramps[:, 2, 1:bins], ramps[:, 3, : bins - 1] = 0, 1
    if is_single is not None:
        ramps[:, 2, bins - 1].masked_fill_(is_single, -math.inf)
    return ramps


def _as_a_chain(x: Tensor, tensors: tuple[Tensor, ...]) -> Tensor | None:
    if mode_of(*tensors) != "eager":
        return None
    # The backward pass reads x, which the original may allow to change.
    spread = x.clone()[..., None].expand(-1, -1, tensors[0].shape[-1])
    layers = (_RAMP,), (_PRODUCT, _BIAS)[: len(tensors) - 1]
    count, call = chains.describe_first("eager", spread, tensors, layers, torch.is_grad_enabled())
    return None if call is None or count < len(layers) else run(call, spread, tensors)
