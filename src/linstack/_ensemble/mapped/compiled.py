"""An `Ensemble` under `torch.compile`.

Dynamo traces torch's own vmap, which has none of our guards. So a rehearsal on real tensors first
shows that the call needs none. Any other call breaks the graph, and runs as it does uncompiled.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ..._core import compiled
from ..._core.selection import forced
from ..._op.spec import Operands, Spec
from ..._torch import operators
from ..._torch.calls import any_autocast_enabled, surely
from ..._torch.tracing import UNAVAILABLE, eagerly
from ..containers import map_tensors, tensor_leaves
from .request import Request
from .running import rehearse, standing_obstacle


def names_to_trace(ensemble: Any, *parts: Any) -> tuple[str, ...] | None:
    """The names of the stacked tensors, or None if the call is not to be traced.

    This runs while Dynamo traces, on real objects. The `parts` are those of a `Request`.
    """
    if any(part is UNAVAILABLE for part in (ensemble, *parts)):
        return None
    survey = ensemble._survey()
    if standing_obstacle(survey) or not (tensors := survey.tensors()):
        return None
    attempt, obstacle = eagerly(lambda: rehearse(survey, Request(*parts), None))
    if obstacle or not attempt.suits_plain_vmap:
        return None
    return tuple(f"{path}.{name}" if path else name for path, _, name in tensors)


def traced(stacked: nn.Module, names: Sequence[str], request: Request) -> Any:
    caller, outputs = _Caller(stacked), []

    def member(rows: dict[str, Tensor], data: list[Tensor]) -> list[Tensor]:
        own = request.with_rows(data)
        with _Substitutes():
            outputs.append(torch.func.functional_call(caller, rows, (own,), tie_weights=False))
        return tensor_leaves(outputs[0])

    tensors = {f"model.{name}": _tensor_named(stacked, name) for name in names}
    # Under vmap no tensor seems to need a gradient, so in eval mode these would take a path without
    # one. Training mode with no dropout computes the same. Dynamo only traces these assignments.
    kinds = nn.MultiheadAttention, nn.TransformerEncoderLayer
    idle: list[Any] = [m for m in stacked.modules() if isinstance(m, kinds) and not m.training]
    rates = [(m, m.dropout) for m in idle if isinstance(m, nn.MultiheadAttention)]
    _pose(idle, True, [(module, 0.0) for module, _ in rates])
    found = torch.vmap(member, randomness="different")(tensors, request.mapped())
    _pose(idle, False, rates)
    copies = iter([y.clone(memory_format=torch.contiguous_format) for y in found])
    return map_tensors(lambda _: next(copies), outputs[0])


def _pose(modules: list[Any], training: bool, rates: list[tuple[Any, float]]) -> None:
    for module in modules:
        module.training = training
    for module, rate in rates:
        module.dropout = rate


def _tensor_named(model: Any, name: str) -> Tensor:
    for part in name.split("."):
        model = getattr(model, part)
    return model


class _Caller(nn.Module):
    """`functional_call` reaches only `forward`."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, request: Request) -> object:
        return request(self.model)


class _Substitutes(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        if function is F.linear and not any_autocast_enabled():
            return _linear(*args, **kwargs or {})
        return (_embedding if function is F.embedding else function)(*args, **kwargs or {})


def _embedding(
    input: Tensor, weight: Tensor, padding_idx: int | None = None, *_: Any, **__: Any
) -> Tensor:
    """vmap's own rule is wrong, as `rules.py` explains."""
    y = weight[input]
    if padding_idx is None:
        return y
    return torch.where((input == padding_idx % weight.shape[0])[..., None], y.detach(), y)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    has_usual_shapes = weight.dim() == 2 and (bias is None or bias.shape == weight.shape[:1])
    if not (has_usual_shapes and input.is_floating_point() and surely(input.numel() > 0)):
        return F.linear(input, weight, bias)
    return _member_linear(forced.name, input, weight, bias)


def _for_all_members(info: Any, dims: Any, backend: str, *tensors: Any) -> tuple[Tensor, int]:
    """The operator's rule for vmap. It runs after Dynamo, as the compiler traces the graph."""
    members = info.batch_size
    if dims[2] is None or backend == "reference":
        return torch.vmap(F.linear, tuple(dims[1 : len(tensors) + 1]))(*tensors), 0
    x, weight, *bias = (
        t.expand(members, *t.shape) if dim is None else t.movedim(dim, 0)
        for t, dim in zip(tensors, dims[1:], strict=False)
        if t is not None
    )
    rows = x.reshape(members, -1, x.shape[-1]).transpose(0, 1)
    operands = Operands(rows, weight, bias=bias[0] if bias else None)
    y = compiled.run(backend, Spec("stacked", members), operands).transpose(0, 1)
    return y.contiguous().view(*x.shape[:-1], weight.shape[1]), 0


_member_linear = operators.composite(
    "member_linear",
    "(str backend, Tensor x, Tensor weight, Tensor? bias) -> Tensor",
    lambda backend, x, weight, bias: F.linear(x, weight, bias),
)
operators.add_vmap_rule(_member_linear, _for_all_members)
