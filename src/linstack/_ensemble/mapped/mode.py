"""Sees each call of torch that a model makes under vmap, and sends it the fastest safe way."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ..._torch.batching import Level, saved_tensors_hooks
from ..._torch.calls import any_autocast_enabled
from ..._torch.names import check_padding
from ..containers import Args, Kwargs
from .autocast import cast_as_autocast_would
from .deferred import READERS, DeferredRun
from .request import Request
from .rules import RULES, needs_its_rule
from .writes import NotVectorisable, Writes

_RESHAPES: dict[object, Any] = {Tensor.view: Tensor.reshape, Tensor.view_as: Tensor.reshape_as}
_RESHAPES |= {f: f for f in (Tensor.reshape, torch.reshape, Tensor.flatten, torch.flatten)}
_RESHAPES |= {f: f for f in (Tensor.reshape_as, Tensor.contiguous)}
_MOVE_CHANNELS = F.conv2d, F.conv_transpose2d, F.batch_norm
# Most calls of a model only ask about a tensor.
_QUESTIONS: set[object] = {Tensor.dim, Tensor.size, Tensor.is_floating_point}
_QUESTIONS |= {getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "is_nested")}


class Vectorising(TorchFunctionMode):
    def __init__(self, level: Level, writes: Writes) -> None:
        super().__init__()
        self._level, self._writes = level, writes
        self._run = DeferredRun(level, self._call_now)
        self._hooks, self._seed = saved_tensors_hooks(), torch.default_generator.initial_seed()
        self._has_moved_channels = False
        self.suits_plain_vmap = True
        self.chains, self.made_other_calls = self._run.chains, False
        self._failure: RuntimeError | None = None

    def __torch_function__(
        self, function: Any, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        try:
            self._check_surroundings()
            if function in READERS and (y := self._run.defer(function, args, kwargs)) is not None:
                return y
            self._run.finish()
            if function in _QUESTIONS:
                return function(*args, **kwargs)
            return self._call_now(function, args, kwargs)
        except RuntimeError as error:
            self._failure = error
            raise

    def run(self, request: Request, model: nn.Module) -> object:
        """A mode serves one call."""
        try:
            with self:
                output = request(model)
            if self._failure is not None:  # The model caught an error that it might not get alone.
                raise self._failure
            self._run.finish()
            return output
        finally:
            del self._run, self._failure  # Their cycles would keep the call's tensors alive.

    def _check_surroundings(self) -> None:
        if not self._level.is_innermost():
            raise NotVectorisable("it uses a transform of torch.func itself")
        if saved_tensors_hooks() != self._hooks:
            raise NotVectorisable("it uses checkpointing")
        if torch.default_generator.initial_seed() != self._seed:
            raise NotVectorisable("it seeds torch's generator")

    def _call_now(self, function: Any, args: Any, kwargs: Kwargs) -> object:
        self.made_other_calls = True
        writes = self._writes.prepare(function, args, kwargs)
        result: Any = None
        if function in RULES:
            result = RULES[function](self._level, *args, **kwargs)
            self.suits_plain_vmap &= not needs_its_rule(function, kwargs, result)
            self._has_moved_channels |= function in _MOVE_CHANNELS and result is not None
        elif function is check_padding and not self._writes.needs_gradients():
            raise NotVectorisable("nn.TransformerEncoder skips the padding when nothing trains")
        elif self._has_moved_channels and function in _RESHAPES and _is_by_shape(args, kwargs):
            result = _RESHAPES[function](*args)
            self._writes.note_reshape(args[0], result)
        if result is None:
            if any_autocast_enabled() and not writes:
                given = args
                args, kwargs = cast_as_autocast_would(self._level, function, args, kwargs)
                self.suits_plain_vmap &= args is given
            result = function(*args, **kwargs)
        self._writes.note_result(result, args, kwargs)
        return result


def _is_by_shape(args: Args, kwargs: Kwargs) -> bool:
    return not kwargs and not isinstance(args[-1], torch.dtype)
