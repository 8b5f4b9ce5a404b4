"""Holds back linear layers, and the steps that follow them, until a whole run can go to a kernel.

The model's own code says what a run is: a call that takes the result of the last one extends it,
and any other call ends it. So it does not matter whether that code uses modules or functions.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._fusing import chains
from .._fusing.steps import CALL_READERS
from .._objects.containers import Args, Kwargs
from .._op.description import Steps, Tensors
from .._torch.batching import Level, Placeholder
from .._torch.calls import any_autocast_enabled
from .._torch.names import NO_PLACEHOLDERS

# Its steps, their stacked tensors, and the function with the arguments that follow the input.
_Call: TypeAlias = tuple[Steps, list[Tensor | None], Callable[..., Tensor], Args, Kwargs]


class DeferredRun:
    """The calls that have returned a placeholder. `call_now` makes one that no kernel takes."""

    def __init__(self, level: Level, call_now: Callable[[Any, Args, Kwargs], Any]) -> None:
        self._level, self._call_now = level, call_now
        self._calls: list[_Call] = []
        self.chains: list[tuple[tuple[Steps, ...], Tensors]] = []  # Those that a kernel has run.
        # Each call's result, for as long as the model holds it and nothing has overwritten it.
        self._results: list[weakref.ref[Placeholder] | None] = []

    def defer(self, function: Any, args: Args, kwargs: Kwargs) -> Tensor | None:
        """The result to hand to the model, or None if the call is to be made now."""
        try:
            x: Any = args[0]
            reading = CALL_READERS[function](*args[1:], **kwargs)
        except (TypeError, ValueError, LookupError):  # The arguments are unusual, or wrong.
            return None
        if reading is None:
            return None
        layer, given = reading
        if not layer:
            return x
        is_in_place = kwargs.get("inplace") or function.__name__.endswith("_")
        tensors: list[Tensor | None] = []
        for tensor in given:
            if tensor is not None:
                if not self._level.holds(tensor):
                    return None
                tensor = self._level.stacked(tensor)
            tensors.append(tensor)
        last = self._results[-1] if self._calls else None
        if last is None or last() is not x or self._modes != current_modes():
            is_costly = given[-1] is not None or layer[0].kind == "seeded dropout"
            if is_in_place or not (is_costly and self._start_at(x)):
                return None
        elif is_in_place:
            self._results[-1] = None
        result = x if is_in_place else Placeholder()
        self._calls.append((layer, tensors, function, args[1:], kwargs))
        self._results.append(weakref.ref(result))
        return result

    def _start_at(self, x: object) -> bool:
        self.finish()
        if NO_PLACEHOLDERS or not isinstance(x, Tensor):
            return False
        if chains.obstacle(self._level.unwrapped(x)[0]):
            return False
        self._x, self._modes = x, current_modes()
        return True

    def finish(self) -> None:
        """Give a value to each placeholder that the model still holds."""
        if not self._calls:
            return
        calls, results, x, start = self._calls, self._results, self._x, 0
        self._calls, self._results = [], []
        del self._x
        with in_modes(self._modes):
            for end, reference in enumerate(results, 1):
                if reference is not None and (placeholder := reference()) is not None:
                    placeholder.become(self._result_of(calls[start:end], x))
                    x, start = placeholder, end

    def _result_of(self, calls: list[_Call], x: Tensor) -> Tensor:
        level, given = self._level, x
        while calls:
            layers = tuple([call[0] for call in calls])
            tensors = tuple([tensor for call in calls for tensor in call[1]])
            count, y = level.outside(self._as_a_chain, layers, x, tensors)
            if y is not None:
                self.chains.append((layers, tensors))
            for call in calls[:count] if y is None else ():
                x = self._alone(call, x)
            x, calls = x if y is None else level.batched(y), calls[count:]
        return x.clone() if x is given else x  # Dropout returns an empty input as it is.

    def _alone(self, call: _Call, x: Tensor) -> Tensor:
        """A dropout draws the mask that it would draw in a chain, for a checkpoint to repeat."""
        (step, *_), _, function, args, kwargs = call
        if step.kind == "seeded dropout":
            level, stacked = self._level, self._level.stacked(x)
            factors = level.outside(chains.dropout_factors, stacked, step.number)
            if factors is not None:
                return self._call_now(torch.mul, (x, level.batched(factors)), {})
        return self._call_now(function, (x, *args), kwargs)

    def _as_a_chain(
        self, layers: tuple[Steps, ...], x: Tensor, tensors: Tensors
    ) -> tuple[int, Tensor | None]:
        return chains.run_first(layers, self._level.stacked(x), tensors)


_DEVICES = "cpu", "cuda"  # No run starts on any other.
# Inference mode, gradient mode, and the dtype of autocast on each device where it is on.
_Modes: TypeAlias = tuple[bool, bool, tuple[tuple[str, torch.dtype], ...]]


def current_modes() -> _Modes:
    casting = filter(torch.is_autocast_enabled, _DEVICES) if any_autocast_enabled() else ()
    dtypes = tuple([(device, torch.get_autocast_dtype(device)) for device in casting])
    return torch.is_inference_mode_enabled(), torch.is_grad_enabled(), dtypes


def in_modes(modes: _Modes) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if modes == current_modes() else _restored(modes)


@contextlib.contextmanager
def _restored(modes: _Modes) -> Iterator[None]:
    is_inference, needs_gradients, dtypes = *modes[:2], dict(modes[2])
    with (
        torch.inference_mode(is_inference),
        torch.set_grad_enabled(needs_gradients),
        torch.autocast("cpu", dtypes.get("cpu"), enabled="cpu" in dtypes),
        torch.autocast("cuda", dtypes.get("cuda"), enabled="cuda" in dtypes),
    ):
        yield
