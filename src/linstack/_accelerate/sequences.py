"""Calls modules one after another, as `nn.Sequential` does, and fuses the runs that it can."""

from collections.abc import Iterable
from math import inf
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, nn
from torch.compiler import is_dynamo_compiling

from .._backends.selection import TRACED
from .._fusing import chains, costs
from .._op import second_order
from .._op.context import credit, forced, journal, note
from .._torch.calls import any_autocast_enabled, is_plain_cpu_tensor, mode_of
from .._torch.hooks import any_global_hook, bare_state, call_directly
from .._torch.modules import children_in_turn
from .._torch.notices import say_once
from .._torch.patches import patched_function
from . import repeats
from .dropout import FastDropout
from .readers import read_run
from .spans import spans_of

# `nn.Sequential`, and its accelerated class once there is one.
SEQUENTIALS: list[type] = [nn.Sequential]
# Without a limit, a long model whose runs are short would have its later modules read many times.
# The extension has the same limit.
_LONGEST_RUN = 48


def obstacle_to_runs(x: object) -> str | None:
    """Why not to look for runs at all. Exporters and global hooks should see every module."""
    if mode_of(x if isinstance(x, Tensor) else None) == "plain":
        return TRACED
    return "a global hook is to see every module" if any_global_hook() else None


def flattened(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """The modules, with the contents of each `nn.Sequential` that adds nothing to them."""
    found = []
    for module in modules:
        if (
            isinstance(module, nn.Sequential)
            and type(module) in SEQUENTIALS
            and not patched_function(nn.Sequential)
            and bare_state(module) is not None
        ):
            found += flattened(children_in_turn(module))
        else:
            found.append(module)
    return found


def call_in_turn(given: Iterable[nn.Module], x: Any) -> Any:
    if any_global_hook() or forced.name != "auto" or not is_plain_cpu_tensor(x):
        if reason := obstacle_to_runs(x):
            note(None, reason)
            return _one_by_one(given, x)
        return _reading_each_time(flattened(given), x)
    modules, is_explained = flattened(given), journal.notes is not None
    for part, least_values, are_torchs, _ in spans_of(modules, is_grad_enabled()):
        if least_values == 0 or (least_values != inf and _is_worth_reading(x, least_values)):
            x = (_reading_each_time if is_explained else _in_runs)(modules[part], x)
        elif are_torchs and not is_explained:
            x = call_directly(modules[part], x)  # This repays the time that we have taken.
        else:
            if least_values != inf:
                note(None, costs.TORCH_IS_AS_FAST, *modules[part])
            x = _one_by_one(modules[part], x)
    return x


def _is_worth_reading(x: object, least_values: float) -> bool:
    """Torch is slow in bfloat16, so there the kernel gains on fewer values."""
    if type(x) is not Tensor or x.numel() >= least_values:
        return True
    return x.dtype is torch.bfloat16 or any_autocast_enabled() or not x.is_cpu


def _one_by_one(modules: Iterable[nn.Module], x: Any) -> Any:
    for module in modules:
        x = module(x)
    return x


def _in_runs(modules: list[nn.Module], x: Any) -> Any:
    while modules:
        found = repeats.run_first(modules, x) or _run_first(modules, x)
        modules, x = modules[found[0] :], found[1]
    return x


def _reading_each_time(modules: list[nn.Module], x: Any) -> Any:
    while modules:
        count, x = _run_first(modules, x)
        modules = modules[count:]
    return x


def _run_first(modules: list[nn.Module], x: Any) -> tuple[int, Any]:
    """A number of leading modules and their result."""
    count, y = _fuse_first(modules[:_LONGEST_RUN], x) if isinstance(x, Tensor) else (1, None)
    return count, _one_by_one(modules[:count], x) if y is None else y


def _fuse_first(modules: list[nn.Module], x: Tensor) -> tuple[int, Tensor | None]:
    """The result is None if the caller is to call them."""
    if reason := chains.obstacle(x):
        if not x.is_floating_point():  # An embedding may follow.
            return 1, None
        _say_why_not(modules, reason)
        return len(modules), None
    layers, tensors = read_run(modules)
    if not tensors:
        return len(layers) or 1, None
    is_eager = not is_dynamo_compiling()
    if is_eager and second_order.is_expected(modules[0], x):
        note(None, second_order.REASON, *modules[: len(layers)])
        return len(layers), None
    count, y = chains.run_first(layers, x, tensors)
    if journal.notes is not None:
        if y is None:
            note(None, chains.why_not_first(layers, x, tensors))
        credit(*modules[:count])
    return count, second_order.follow(y, modules[0]) if is_eager and y is not None else y


def _say_why_not(modules: list[nn.Module], reason: str) -> None:
    # In compiled code Triton runs each layer by itself, and Inductor fuses what lies between.
    if forced.name == "cpu" or (forced.name == "triton" and not is_dynamo_compiling()):
        raise RuntimeError(f"the {forced.name} backend cannot fuse these layers: {reason}")
    if not is_dynamo_compiling():
        text = f"linstack runs layers one by one, with torch's own dropout, because {reason}"
        say_once(text, any(type(module) is FastDropout for module in modules))
    note(None, f"layers run one by one, because {reason}", *modules)
