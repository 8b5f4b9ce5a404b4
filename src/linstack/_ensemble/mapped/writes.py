"""Follows what a vectorised call writes to, so that it can be refused or undone."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, TypeGuard

import torch
from torch import Tensor, UntypedStorage
from torch.nn import functional as F

from ..._torch.batching import Level
from ..containers import Args, Kwargs, tensors_in

_OPERATORS = "add sub mul div truediv floordiv mod pow and or xor lshift rshift matmul"
_WRITING_METHODS = {"__setitem__", "__set__", *(f"__i{name}__" for name in _OPERATORS.split())}
# These write to some of their arguments, and have no underscore to show it.
_QUIET_WRITERS: dict[object, Callable[[Any, Any], object]] = {
    F.batch_norm: lambda args, kwargs: kwargs["training"] and args[1:3],
    F.instance_norm: lambda _, kwargs: (kwargs["running_mean"], kwargs["running_var"]),
    torch.batch_norm: lambda args, kwargs: (args[3:5], kwargs),
    torch.instance_norm: lambda args, kwargs: (args[3:5], kwargs),
    F.embedding: lambda args, kwargs: kwargs["max_norm"] is not None and args[1],
    F.embedding_bag: lambda args, kwargs: kwargs["max_norm"] is not None and args[1],
}


class NotVectorisable(RuntimeError):
    """The message says why, as a clause with the model as its subject."""


class Writes:
    def __init__(self, level: Level, lasting: list[Tensor]) -> None:
        """`lasting` has the tensors with members that outlive the call."""
        self._level, self._lasting = level, lasting
        self._temporary: set[weakref.ref[UntypedStorage]] = set()
        self._copied: set[weakref.ref[UntypedStorage]] = set()
        self.before: dict[Tensor, Tensor] = {}  # The old values of the lasting tensors.

    @functools.cached_property
    def _lasting_in(self) -> dict[weakref.ref[UntypedStorage], list[Tensor]]:
        found: dict[weakref.ref[UntypedStorage], list[Tensor]] = {}
        for tensor in self._lasting:
            found.setdefault(_memory(tensor), []).append(tensor)
        return found

    def prepare(self, function: Any, args: Args, kwargs: Kwargs) -> bool:
        """Call this before the function. It returns whether that writes."""
        targets = _targets(function, args, kwargs)
        for target in () if targets is None else tensors_in(targets):
            memory = _memory(target)
            if not (self._level.holds(target) or memory in self._temporary):
                raise NotVectorisable(
                    "it writes to an input or a shared tensor, which each member must do in turn"
                )
            if memory in self._copied:
                raise NotVectorisable(
                    "it writes to the result of a convolution or norm through a view"
                )
            for tensor in self._lasting_in.get(memory, ()):
                if tensor not in self.before:
                    self.before[tensor] = tensor.detach().clone()
        return targets is not None

    def note_result(self, result: object, args: Args, kwargs: Kwargs) -> None:
        """Each member would have made a tensor like this, so one write serves them all."""
        if args and result is args[0]:
            return
        for tensor in result if isinstance(result, tuple) else (result,):
            if _is_dense(tensor) and not self._level.holds(tensor):
                memory = _memory(tensor)
                if memory not in map(_memory, filter(_is_dense, (*args, *kwargs.values()))):
                    self._temporary.add(memory)

    def note_reshape(self, source: Tensor, result: Tensor) -> None:
        """Where this copied, one model alone may have a view, so that a write reaches both."""
        if _memory(source) != _memory(result):
            self._copied |= {_memory(source), _memory(result)}

    def needs_gradients(self) -> bool:
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in self._lasting)

    def undo(self) -> None:
        for tensor, values in self.before.items():
            tensor.data.copy_(values)


def _is_dense(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.layout is torch.strided


def _memory(tensor: Tensor) -> weakref.ref[UntypedStorage]:
    return weakref.ref(torch.func.debug_unwrap(tensor).untyped_storage())


def _targets(function: Any, args: Args, kwargs: Kwargs) -> object:
    if _is_in_place(function) or kwargs.get("inplace"):
        return args[0] if args else kwargs
    if function in _QUIET_WRITERS:
        return _QUIET_WRITERS[function](args, kwargs)
    return kwargs.get("out")


@functools.lru_cache(maxsize=4096)
def _is_in_place(function: object) -> bool:
    name = getattr(function, "__name__", "").partition(".")[0]  # An operator adds its overload.
    return name in _WRITING_METHODS or (name.endswith("_") and not name.endswith("__"))
