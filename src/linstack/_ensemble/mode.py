"""Sees each call of torch that a template makes under vmap, and sends it the fastest safe way."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from .._fusing.steps import CALL_READERS
from .._objects.containers import Args, Kwargs
from .._op.description import Steps
from .._torch.batching import Level, version
from .._torch.calls import any_autocast_enabled
from .._torch.checkpoints import saved_tensors_hooks
from .deferred import DeferredRun, current_modes, in_modes
from .refusal import NotVectorisable
from .request import Request
from .slots import Slot
from .template import Differing
from .vmap_rules.autocast import cast_as_autocast_would
from .vmap_rules.table import RULES

# A tree of the calls that may come next. Each way through it ends with the key None.
Trace: TypeAlias = dict[Hashable, "Trace"]

_RESHAPES: dict[object, Any] = {Tensor.view: Tensor.reshape, Tensor.view_as: Tensor.reshape_as}
_RESHAPES |= {f: f for f in (Tensor.reshape, torch.reshape, Tensor.flatten, torch.flatten)}
_RESHAPES |= {f: f for f in (Tensor.reshape_as, Tensor.contiguous)}
_MOVE_CHANNELS = F.conv2d, F.conv_transpose2d, F.batch_norm, F.group_norm
# Most calls of a model only ask about a tensor.
_QUESTIONS: set[object] = {Tensor.dim, Tensor.size, Tensor.is_floating_point}
_QUESTIONS |= {getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "is_nested")}


class Vectorising(TorchFunctionMode):
    """It serves one call. That ends as soon as it leaves the `trace`, if there is one."""

    def __init__(self, level: Level, gather: Callable[[Slot], Tensor], trace: Trace | None) -> None:
        super().__init__()
        self._level, self._gather, self._trace = level, gather, trace
        self._run = DeferredRun(level, self._call_now)
        self._modes, self._hooks = current_modes(), saved_tensors_hooks()
        self._gathered: dict[int, Tensor] = {}
        self._has_moved_channels = False
        self._copied: list[tuple[Tensor, int]] = []
        self._chains = self._run.chains
        self._has_failed = self._made_other_calls = False

    def run(self, request: Request, model: nn.Module) -> object:
        self._numbers = request.numbers()
        try:
            with self:
                output = request(model)
            self._follow(None)
            self._run.finish()
        finally:
            del self._run  # Its cycle would keep the call's tensors alive.
        if self._has_failed:
            raise NotVectorisable("it catches an error that it might not get alone")
        if any(version(tensor) != before for tensor, before in self._copied):
            raise NotVectorisable("it writes to the result of a convolution or norm through a view")
        return output

    def stacked(self, slot: Slot) -> Tensor:
        """The members' tensors. The first use may be under `no_grad`, and a later one not."""
        if (values := self._gathered.get(slot.number)) is None:
            with in_modes(self._modes):
                values = self._gathered[slot.number] = self._gather(slot)
        return values

    def only_chain(self) -> tuple[tuple[Steps, ...], list[int | None]] | None:
        """If the call was nothing else, its layers and the number of each step's slot."""
        if self._made_other_calls or len(self._chains) != 1:
            return None
        layers, tensors = self._chains[0]
        numbers = {id(values): number for number, values in self._gathered.items()}
        return layers, [None if tensor is None else numbers[id(tensor)] for tensor in tensors]

    def __torch_function__(
        self, function: Any, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        try:
            if not self._level.is_innermost():
                raise NotVectorisable("it uses torch.func, or an autograd.Function of its own")
            if saved_tensors_hooks() != self._hooks:
                raise NotVectorisable("it uses checkpointing")
            step = [function]
            args = self._filled(args, step)
            if kwargs:
                step += kwargs
                kwargs = dict(zip(kwargs, self._filled(kwargs.values(), step), strict=True))
            self._follow(tuple(step))
            return self._call(function, args, kwargs or {})
        except BaseException:
            self._has_failed = True
            raise

    def _filled(self, values: Iterable[Any], step: list[Any]) -> Args:
        """With a batched tensor for each slot. `step` gets what may change the work of the call.

        An integer is left out, since it is mostly a size. So is a float that the call was given.
        """
        filled = []
        for value in values:
            kind = type(value)
            if kind is Slot:
                step.append(-1 - value.number)
                value = self._level.batched(self._level.outside(self.stacked, value))
            elif kind is bool or value is None or (kind is float and value not in self._numbers):
                step.append(value if value == value else "nan")
            elif kind is list or kind is tuple:
                value = kind(self._filled(value, step))
            elif kind is Differing:
                Differing.refuse(value)
            filled.append(value)
        return tuple(filled)

    def _follow(self, step: Hashable) -> None:
        if self._trace is not None:
            if step not in self._trace:
                raise NotVectorisable("it makes other calls than when it was watched")
            self._trace = self._trace[step]

    def _call(self, function: Any, args: Args, kwargs: Kwargs) -> object:
        if function in CALL_READERS and (y := self._run.defer(function, args, kwargs)) is not None:
            return y
        self._run.finish()
        if function in _QUESTIONS:
            return function(*args, **kwargs)
        return self._call_now(function, args, kwargs)

    def _call_now(self, function: Any, args: Any, kwargs: Kwargs) -> object:
        self._made_other_calls = True
        result: Any = None
        if function in RULES:
            result = RULES[function](self._level, *args, **kwargs)
            self._has_moved_channels |= function in _MOVE_CHANNELS and result is not None
        elif self._has_moved_channels and function in _RESHAPES and _is_by_shape(args, kwargs):
            result = _RESHAPES[function](*args)
            source, copy = map(torch.func.debug_unwrap, (args[0], result))
            # One model alone may have a view here, through which a write would reach both.
            if source.data_ptr() != copy.data_ptr():
                self._copied += [(source, version(source)), (copy, version(copy))]
        if result is not None:
            return result
        if any_autocast_enabled():
            args, kwargs = cast_as_autocast_would(self._level, function, args, kwargs)
        return function(*args, **kwargs)


def _is_by_shape(args: Args, kwargs: Kwargs) -> bool:
    return not kwargs and not isinstance(args[-1], torch.dtype)


def merge_traces(new: Trace, old: Trace) -> Trace:
    """`new` has one way. It gains those of `old`, which stays as it is for other threads."""
    here = new
    while here and old:
        ((step, following),) = here.items()
        here.update({other: rest for other, rest in old.items() if other != step})
        here, old = following, old.get(step, {})
    return new
