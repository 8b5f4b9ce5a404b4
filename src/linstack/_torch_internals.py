"""The private parts of torch that a call needs. tests/test_torch_internals.py covers each.

On a torch that lacks one of them, everything runs in torch's own operators.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import _C, Tensor, nn
from torch.autograd import forward_ad
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn.modules import module as module_globals

_P = ParamSpec("_P")
_R = TypeVar("_R")

_ORDINARY_TYPES = (Tensor, nn.Parameter)
_HAS_MPS = torch.backends.mps.is_built()
PRIVATE_NAMES = (
    "_C._are_functorch_transforms_active",
    "_C._get_tracing_state",
    "_C._has_storage",
    "_C._is_any_autocast_enabled",
    "_C._is_torch_function_mode_enabled",
    "_C._is_tracing",
    "_C._len_torch_dispatch_stack",
    "_C._set_tracing_state",
    "Tensor._is_view",
    "Tensor._is_zerotensor",
    "autograd.forward_ad._current_level",
    "compiler._is_exporting_flag",
    "nn.modules.module._global_backward_hooks",
    "nn.modules.module._global_backward_pre_hooks",
    "nn.modules.module._global_forward_hooks",
    "nn.modules.module._global_forward_pre_hooks",
    "ops.aten._unsafe_view",
    "overrides._get_current_function_mode_stack",
)


def _exists(name: str) -> bool:
    try:
        operator.attrgetter(name)(torch)
    except AttributeError:
        return False
    return True


MISSING = ", ".join(f"torch.{name}" for name in PRIVATE_NAMES if not _exists(name))
# What `torch.distributions` draws with. They are only ever compared with, so None does no harm.
sample_gamma = getattr(torch, "_standard_gamma", None)
sample_dirichlet = getattr(torch, "_sample_dirichlet", None)


def is_watched() -> bool:
    """Whether a compiler, tracer, transform or mode follows the operations. It sees no kernel."""
    if MISSING:
        return is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined]
    # Not `is_compiling()`, which holds in all threads while one compiles. Export shows as a mode.
    return bool(
        is_dynamo_compiling()
        or _C._is_tracing()
        or _C._len_torch_dispatch_stack()
        or _is_transformed()
    )


def is_compiled(*tensors: Tensor | None) -> bool:
    """Whether `torch.compile` follows the operations and nothing else does, on ordinary tensors."""
    if MISSING or not is_dynamo_compiling():
        return False
    # In torch 2.11, Dynamo takes `is_exporting()` for true in every compilation.
    if torch.compiler._is_exporting_flag or _is_transformed():
        return False
    return all(tensor is None or type(tensor) in _ORDINARY_TYPES for tensor in tensors)


def _is_transformed() -> bool:
    return (
        _C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or (_C._is_torch_function_mode_enabled() and _any_mode_but_default_device())
    )


def needs_plain_torch(*tensors: Tensor | None) -> bool:
    """Whether the call may be watched, or a tensor is more than its memory shows to a kernel."""
    if MISSING or is_watched():
        return True
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in _ORDINARY_TYPES or not _C._has_storage(tensor) or tensor.is_neg()
        ):
            return True
    return False


def surely(condition: Any) -> bool:
    """A comparison of sizes. False if a compiler cannot decide it, as when a mask set a size."""
    if condition is True or condition is False:
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # slow to import

    return guard_or_false(condition)


def any_autocast_enabled() -> bool:
    """Whether autocast may be on for some device."""
    if MISSING:
        return any(torch.is_autocast_enabled(kind) for kind in ("cpu", "cuda", "mps", "xpu"))
    # Torch's own test forgets MPS.
    return _C._is_any_autocast_enabled() or (_HAS_MPS and torch.is_autocast_enabled("mps"))


def unviewed(y: Tensor) -> Tensor:
    """Among several processes, `y` as no view to autograd. Its base must serve nothing else.

    An activation in place on a view drops the view's hooks, by which FSDP2 gathers the weights for
    the backward pass. A lone process is spared the extra step.
    """
    if MISSING or is_dynamo_compiling() or type(y) is not Tensor or not y._is_view():
        return y
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    if not (is_distributed and y.requires_grad) or is_watched():
        return y
    return torch.ops.aten._unsafe_view.default(y, y.shape)


def is_lazy_zero(gradient: Tensor) -> bool:
    """Whether autograd has passed zeros that have no memory."""
    return gradient._is_zerotensor()


def _any_mode_but_default_device() -> bool:
    modes = torch.overrides._get_current_function_mode_stack()
    return any(type(mode).__name__ != "DeviceContext" for mode in modes)


def untraced(check: Callable[_P, _R]) -> Callable[_P, _R]:
    """Hide a check from `jit.trace`, under which sizes are tensors and comparing them warns."""

    @functools.wraps(check)
    def run(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if MISSING or is_dynamo_compiling() or not _C._is_tracing():
            return check(*args, **kwargs)
        state = _C._get_tracing_state()
        _C._set_tracing_state(None)  # type: ignore[attr-defined]
        try:
            return check(*args, **kwargs)
        finally:
            _C._set_tracing_state(state)  # type: ignore[attr-defined]

    return run


def uncompiled(backward: Callable[[Any, Tensor], _R]) -> Callable[[Any, Tensor], _R]:
    """Hide an eager backward pass from Dynamo, which meets it if compiled code starts it."""

    @functools.wraps(backward)
    def run(ctx: Any, dy: Tensor) -> _R:
        # Only then, because `disable` imports Dynamo.
        return (torch.compiler.disable(backward) if is_dynamo_compiling() else backward)(ctx, dy)

    return run


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Tensor]:
    """`function.apply` less its 5 µs of preparation for the transforms that never reach it."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def parameter(module: nn.Module, name: str) -> Any:
    """`getattr(module, name)`, ten times faster unless pruning or the like has moved it."""
    parameters = module._parameters
    return parameters[name] if name in parameters else getattr(module, name)


