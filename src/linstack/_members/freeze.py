"""Keeps members as they are while an optimizer trains the rest."""

import warnings
import weakref
from collections.abc import Callable
from types import EllipsisType
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from .._arguments.indices import IndexLike
from .._objects.handle import Handle
from . import shards
from .axis import owners
from .frozen_buffers import AfterLoading, _KeepBuffers
from .select import chosen_members
from .undeclared import count_with_foreign, tensors_with_rows

# Some rows of this process's part of a tensor, or `...` for all of it.
_Rows: TypeAlias = list[int] | EllipsisType
_IN_FORCE: "weakref.WeakSet[_StepGuard]" = weakref.WeakSet()


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def freeze(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    *,
    members: IndexLike = (),
    shared: bool | None = None,
) -> Handle:
    """Keep the values of some members bit-identical under `optimizer`, running statistics included.

    A gradient of zero would not do that: weight decay and momentum still move a value.

    Args:
        members: Those to freeze.
        shared: Whether to freeze all that has no member axis too, such as the weights of a rank-1
            ensemble. None does so if any member is frozen, whose outputs would otherwise change.

    Returns:
        A handle whose `remove()` ends the freeze. It is also a context manager.

    Example:
        >>> layer = linstack.BatchLinear(8, 2, num_estimators=3)
        >>> optimizer = torch.optim.AdamW(layer.parameters())
        >>> before = layer.r_group[0].clone()
        >>> with freeze(layer, optimizer, members=[0, 1]):
        ...     layer(torch.randn(6, 8)).sum().backward()
        ...     optimizer.step()
        >>> torch.equal(layer.r_group[0], before)
        True
    """
    if not (shared is None or isinstance(shared, bool)):
        raise TypeError(f"expected shared to be True, False or None, got {shared!r}")
    count = count_with_foreign(model)
    chosen = set(chosen_members("members", members, count))
    holds_shared = bool(chosen) if shared is None else shared
    _check_optimizer(model, optimizer)
    with_members = tensors_with_rows(model, "freeze", count)
    own = owners(model)

    def frozen_rows(tensor: Tensor) -> _Rows | None:
        if tensor in own:
            return ... if own[tensor] in chosen else None
        if tensor not in with_members:
            return ... if holds_shared else None
        return [row for row, member in enumerate(shards.local_members(tensor)) if member in chosen]

    guard = _StepGuard({p: rows for p in model.parameters() if (rows := frozen_rows(p))})
    handles = [
        optimizer.register_step_pre_hook(guard.before_step),
        optimizer.register_step_post_hook(guard.after_step),
    ]
    stored = {id(value) for value in model.state_dict(keep_vars=True).values()}
    keeps = []
    for module in model.modules():
        buffers = [(n, b) for n, b in module.named_buffers(recurse=False) if id(b) in stored]
        if not (frozen := [(name, rows) for name, b in buffers if (rows := frozen_rows(b))]):
            continue
        keeps.append(keep := _KeepBuffers(module, frozen))
        handles.append(module.register_load_state_dict_post_hook(AfterLoading(keep)))
        handles.append(module.register_forward_pre_hook(keep))
        # Checkpointing ends a recomputation early, by an exception.
        handles.append(module.register_forward_hook(keep, always_call=True))
    _IN_FORCE.add(guard)
    # The last step may have ended in an exception, and left values to put back.
    endings = [
        guard.after_step,
        lambda: _IN_FORCE.discard(guard),
        *(keep.undo_reset for keep in keeps),
    ]
    return Handle([*endings, *(handle.remove for handle in handles)])


def _check_optimizer(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"expected a torch optimizer, got {type(optimizer).__name__}")
    shards.show_shards(model)
    trained = set(parameters_of(optimizer))
    if trained.isdisjoint(model.parameters()):
        # A part of a sharded model may show gathered copies, and to act on those would do nothing.
        if any(map(shards.is_sharded, trained)):
            raise ValueError(
                f"the optimizer's parameters are sharded, and {type(model).__name__} shows none of "
                "them: pass the module that fully_shard was called on"
            )
        warnings.warn(
            f"the optimizer trains none of the parameters of {type(model).__name__}, so freeze "
            "does nothing to its steps: pass the optimizer that trains it",
            stacklevel=3,
        )


def is_under_a_freeze(model: nn.Module) -> bool:
    own = set(model.parameters())
    return any(not own.isdisjoint(guard.rows) for guard in _IN_FORCE)


class _StepGuard:
    """Hides the frozen rows' gradients from a step, and puts their values back after it."""

    def __init__(self, rows: dict[Tensor, _Rows]) -> None:
        self.rows = rows
        self._saved: dict[Tensor, Tensor] = {}

    @torch.no_grad()
    def before_step(
        self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any
    ) -> tuple[Any, Any]:
        self.after_step()  # the step before may have ended in an exception
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        own = [p for p in parameters_of(optimizer) if p in self.rows]
        self._clear_gradients(own)
        # Torch's optimizers leave alone what has no gradient, but a closure brings new ones.
        moving = [p for p in own if closure is not None or p.grad is not None]
        self._saved = {p: shards.local(p)[self.rows[p]].clone() for p in moving}
        if closure is None:
            return args, kwargs
        if len(args) > 1:
            return (args[0], self._guarded(closure), *args[2:]), kwargs
        return args, kwargs | {"closure": self._guarded(closure)}

    def after_step(self, *_: object) -> None:
        self._restore()
        self._saved = {}

    def _guarded(self, closure: Callable[[], object]) -> Callable[[], object]:
        def evaluate() -> object:
            self._restore()
            loss = closure()
            self._clear_gradients(list(self._saved))
            return loss

        return evaluate

    @torch.no_grad()
    def _clear_gradients(self, parameters: list[Tensor]) -> None:
        for parameter in parameters:
            if self.rows[parameter] is ...:
                parameter.grad = None
            elif parameter.grad is not None:
                shards.local(parameter.grad)[self.rows[parameter]] = 0

    @torch.no_grad()
    def _restore(self) -> None:
        for parameter, values in self._saved.items():
            shards.local(parameter)[self.rows[parameter]] = values
