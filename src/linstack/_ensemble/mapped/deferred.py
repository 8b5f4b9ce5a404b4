"""Holds back linear layers, and the steps that follow them, until a whole run can go to a kernel.

The model's own code says what a run is: a call that takes the result of the last one extends it,
and any other call ends it. So it does not matter whether that code uses modules or functions.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ..._core import chains
from ..._op.chain import Kind, Layer, Members, Step
from ..._torch.batching import Level, Placeholder
from ..._torch.calls import any_autocast_enabled
from ..containers import Args, Kwargs

_MEMBERS = Members(0)
_SCALE, _SHIFT = Step("scale", members=_MEMBERS), Step("shift", members=_MEMBERS)
_PRODUCT = Step("product", members=_MEMBERS)


class _Reading(NamedTuple):
    layer: Layer
    tensors: tuple[Tensor | None, ...] = (None,)
    may_start_a_run: bool = False
    is_in_place: bool = False


class _Call(NamedTuple):
    layer: Layer
    tensors: tuple[Tensor | None, ...]  # These have the members along dim 0.
    function: Callable[..., Tensor]
    other_args: Args
    kwargs: Kwargs


def _linear(weight: Tensor, bias: Tensor | None = None) -> _Reading:
    if bias is None:
        return _Reading((_PRODUCT,), (weight,), may_start_a_run=True)
    return _Reading((_PRODUCT, _SHIFT), (weight, bias), may_start_a_run=True)


def _layer_norm(shape: Any, weight: Tensor | None, bias: Tensor | None, eps: float) -> _Reading:
    (width,) = shape
    given = [(step, t) for step, t in ((_SCALE, weight), (_SHIFT, bias)) if t is not None]
    steps = Step("norm", float(eps), None, width), *(step for step, _ in given)
    return _Reading(steps, (None, *(t for _, t in given)), may_start_a_run=bool(given))


def _dropout(p: float, training: bool, inplace: bool) -> _Reading | None:
    if not 0 <= p < 1:
        return None
    layer = (Step("seeded dropout", float(p)),) if training and p else ()
    return _Reading(layer, may_start_a_run=True, is_in_place=inplace)


def _activation(kind: Kind, number: float = 0.0, inplace: bool = False) -> _Reading:
    return _Reading((Step(kind, float(number)),), is_in_place=inplace)


_GELUS: dict[str, Kind] = {"none": "gelu", "tanh": "tanh gelu"}
# Each reader takes the arguments that follow the input.
READERS: dict[object, Callable[..., _Reading | None]] = {
    F.linear: _linear,
    F.layer_norm: _layer_norm,
    F.dropout: _dropout,
    F.relu: lambda inplace: _activation("relu", inplace=inplace),
    F.silu: lambda inplace: _activation("silu", inplace=inplace),
    F.mish: lambda inplace: _activation("mish", inplace=inplace),
    F.elu: lambda alpha, inplace: _activation("elu", alpha, inplace),
    F.leaky_relu: lambda negative_slope, inplace: _activation(
        "leaky relu", negative_slope, inplace
    ),
    F.gelu: lambda approximate="none": _activation(_GELUS[approximate]),
    **dict.fromkeys([torch.relu, Tensor.relu], lambda: _activation("relu")),
    **dict.fromkeys([torch.relu_, Tensor.relu_], lambda: _activation("relu", inplace=True)),
    **dict.fromkeys([torch.tanh, Tensor.tanh], lambda: _activation("tanh")),
}


class DeferredRun:
    """The calls that have returned a placeholder. `call_now` makes one that no kernel takes."""

    def __init__(self, level: Level, call_now: Callable[[Any, Args, Kwargs], Any]) -> None:
        self._level, self._call_now = level, call_now
        self.calls: list[_Call] = []
        # Each call's result, for as long as the model holds it and nothing has overwritten it.
        self._results: list[weakref.ref[Placeholder] | None] = []

    def defer(self, function: Any, args: Args, kwargs: Kwargs) -> Tensor | None:
        """The result to hand to the model, or None if the call is to be made now."""
        try:
            x: Any = args[0]
            reading = READERS[function](*args[1:], **kwargs)
        except (TypeError, ValueError, LookupError):  # The arguments are unusual, or wrong.
            return None
        level = self._level
        if reading is None or not all(t is None or level.holds(t) for t in reading.tensors):
            return None
        if not reading.layer:
            return x
        last = self._results[-1] if self.calls else None
        if last is None or last() is not x or self._modes != _modes():
            if not (reading.may_start_a_run and not reading.is_in_place and self._start_at(x)):
                return None
        elif reading.is_in_place:
            self._results[-1] = None
        result = x if reading.is_in_place else Placeholder()
        tensors = tuple([t if t is None else level.stacked(t) for t in reading.tensors])
        self.calls.append(_Call(reading.layer, tensors, function, args[1:], kwargs))
        self._results.append(weakref.ref(result))
        return result

    def _start_at(self, x: object) -> bool:
        self.finish()
        if not isinstance(x, Tensor) or chains.obstacle(self._level.unwrapped(x)[0]):
            return False
        self._x, self._modes = x, _modes()
        return True

    def finish(self) -> None:
        """Give a value to each placeholder that the model still holds."""
        if not self.calls:
            return
        calls, results, x, start = self.calls, self._results, self._x, 0
        self.calls, self._results = [], []
        del self._x
        with contextlib.nullcontext() if self._modes == _modes() else _restored(self._modes):
            for end, reference in enumerate(results, 1):
                if reference is not None and (placeholder := reference()) is not None:
                    placeholder.become(self._result_of(calls[start:end], x))
                    x, start = placeholder, end

    def _result_of(self, calls: list[_Call], x: Tensor) -> Tensor:
        level, given = self._level, x
        while calls:
            layers = tuple([call.layer for call in calls])
            tensors = tuple([tensor for call in calls for tensor in call.tensors])
            count, y = level.outside(chains.run_first, layers, level.stacked(x), tensors)
            for call in calls[:count] if y is None else ():
                x = self._call_now(call.function, (x, *call.other_args), call.kwargs)
            x, calls = x if y is None else level.batched(y), calls[count:]
        return x.clone() if x is given else x  # Dropout returns an empty input as it is.


def _modes() -> tuple[bool, bool, bool]:
    return torch.is_inference_mode_enabled(), torch.is_grad_enabled(), any_autocast_enabled()


@contextlib.contextmanager
def _restored(modes: tuple[bool, bool, bool]) -> Iterator[None]:
    """No run starts under autocast."""
    with (
        torch.inference_mode(modes[0]),
        torch.set_grad_enabled(modes[1]),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
    ):
        yield
