"""Calls modules one after another, as `nn.Sequential` does, and fuses the runs that it can."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._backends.selection import TRACED
from .._fusing import chains
from .._op.context import credit, forced, journal, note
from .._op.description import Steps
from .._torch.calls import mode_of
from .._torch.hooks import any_global_hook, bare_state
from .._torch.modules import children_in_turn
from .._torch.notices import say_once
from .._torch.patches import patched_function
from .dropout import FastDropout
from .readers import read

# `nn.Sequential`, and its accelerated class once there is one.
SEQUENTIALS: list[type] = [nn.Sequential]


def obstacle_to_runs(x: object) -> str | None:
    """Why not to look for runs at all. Exporters and global hooks should see every module."""
    if mode_of(x if isinstance(x, Tensor) else None) == "plain":
        return TRACED
    return "a global hook is to see every module" if any_global_hook() else None


def flattened(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """The modules, with the contents of each `nn.Sequential` that adds nothing to them."""
    found = []
    for module in modules:
        is_a_sequence = type(module) in SEQUENTIALS and not patched_function(nn.Sequential)
        if is_a_sequence and bare_state(module) is not None:
            found += flattened(children_in_turn(module))
        else:
            found.append(module)
    return found


def call_in_turn(modules: Iterable[nn.Module], x: Any) -> Any:
    left = flattened(modules)
    while left:
        count, y = _fuse_first(left, x)
        if y is None:
            for module in left[:count]:
                x = module(x)
        else:
            x = y
        left = left[count:]
    return x


def _fuse_first(modules: list[nn.Module], x: Any) -> tuple[int, Tensor | None]:
    """A number of leading modules and their result, or None if the caller is to call them."""
    if not isinstance(x, Tensor):
        return 1, None
    if reason := chains.obstacle(x):
        if not x.is_floating_point():  # An embedding may follow.
            return 1, None
        # In compiled code Triton runs each layer by itself, and Inductor fuses what lies between.
        if forced.name == "cpu" or (forced.name == "triton" and not is_dynamo_compiling()):
            raise RuntimeError(f"the {forced.name} backend cannot fuse these layers: {reason}")
        if not is_dynamo_compiling():
            text = f"linstack runs layers one by one, with torch's own dropout, because {reason}"
            say_once(text, any(type(module) is FastDropout for module in modules))
        note(None, f"layers run one by one, because {reason}", *modules)
        return len(modules), None
    layers: list[Steps] = []
    tensors: tuple[Tensor | None, ...] = ()
    for module in modules:
        reading = read(module)
        if reading is None:
            break
        # A first step that works in place changes x, which the caller may look at.
        if not tensors and reading[0] and vars(module).get("inplace"):
            note(None, "it would start a run, and works in place", module)
            break
        layers.append(reading[0])
        tensors += reading[1]
    if not tensors:
        return len(layers) or 1, None
    count, y = chains.run_first(tuple(layers), x, tensors)
    if journal.notes is not None:
        if y is None:
            note(None, chains.why_not_first(tuple(layers), x, tensors))
        credit(*modules[:count])
    return count, y
