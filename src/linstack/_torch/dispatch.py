"""Sees the operators that a call runs, below autograd and whatever language calls them."""

import functools
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from torch import _C, Tensor

_Base: Any = getattr(sys.modules.get("torch.utils._python_dispatch"), "TorchDispatchMode", object)
# Dispatch modes have flags for the whole process.
one_mode_at_a_time = threading.RLock()


class DispatchMode(_Base):  # type: ignore[misc]
    """Our kernels run under it as they do without, so a checkpoint can repeat such a call."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Without this, a compiled function would refuse to run under the mode."""
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """To hide a mode from Dynamo, torch would import that, which takes seconds."""
        return False


def any_dispatch_mode() -> bool:
    return _C._len_torch_dispatch_stack() > 0


def any_mode_but_ours() -> bool:
    """Call this only if there is a mode."""
    if (mode_at := getattr(_C, "_get_dispatch_stack_at", None)) is None:
        return True
    modes = map(mode_at, range(_C._len_torch_dispatch_stack()))
    return not all(isinstance(mode, DispatchMode) for mode in modes)


def is_higher_order(operator: Any) -> bool:
    """Such an operator takes functions, as `torch.cond` does."""
    return not hasattr(operator, "_schema")


def arguments_by_name(
    operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    return dict(zip(_arguments_of(operator)[0], args, strict=False)) | {**kwargs}


def written_by(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    if not (written := _arguments_of(operator)[1]):
        return []
    given = arguments_by_name(operator, args, kwargs)
    if given.get("training", given.get("train")) is False and "running_mean" in written:
        return []
    values = [given.get(name) for name in written]
    return [t for v in values for t in (v if isinstance(v, list) else [v]) if isinstance(t, Tensor)]


@functools.lru_cache(maxsize=4096)
def _arguments_of(operator: Any) -> tuple[list[str], list[str]]:
    """All, and those that it writes to. Batch norm does not declare that it does."""
    arguments = operator._schema.arguments
    written = [a.name for a in arguments if a.is_write or a.name.startswith("running_")]
    return [argument.name for argument in arguments], written
