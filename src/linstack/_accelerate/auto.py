"""Accelerates models while they are built, unpickled or copied."""

import sys
import threading
import warnings
import weakref
from typing import Any

from torch import nn

from .._ensemble.module import Ensemble
from .._layers.members import HasMembers
from .._members.axis import outer_modules
from .._objects.handle import Handle
from .._other_packages.matching import match_of
from .._torch.modules import children_in_turn, children_table, has_state, is_whole
from .._torch.process import follow_new_children, follow_unpickling
from .accelerate import changes_for, check_fast_dropout
from .subclass import is_accelerated

_DID_NOTHING = (
    "auto_accelerate ended without having accelerated anything: no model with a layer that it "
    "knows was built, loaded or copied meanwhile in this process. For any other model, or one that "
    "exists already, call linstack.accelerate(model)"
)


def auto_accelerate(*, fast_dropout: bool = False) -> Handle:
    """From now on, accelerate each model that is built or unpickled with a layer that we know.

    This is for models that a package makes itself, as in `load` or `fit`. It holds in every thread
    of this process. Other models are not touched. It warns if it ends having done nothing.

    Args:
        fast_dropout: As in `accelerate`. While several calls are in effect, the last one decides.

    Returns:
        A handle whose `remove()` ends it. It is also a context manager. The models stay fast.

    Example:
        >>> import tabm
        >>> with auto_accelerate():
        ...     model = tabm.TabM.make(n_num_features=4, d_out=1, d_block=8)
        >>> type(model.output) is tabm.LinearEnsemble, isinstance(model.output, tabm.LinearEnsemble)
        (False, True)
    """
    check_fast_dropout(fast_dropout)
    return _watcher.start(fast_dropout)


class _Watcher:
    """Torch tells us of each child that a module gets, but not when the model is finished.

    So we keep track of the modules that hold a known layer, and accelerate whatever joins them.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._requests: dict[object, bool] = {}
        self._idle: set[object] = set()  # The requests under which nothing was accelerated yet.
        self._fast_dropout = False
        self._hooks = Handle([])
        # For the id of each module that holds known layers, the packages of those.
        self._packages: dict[int, set[str]] = {}
        self._told: set[str] = set()

    def start(self, fast_dropout: bool) -> Handle:
        key = object()
        with self._lock:
            if not self._requests:
                endings = follow_new_children(self._on_new_child), follow_unpickling(_set_state)
                self._hooks = Handle(endings)
            self._requests[key] = self._fast_dropout = fast_dropout
            self._idle.add(key)
        return Handle([lambda: self._stop(key)])

    def _stop(self, key: object) -> None:
        with self._lock:
            if self._requests.pop(key, None) is None:
                return
            if self._requests:
                self._fast_dropout = list(self._requests.values())[-1]
            else:
                self._hooks.remove()
                self._packages.clear()
                self._told.clear()
            was_idle = key in self._idle
            self._idle.discard(key)
        if was_idle and sys.exc_info()[0] is None:  # An error that ends the block says more.
            warnings.warn(_DID_NOTHING, stacklevel=1)

    def _on_new_child(self, parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if isinstance(child, nn.Module) and (self._holds(parent) or self._holds(child)):
            children_table(parent)[name] = child  # Torch is about to do the same.
            self._accelerate(parent, [child])

    def on_new_state(self, module: nn.Module) -> None:
        children = [child for child in children_in_turn(module) if child is not None]
        if self._holds(module) or any(map(self._holds, children)):
            self._accelerate(module, children)

    def _holds(self, module: nn.Module) -> bool:
        return id(module) in self._packages or self._package_of_layer(module) is not None

    def _package_of_layer(self, module: nn.Module) -> str | None:
        """None unless the module is a known layer, rather than a helper that any model may have."""
        if isinstance(module, HasMembers):
            return None if isinstance(module, Ensemble) else "linstack"
        match = match_of(module)
        if match is None or match.row.is_a_helper or match.row.kind is None:
            return None
        if match.obstacle:  # It may share only its name with a known layer.
            self._tell_of(module, match.obstacle)
            return None
        return match.package

    def _tell_of(self, module: nn.Module, obstacle: str) -> None:
        self._tell(f"linstack left {type(module).__name__} as it is: {obstacle}")

    def _tell(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            warnings.warn(text, stacklevel=1)

    def _accelerate(self, parent: nn.Module, children: list[nn.Module]) -> None:
        is_new = id(parent) not in self._packages
        tops = [parent] if is_new else children
        # A pickle with a cycle gives a module its state before one of its children has any.
        if not all(map(is_whole, tops)) or isinstance(parent, Ensemble):
            return
        modules = dict.fromkeys([parent, *(m for t in tops for m in outer_modules(t).values())])
        if is_new:
            weakref.finalize(parent, self._packages.pop, id(parent), None).atexit = False
        packages = self._packages.setdefault(id(parent), set())
        packages.update(filter(None, map(self._package_of_layer, modules)))
        changes = changes_for(modules, self._fast_dropout, packages)
        for module, reason in changes.refused.items():
            self._tell_of(module, reason)
        if changes.classes or any(map(is_accelerated, modules)):
            self._idle.clear()
        changes.make(self._fast_dropout)


def _set_state(original: Any, module: nn.Module, state: dict[str, Any]) -> None:
    original(module, state)
    if has_state(module):
        _watcher.on_new_state(module)


_watcher = _Watcher()
