"""Reads and edits the private tables in which a module keeps its hooks."""

import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import functional as F
from torch.nn.modules import module as module_globals

from .calls import is_jit_traced
from .modules import attributes
from .names import HOOK_TABLES
from .patches import EXPECTED, own_function

# A table that we cannot find counts as one with a hook in it.
_GLOBAL_HOOKS = [getattr(module_globals, f"_global{name}", True) for name in HOOK_TABLES]
_OF_A_LINEAR = {"weight", "bias"}
_LINEAR_FORWARD = own_function(nn.Linear, "forward")

_MARKER_KEY = -1  # Torch numbers its own hooks from 0.


def _marker_hook(module: nn.Module, args: tuple[object, ...]) -> None:
    return None


_hooks_of = operator.attrgetter(*HOOK_TABLES)


_ONLY_THE_MARKER: object = {_MARKER_KEY: _marker_hook}, {}, {}, {}


def any_global_hook() -> bool:
    return any(_GLOBAL_HOOKS)


def bare_weight(module: nn.Module, kind: type, allows_bias: bool = False) -> Tensor | None:
    """The module's weight, if calling it surely runs the `forward` of `kind` and no hook."""
    if (
        type(module) != kind  # noqa: E721  An accelerated class is equal to its base.
        or "forward" in module.__dict__
        or module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or any(_GLOBAL_HOOKS)
    ):
        return None
    for owner, name, function in EXPECTED[kind]:  # This is `patched_function`, without its call.
        if getattr(owner, name) is not function:
            return None
    own = module._parameters
    if "weight" in own and "bias" in own:
        weight, bias = own["weight"], own["bias"]
    else:
        weight, bias = attributes(module, "weight", "bias")
    return weight if allows_bias or bias is None else None


def bare_state(module: nn.Module) -> dict[str, Any] | None:
    """The module's `__dict__`, if a call runs its class's `forward` and no hook of its own."""
    state = module.__dict__
    # Dynamo notices a later change only of what is read as an attribute.
    if (
        module._forward_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or module.forward is state.get("forward")
        or state.get("_compiled_call_impl") is not None
    ):
        return None
    hooks = module._forward_pre_hooks
    return state if not hooks or (len(hooks) == 1 and _MARKER_KEY in hooks) else None


def call_directly(modules: list[nn.Module], x: Any) -> Any:
    """Call torch's own modules in turn, without the microseconds of its call and its `getattr`.

    There is no global hook, and nothing traces the calls.
    """
    for module in modules:
        if (state := bare_state(module)) is None:
            x = module(x)
        elif (
            type(module).forward is _LINEAR_FORWARD
            and (own := state["_parameters"]).keys() == _OF_A_LINEAR
        ):
            x = F.linear(x, own["weight"], own["bias"])
        else:
            x = module.forward(x)
    return x


def call_that_skips(may_skip: Callable[[nn.Module, object], bool]) -> Callable[..., Any]:
    """A method in place of torch's call, which passes by a single hook before it if it may."""

    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        hooks = module._forward_pre_hooks
        if (
            is_dynamo_compiling()
            or is_jit_traced()
            or any(_GLOBAL_HOOKS)
            or module._forward_hooks
            or module._backward_hooks
            or module._backward_pre_hooks
            or (hooks and not (len(hooks) == 1 and may_skip(module, *hooks.values())))
        ):
            return nn.Module._call_impl(module, *args, **kwargs)
        return module.forward(*args, **kwargs)

    return call


def call_changers(module: nn.Module) -> list[object]:
    """What was attached to this one module to change its calls: hooks, or another `forward`."""
    return call_hooks(module) + ([module.forward] if "forward" in module.__dict__ else [])


def call_hooks(module: nn.Module) -> list[object]:
    return [h for table in _hooks_of(module) for h in table.values() if h is not _marker_hook]


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def hooks_by_table(module: nn.Module) -> list[tuple[str, Any]]:
    """Each table that has hooks around a call, with its name."""
    state = module.__dict__
    return [(name, state[name]) for name in HOOK_TABLES if state[name]]


def tables_of_calls(module: nn.Module) -> list[dict[Any, Any]]:
    """Its children, and its hooks around a call."""
    return [module._modules, *_hooks_of(module)]


def hook_tables(module: nn.Module) -> list[dict[int, object]]:
    """The dictionaries that hold the hooks around a call, and their options."""
    return [
        table
        for name, table in vars(module).items()
        if name.startswith(("_forward_", "_backward_")) and isinstance(table, dict)
    ]


def remove_hooks(module: nn.Module, which: Callable[[object], bool]) -> None:
    tables = hook_tables(module)
    for key in [key for table in tables for key, hook in table.items() if which(hook)]:
        for table in tables:
            table.pop(key, None)
    for loading in (module._load_state_dict_pre_hooks, module._load_state_dict_post_hooks):
        for key, wrapped in list(loading.items()):
            if which(getattr(wrapped, "hook", wrapped)):
                del loading[key]


def add_state_hooks(
    replica: nn.Module, after_saving: Callable[..., None], before_loading: Callable[..., None]
) -> None:
    """The module that was copied does not get them."""
    state = replica.__dict__
    state["_state_dict_hooks"] = {_MARKER_KEY: after_saving, **state["_state_dict_hooks"]}
    loading = state["_load_state_dict_pre_hooks"]
    state["_load_state_dict_pre_hooks"] = {_MARKER_KEY: before_loading, **loading}


class NeverBypassed(nn.Module):
    """A module whose `forward` torch's fused transformer path must not skip.

    In eval mode `nn.TransformerEncoderLayer` reads `linear1.weight` instead of calling `linear1`,
    unless some submodule has a hook. So this one carries an idle hook, which is never pickled.
    """

    def __init__(self) -> None:
        super().__init__()
        self._forward_pre_hooks[_MARKER_KEY] = _marker_hook

    def _call_impl(self, *args: Any, **kwargs: Any) -> Any:
        # Torch's way of calling a module with hooks would add a fifth to a small call.
        is_followed = is_dynamo_compiling() or is_jit_traced() or any(_GLOBAL_HOOKS)
        if is_followed or _hooks_of(self) != _ONLY_THE_MARKER:
            return super()._call_impl(*args, **kwargs)
        return self.forward(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state["_forward_pre_hooks"] = hooks = state["_forward_pre_hooks"].copy()
        hooks.pop(_MARKER_KEY, None)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._forward_pre_hooks[_MARKER_KEY] = _marker_hook
