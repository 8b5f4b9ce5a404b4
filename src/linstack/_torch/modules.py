"""Reads and edits the private tables in which a module keeps its tensors and children."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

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


def tables(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """Its parameters, its buffers and its other attributes."""
    return module._parameters, module._buffers, module.__dict__


def children_table(module: nn.Module) -> dict[str, Any]:
    return module._modules


def set_children(module: nn.Module, children: dict[str, nn.Module]) -> None:
    module.__dict__["_modules"] = children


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


def set_has_one_input_weight(attention: nn.MultiheadAttention, has_one: bool) -> None:
    attention._qkv_same_embed_dim = has_one


def reset_method(module: nn.Module) -> Callable[[], object] | None:
    """Torch's attention and transformer keep theirs private."""
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


def caches_parametrizations() -> bool:
    """Within `parametrize.cached()`, a copy of a module gets the weight of the original."""
    return bool(getattr(parametrize, "_cache_enabled", True))


def count_as_a_parameter(tensor: Any, like: Tensor) -> None:
    """Make `isinstance(tensor, nn.Parameter)` say what it says of `like`, for a subclass."""
    tensor._is_param = isinstance(like, nn.Parameter)
