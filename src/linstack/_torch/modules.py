"""Reads and edits the private tables in which a module keeps its parameters and hooks."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as module_globals
from torch.nn.utils import parametrize

from .calls import is_jit_traced
from .names import HOOK_TABLES
from .patches import EXPECTED

# A table that we cannot find counts as one with a hook in it.
_GLOBAL_HOOKS = [getattr(module_globals, f"_global{name}", True) for name in HOOK_TABLES]

# The keys of these tables in a module's `__dict__`.
PARAMETERS, BUFFERS, CHILDREN = "_parameters", "_buffers", "_modules"
CALL = "_call_impl"  # The method that runs a module's hooks and its `forward`.
GET_NAME = "_get_name"
# The attributes that every module has.
BOOKKEEPING = frozenset({*vars(nn.Module()), "_call_impl", "_compiled_call_impl"})


def attributes(module: nn.Module, *names: str) -> list[Any]:
    """`getattr` for each name, but ten times faster for parameters and children."""
    parameters, children = module._parameters, module._modules
    found: list[object] = []
    for name in names:
        if name in parameters:
            found.append(parameters[name])
        else:
            found.append(children[name] if name in children else getattr(module, name))
    return found


def first_inside(module: nn.Module, kind: type) -> Any:
    """The first of `module.modules()` of this kind, or None. This is several times faster."""
    if isinstance(module, kind):
        return module
    for child in module._modules.values():
        if child is not None and (found := first_inside(child, kind)) is not None:
            return found
    return None


def children_in_turn(module: nn.Module) -> list[Any]:
    """Unlike `children()`, this has a child as often as it is held."""
    return list(module._modules.values())


def bare_weight(module: nn.Module, kind: type, allows_bias: bool = False) -> Tensor | None:
    """The module's weight, if calling it surely runs the `forward` of `kind` and no hook."""
    if (
        type(module) is not kind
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


def any_global_hook() -> bool:
    return any(_GLOBAL_HOOKS)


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


def has_only_pre_hook(module: nn.Module, hook: object) -> bool:
    """Whether a call of the module would run just this and `forward`, and no tracer notes calls."""
    if is_dynamo_compiling() or is_jit_traced() or any(_GLOBAL_HOOKS):
        return False
    before, after, before_backward, after_backward = _hooks_of(module)
    return not (after or before_backward or after_backward) and [*before.values()] == [hook]


def call_changers(module: nn.Module) -> list[object]:
    """What was attached to this one module to change its calls: hooks, or another `forward`."""
    return call_hooks(module) + ([module.forward] if "forward" in module.__dict__ else [])


def call_hooks(module: nn.Module) -> list[object]:
    return [h for table in _hooks_of(module) for h in table.values() if h is not _marker_hook]


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def is_compiled(module: nn.Module) -> bool:
    """By TorchScript, `torch.compile` or its own `compile`."""
    has_own_call = module.__dict__.get("_compiled_call_impl") is not None
    return has_own_call or is_scripted(module) or is_compiled_wrapper(module)


def is_scripted(module: nn.Module) -> bool:
    return isinstance(module, getattr(torch.jit, "ScriptModule", ()))


def is_compiled_wrapper(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules


def set_call(module: nn.Module, call: Callable[..., Any]) -> None:
    """Make a call of this one module go to `call`, before any hook."""
    module.__dict__["_call_impl"] = call


def usual_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return type(module)._call_impl(module, *args, **kwargs)


def hooks_by_table(module: nn.Module) -> list[tuple[str, Any]]:
    """Each table that has hooks around a call, with its name."""
    state = module.__dict__
    return [(name, state[name]) for name in HOOK_TABLES if state[name]]


def tables(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """Its parameters, its buffers and its other attributes."""
    return module._parameters, module._buffers, module.__dict__


def children_table(module: nn.Module) -> dict[str, Any]:
    return module._modules


def set_children(module: nn.Module, children: dict[str, nn.Module]) -> None:
    module.__dict__["_modules"] = children


def tables_of_calls(module: nn.Module) -> list[dict[Any, Any]]:
    """Its children, and its hooks around a call."""
    return [module._modules, *_hooks_of(module)]


def replicas_of(modules: Iterable[nn.Module]) -> dict[int, Any]:
    """For each module's id, a shallow copy that has tables of its own for tensors and children.

    A child that is among `modules` gives way to its copy. The hooks are shared, later ones too.
    """
    found = {id(module): module for module in modules}
    replicas = {key: object.__new__(type(module)) for key, module in found.items()}
    for key, module in found.items():
        state = replicas[key].__dict__
        state.update(module.__dict__)
        for name in ("_call_impl", "_compiled_call_impl"):  # They would call the original.
            state.pop(name, None)
        state["_parameters"], state["_buffers"] = {**state["_parameters"]}, {**state["_buffers"]}
        children = state["_modules"].items()
        state["_modules"] = {name: replicas.get(id(child), child) for name, child in children}
        if "_orig_mod" in state["_modules"]:
            state["forward"] = state["_modules"]["_orig_mod"]
    return replicas


def stand_in(module: nn.Module, cls: type, changes: dict[str, object]) -> Any:
    """A module of this class that shares all that `module` holds, except for these attributes."""
    other: Any = object.__new__(cls)
    for name, value in (module.__dict__ | changes).items():
        if name != "forward":
            object.__setattr__(other, name, value)
    return other


def has_state(module: nn.Module) -> bool:
    """While it is being unpickled, it may have none yet."""
    return "_modules" in module.__dict__


def is_whole(module: nn.Module) -> bool:
    """Whether the module and all that are inside it have their state."""
    return has_state(module) and all(c is None or is_whole(c) for c in module._modules.values())


def replace_tensor_tables(module: nn.Module, parameters: Any, buffers: Any) -> None:
    module.__dict__.update(_parameters=parameters, _buffers=buffers)


def add_state_hooks(
    replica: nn.Module, after_saving: Callable[..., None], before_loading: Callable[..., None]
) -> None:
    """The module that was copied does not get them."""
    state = replica.__dict__
    state["_state_dict_hooks"] = {_MARKER_KEY: after_saving, **state["_state_dict_hooks"]}
    loading = state["_load_state_dict_pre_hooks"]
    state["_load_state_dict_pre_hooks"] = {_MARKER_KEY: before_loading, **loading}


def set_has_one_input_weight(attention: nn.MultiheadAttention, has_one: bool) -> None:
    attention._qkv_same_embed_dim = has_one


def reset_method(module: nn.Module) -> Callable[[], object] | None:
    """Torch's attention and transformer keep theirs private."""
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


def caches_parametrizations() -> bool:
    """Within `parametrize.cached()`, a copy of a module gets the weight of the original."""
    return bool(getattr(parametrize, "_cache_enabled", True))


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


_MARKER_KEY = -1  # Torch numbers its own hooks from 0.


def _marker_hook(module: nn.Module, args: tuple[object, ...]) -> None:
    return None


_hooks_of = operator.attrgetter(*HOOK_TABLES)
_ONLY_THE_MARKER: object = {_MARKER_KEY: _marker_hook}, {}, {}, {}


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
        is_special = is_dynamo_compiling() or is_jit_traced() or any(_GLOBAL_HOOKS)
        if is_special or _hooks_of(self) != _ONLY_THE_MARKER:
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


def torchs_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """What `CALL` does unless a class replaces it."""
    return nn.Module._call_impl(module, *args, **kwargs)


def count_as_a_parameter(tensor: Any, like: Tensor) -> None:
    """Make `isinstance(tensor, nn.Parameter)` say what it says of `like`, for a subclass."""
    tensor._is_param = isinstance(like, nn.Parameter)
