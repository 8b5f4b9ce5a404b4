"""The changes that linstack makes to torch for the whole process, each with what it buys."""

import contextlib
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

_R = TypeVar("_R")


def follow_calls(wrapper: Callable[..., Any]) -> Callable[[], None]:
    """Until the result is called, `wrapper(original, module, ...)` gets each call of a module.

    This lets `explain` see a model as it really runs. Any hook would keep layers out of a chain.
    """
    return _wrap_method("__call__", wrapper)


def follow_unpickling(wrapper: Callable[..., Any]) -> Callable[[], None]:
    """The same for `__setstate__`, so that `auto_accelerate` reaches loaded and copied models.

    Torch has no hook for those.
    """
    return _wrap_method("__setstate__", wrapper)


def follow_new_children(hook: Callable[..., Any]) -> Callable[[], None]:
    """Until the result is called, `hook(parent, name, child)` may replace each new child.

    With it `auto_accelerate` reaches a model that a package builds, and a stacked batch norm
    survives `convert_sync_batchnorm`, which would take its stacks for channels.
    """
    return register_module_module_registration_hook(hook).remove


def _wrap_method(name: str, wrapper: Callable[..., Any]) -> Callable[[], None]:
    original, is_on = getattr(nn.Module, name), True

    def method(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_on:
            return wrapper(original, module, *args, **kwargs)
        return original(module, *args, **kwargs)

    def end() -> None:
        nonlocal is_on
        is_on = False
        if getattr(nn.Module, name) is method:  # Someone else may have wrapped ours.
            setattr(nn.Module, name, original)

    setattr(nn.Module, name, method)
    return end


class _ForcedEager:
    """Torch's stance is global, so the first thread to come sets it and the last puts it back."""

    def __init__(self) -> None:
        self._lock, self._users, self._stance = threading.Lock(), 0, contextlib.ExitStack()

    def run(self, function: Callable[[], _R]) -> _R:
        with self._lock:
            if not self._users:
                self._stance.enter_context(torch.compiler.set_stance("force_eager"))
            self._users += 1
        try:
            return function()
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._stance.close()


_forced_eager = _ForcedEager()


def eagerly(function: Callable[[], _R]) -> _R:
    """Call `function` with no compiler at work, even in the modules that the user has compiled.

    Meanwhile other threads run their compiled code eagerly too. Without this, `explain` and the
    check of a `BatchEnsemble` would see nothing inside a compiled layer, or compile it again.
    """
    if "torch._dynamo" not in sys.modules:
        return function()
    return torch.compiler.disable(_forced_eager.run)(function)
