"""Looks at a call while `torch.compile` traces it, through private parts of Dynamo.

With `fullgraph=True`, this is the only way to check a `BatchEnsemble` on real tensors. It also
tells both kinds of ensemble whether they may break the graph, which is faster.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from . import operators
from .notices import say_once

_R = TypeVar("_R")


def while_compiling(function: Callable[..., _R], *arguments: Any) -> _R | None:
    """Under Dynamo, call `function` once, as the code is traced. It adds no operation and no guard.

    It gets real arguments. A tensor that the traced code computes has no values yet, and is made
    up. For an argument that cannot be had at all, it gets `UNAVAILABLE`. It returns a constant.
    """
    from torch._dynamo.comptime import comptime

    result = None
    comptime(_call_while_compiling)
    return result


def may_break_graph() -> bool:
    """Under Dynamo. It may not with `fullgraph=True`, nor in an export."""
    from torch._dynamo.comptime import comptime

    result = False
    comptime(_ask_about_breaks)
    return result


def _ask_about_breaks(context: Any) -> None:
    from torch._dynamo.variables import ConstantVariable

    if ask := getattr(context, "_i_will_not_complain_if_bc_breaks_InstructionTranslator", None):
        root = ask().output.root_tx
        is_whole = getattr(root, "one_graph", True) or getattr(root, "error_on_graph_break", False)
        ask().symbolic_locals["result"] = ConstantVariable.create(not is_whole)


UNAVAILABLE: Any = object()


def _call_while_compiling(context: Any) -> None:
    from torch._dynamo.variables import ConstantVariable

    if not hasattr(context, "_i_will_not_complain_if_bc_breaks_InstructionTranslator"):
        return say_once(
            f"in torch {torch.__version__}, linstack cannot look at a call while it is compiled. "
            "A BatchEnsemble then runs member by member"
        )
    tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    frame = {"L": tracer.output.root_tx.f_locals, "G": tracer.output.root_tx.f_globals}

    def real(variable: Any) -> Any:
        variable = variable.realize() if variable.source is None else variable
        if variable.source is not None:
            return eval(variable.source.name, frame)  # The name is an expression in L and G.
        kind = variable.python_type()
        if kind is dict:
            return {key: real(item) for key, item in variable.keys_as_python_constant().items()}
        if issubclass(kind, (list, tuple)):
            return getattr(kind, "_make", kind)(map(real, variable.items))
        if variable.is_python_constant():
            return variable.as_python_constant()
        return _made_up(variable.as_proxy().node.meta["example_value"])

    def real_or_unavailable(variable: Any) -> Any:
        try:
            return real(variable)
        except Exception:
            return UNAVAILABLE

    variables = tracer.symbolic_locals
    result = real(variables["function"])(*map(real_or_unavailable, variables["arguments"].items))
    variables["result"] = ConstantVariable.create(result)


def _made_up(fake: Any) -> Any:
    """Floats between 0 and 1 suit most models. No integers would be both valid and varied."""
    if not isinstance(fake, Tensor):
        return fake.node.hint if hasattr(fake, "node") else fake
    values = torch.empty([*map(_made_up, fake.shape)], dtype=fake.dtype, device=fake.device)
    values.uniform_(0.1, 0.9, generator=torch.Generator(fake.device))
    return values.requires_grad_(fake.requires_grad)


def _raise(tensor: Tensor, message: str) -> Tensor:
    raise ValueError(message)


# Dynamo would turn a `raise` in traced code into an error of its own, so an operator raises.
refuse = operators.opaque(
    "refuse", "(Tensor x, str message) -> Tensor", _raise, lambda x, message: torch.empty_like(x)
)