def child(module: nn.Module, name: str) -> Any:
    """`getattr(module, name)` for a submodule, ten times faster."""
    modules = module._modules
    return modules[name] if name in modules else getattr(module, name)


def is_plain_linear(module: nn.Module) -> bool:
    """Whether calling `module` does nothing but multiply by its weight."""
    return (
        type(module) is nn.Linear
        and parameter(module, "bias") is None
        and runs_only_forward(module)
    )


def runs_only_forward(module: nn.Module) -> bool:
    """Whether calling `module` surely runs the `forward` of its class, and no hook."""
    return not (
        MISSING
        or "forward" in module.__dict__
        or module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or module_globals._global_forward_hooks
        or module_globals._global_forward_pre_hooks
        or module_globals._global_backward_hooks
        or module_globals._global_backward_pre_hooks
    )


def call_changers(module: nn.Module) -> list[Any]:
    """What was attached to this one module to change its calls: hooks, or another `forward`."""
    tables = module._forward_pre_hooks, module._forward_hooks
    found = [
        hook
        for table in (*tables, module._backward_pre_hooks, module._backward_hooks)
        for hook in table.values()
    ]
    found += [module.forward] if "forward" in module.__dict__ else []
    return [hook for hook in found if hook is not _marker_hook]


def hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    """The dictionaries that hold the hooks around a call, and their options."""
    return [
        table
        for name, table in vars(module).items()
        if name.startswith(("_forward_", "_backward_")) and isinstance(table, dict)
    ]


def remove_hooks(module: nn.Module, which: Callable[[Any], bool]) -> None:
    tables = hook_tables(module)
    for key in [key for table in tables for key, hook in table.items() if which(hook)]:
        for table in tables:
            table.pop(key, None)
    for key, wrapped in list(module._load_state_dict_pre_hooks.items()):
        if which(getattr(wrapped, "hook", wrapped)):
            del module._load_state_dict_pre_hooks[key]


_MARKER_KEY = -1  # torch numbers its own hooks from 0


def _marker_hook(module: nn.Module, args: tuple[Any, ...]) -> None:
    return None


class NeverBypassed(nn.Module):
    """A module whose `forward` torch's fused transformer path must not skip.

    In eval mode `nn.TransformerEncoderLayer` reads `linear1.weight` instead of calling `linear1`,
    unless some submodule has a hook. So this one carries an idle hook, which is never pickled.
    """

    def __init__(self) -> None:
        super().__init__()
        self._forward_pre_hooks[_MARKER_KEY] = _marker_hook

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state["_forward_pre_hooks"] = hooks = state["_forward_pre_hooks"].copy()
        hooks.pop(_MARKER_KEY, None)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._forward_pre_hooks[_MARKER_KEY] = _marker_hook
