"""The hooks that linstack leaves on users' modules. Pickles name them as `linstack.<name>`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._arguments.indices import positions
from .._layers.members import HasMembers
from .._layers.rank_one import RankOneLayer
from .._torch.calls import untraced
from .._torch.modules import call_hooks, first_inside
from .axis import PLAIN_SHAPES
from .containers import Args, Arguments, Kwargs, map_tensors


def is_made_by_stack(module: nn.Module) -> bool:
    return any(hook in (_feed_every_stack, _copy_for_every_stack) for hook in call_hooks(module))


def _feed_every_stack(model: nn.Module, args: Args, kwargs: Kwargs) -> Arguments:
    """Expand (..., 1, I) inputs, so that dropout differs by member and `cat` finds equal sizes."""
    if len(args) == 1 and type(args[0]) is Tensor and not kwargs:  # This is the usual call.
        return (_expanded(args[0], _count(model)),), kwargs
    return _fed(model, args, kwargs, _expanded)


def _copy_for_every_stack(model: nn.Module, args: Args, kwargs: Kwargs) -> Arguments:
    """The same for a model that writes to its input, of which each member then needs its own."""

    def copied(x: Tensor, count: int) -> Tensor:
        return _expanded(x, count).contiguous() if _has_one_stack(x) else x

    return _fed(model, args, kwargs, copied)


def _fed(
    model: nn.Module, args: Args, kwargs: Kwargs, feed: Callable[[Tensor, int], Tensor]
) -> Arguments:
    """In format 0.2 a stack's own `forward` could take a `stack_subset`, and run only that."""
    code = getattr(type(model).forward, "__code__", None)
    names = code.co_varnames[1 : code.co_argcount] if code else ()
    subset = (dict(zip(names, args, strict=False)) | kwargs).get("stack_subset")
    count = _count(model) if subset is None else _stacks_for_each_row(subset, _count(model))
    return map_tensors(lambda x: x if x is subset else feed(x, count), (args, kwargs))


def _stacks_for_each_row(subset: Any, count: int) -> int:
    if not isinstance(subset, Tensor) or subset.dtype in (torch.bool, torch.uint8):
        subset = positions("stack_subset", subset, count, torch.device("cpu"))
    return subset.shape[-1] if subset.dim() else 1


def _count(model: nn.Module) -> int:
    return first_inside(model, HasMembers).member_count


def _expanded(x: Tensor, count: int) -> Tensor:
    return x.expand((*x.shape[:-2], count, -1)) if _has_one_stack(x) else x


@untraced
def _has_one_stack(x: Tensor) -> bool:
    return x.dim() >= 2 and x.shape[-2] == 1


def _explain_failure(model: nn.Module, args: Args, output: object) -> None:
    """The stacks of formats 0.1 and 0.2 may name this hook, which has nothing left to do."""


def _load_own_buffers(
    model: nn.Module, state_dict: dict[str, object], prefix: str, *_: object
) -> None:
    """In a stack of format 0.1 or 0.2, a buffer has a member axis only if its values differed."""
    count = _count(model)
    stacked: dict[Tensor, Tensor] = {}
    for path, module in model.named_modules(
        prefix=prefix.removesuffix("."), remove_duplicate=False
    ):
        if isinstance(module, HasMembers):
            continue
        shapes = vars(module).get(PLAIN_SHAPES, {})
        for name, own in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            key = f"{path}.{name}" if path else name
            if not isinstance(stored := state_dict.get(key), Tensor) or stored.shape == own.shape:
                continue
            if stored.shape == shapes.get(name):
                state_dict[key] = stored.reshape(1, -1).expand(count, -1)
            elif name not in shapes and _is_vector(own) and stored.shape == (count, own.numel()):
                setattr(module, name, stacked.setdefault(own, own.reshape(1, -1).repeat(count, 1)))
                shapes = vars(module)[PLAIN_SHAPES] = shapes | {name: tuple(own.shape)}


