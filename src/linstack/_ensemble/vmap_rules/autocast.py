"""Makes the casts of autocast for a vectorised call.

vmap takes a function such as `cross_entropy` apart before autocast sees it, and the loss would then
be computed in half precision. Torch has no function that lists the casts, so we try each call once.
"""

import contextlib
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from ..._objects.containers import Args, Arguments, Kwargs, map_tensors, tensors_in
from ..._objects.generators import Generators
from ..._op.memo import bounded
from ..._torch.batching import Level

_OPERATORS = "add sub mul div truediv floordiv mod pow and or xor lshift rshift matmul"
_WRITING_METHODS = {"__setitem__", *(f"__i{name}__" for name in _OPERATORS.split())}
# The list is empty until a call of that kind has been tried.
_answer_for: Callable[[Hashable], list[torch.dtype | None]] = bounded(lambda key: [])


def cast_as_autocast_would(level: Level, function: Any, args: Args, kwargs: Kwargs) -> Arguments:
    name = getattr(function, "__name__", "")
    is_in_place = name.endswith("_") and not name.endswith("__")
    if is_in_place or name in _WRITING_METHODS or kwargs.get("inplace") or "out" in kwargs:
        return args, kwargs
    floats = [t for t in tensors_in((args, kwargs)) if t.is_floating_point()]
    # A scalar may be on the CPU, wherever the other tensors are.
    device = max(floats, key=Tensor.dim).device.type if floats else "meta"
    if device == "meta" or not torch.is_autocast_enabled(device):
        return args, kwargs
    named = [value for value in (*args, *kwargs.values()) if isinstance(value, (torch.dtype, str))]
    kinds = [(t.dtype, t.dim()) for t in floats]
    answer = _answer_for((function, device, torch.get_autocast_dtype(device), *named, *kinds))
    if not answer:
        answer.append(level.outside(_dtype_of_autocast, level, device, function, (args, kwargs)))
    if (dtype := answer[0]) is None:
        return args, kwargs
    castable = torch.float32, torch.bfloat16, torch.float16
    return map_tensors(lambda t: t.to(dtype) if t.dtype in castable else t, (args, kwargs))


def _dtype_of_autocast(
    level: Level, device: str, function: Any, arguments: Arguments
) -> torch.dtype | None:
    """That of the first member's result, if autocast changes it."""
    args, kwargs = map_tensors(lambda t: level.stacked(t)[0].detach().clone(), arguments)

    def dtype() -> torch.dtype | None:
        results: list[Tensor] = tensors_in(function(*args, **kwargs))
        return next((y.dtype for y in results if y.is_floating_point()), None)

    generators, without = Generators(t.device for t in tensors_in((args, kwargs))), None
    with_autocast = dtype()
    # Without autocast, the dtypes of the arguments may not fit together.
    with contextlib.suppress(RuntimeError), torch.autocast(device, enabled=False):
        without = dtype()
    if generators.have_moved():
        generators.restore()
    return with_autocast if with_autocast != without else None
