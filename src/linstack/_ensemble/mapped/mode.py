"""Sees each call of torch that a model makes under vmap, and sends it the fastest safe way."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ..._torch.batching import Level, saved_tensors_hooks
from ..containers import Args, Kwargs
from .deferred import READERS, DeferredRun
from .request import Request
from .rules import RULES, multi_head_attention, needs_its_rule
from .writes import NotVectorisable, Writes

_RESHAPES: dict[object, Any] = {Tensor.view: Tensor.reshape, Tensor.view_as: Tensor.reshape_as}
_RESHAPES |= {f: f for f in (Tensor.reshape, torch.reshape, Tensor.flatten, torch.flatten)}
_RESHAPES |= {f: f for f in (Tensor.reshape_as, Tensor.contiguous)}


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
        self._writes.prepare(function, args, kwargs)
        result: Any = None
        if function in RULES:
            result = RULES[function](self._level, *args, **kwargs)
            self.suits_plain_vmap &= not needs_its_rule(function, kwargs)
            self._has_moved_channels |= function is F.conv2d and result is not None
        elif function is F.multi_head_attention_forward:
            with self:
                result = multi_head_attention(*args, **kwargs)
            if result is not None:
                return result
        elif self._has_moved_channels and function in _RESHAPES and _is_by_shape(args, kwargs):
            result = _RESHAPES[function](*args)
            self._writes.note_reshape(args[0], result)
        result = function(*args, **kwargs) if result is None else result
        self._writes.note_result(result, args, kwargs)
        return result


def _is_by_shape(args: Args, kwargs: Kwargs) -> bool:
    return not kwargs and not isinstance(args[-1], torch.dtype)