def _load_untied_biases(
    parent: nn.Module, state_dict: dict[str, Any], prefix: str, *_: object
) -> None:
    """In formats 0.1 and 0.2, a parent that held a converted layer's bias kept the plain one.

    It gets that back, frozen, so that the parameters line up with those of the stored optimizer.
    """
    biases = {child.bias for child in parent.children() if isinstance(child, RankOneLayer)}
    for name, own in list(parent.named_parameters(recurse=False, remove_duplicate=False)):
        if own in biases and getattr(state_dict.get(prefix + name), "shape", None) == own.shape[1:]:
            setattr(parent, name, nn.Parameter(own.new_zeros(own.shape[1:]), requires_grad=False))


def _is_vector(tensor: Tensor) -> bool:
    """Whether it is a scalar or a vector, which broadcasts as before when it is stacked."""
    return not tensor.dim() or tensor.numel() == tensor.shape[-1]


# What `reset_running_stats` writes into a norm.
_BLANK_STATISTICS = {"running_mean": 0, "running_var": 1, "num_batches_tracked": 0}


class _KeepBuffers:
    """Undoes what a forward pass does to some rows of some buffers. A copy of it does nothing.

    It is both a pre-hook and a hook. `update_bn` resets a norm's statistics outside any call, so
    this also undoes such a reset when it next runs.
    """

    def __init__(
        self, owner: nn.Module | None = None, rows: Sequence[tuple[str, object]] = ()
    ) -> None:
        self._owner, self._rows = owner, rows
        self._is_a_norm = hasattr(owner, "reset_running_stats")
        self._must_restore = self._is_idle = False
        self.remember()

    def __call__(self, module: nn.Module, args: Args, *output: object) -> None:
        if self._is_idle:
            return
        if output:
            self.restore()
        else:
            self.save(module.training)

    @contextlib.contextmanager
    def around_a_whole_call(self) -> Iterator[None]:
        """For an `Ensemble`, which can neither vectorise nor watch what the hooks do."""
        self.save(is_training=True)
        self._is_idle = True
        try:
            yield
        finally:
            self._is_idle = False
            self.restore()

    def remember(self) -> None:
        self._saved = [buffer[rows].clone() for buffer, rows in self._buffers()]

    def save(self, is_training: bool = False) -> None:
        """A view or a member of the owner may be in training mode when the owner is not."""
        self._must_restore = is_training or (self._owner is not None and self._owner.training)
        self.undo_reset()
        if self._must_restore:
            self.remember()

    def restore(self) -> None:
        if self._must_restore:
            for (buffer, rows), values in zip(self._buffers(), self._saved, strict=True):
                buffer[rows] = values
        self._must_restore = False

    def undo_reset(self) -> None:
        """It does not branch on the values, for which a GPU would have to wait."""
        if not self._is_a_norm:
            return
        kept = zip(self._rows, self._buffers(), self._saved, strict=True)
        statistics = [
            (n, b, rows, old) for (n, _), (b, rows), old in kept if n in _BLANK_STATISTICS
        ]
        flags = [(buffer[rows] == _BLANK_STATISTICS[n]).all() for n, buffer, rows, _ in statistics]
        for _, buffer, rows, old in statistics:
            buffer[rows] = torch.where(torch.stack(flags).all(), old.to(buffer), buffer[rows])

    def _buffers(self) -> list[tuple[Tensor, Any]]:
        """Through `data`, because autograd may have saved a buffer and must not see it change."""
        return [(getattr(self._owner, name).data, rows) for name, rows in self._rows]

    def __reduce__(self) -> tuple[object, ...]:
        return _KeepBuffers, ()


class AfterLoading(_KeepBuffers):
    """Tells a `_KeepBuffers` that the values which it is to keep are now those of a checkpoint."""

    def __init__(self, keep: _KeepBuffers) -> None:
        self._keep = keep

    def __call__(self, *_: object) -> None:
        self._keep.remember()


def is_ours(hook: object) -> bool:
    functions = _feed_every_stack, _copy_for_every_stack, _explain_failure, _load_own_buffers
    is_a_function = any(hook is function for function in (*functions, _load_untied_biases))
    return is_a_function or isinstance(hook, _KeepBuffers)
