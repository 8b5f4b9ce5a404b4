"""How each of torch's layers is read as steps: from its module, and from a call of its function.

`accelerate` reads modules, and `Ensemble` reads calls. A reader returns None for what it does not
understand.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .._op.description import Members, Step, StepKind, Steps, Tensors
from .._torch.modules import PARAMETERS
from .._torch.patches import expect

# What one layer computes. One that changes nothing, such as an idle dropout, has no steps.
Reading: TypeAlias = tuple[Steps, Tensors]
State: TypeAlias = dict[str, Any]  # A module's `__dict__`.
ModuleReader: TypeAlias = Callable[[State], Reading | None]

_NO_TENSOR = (None,)
# In a call that an `Ensemble` makes, each tensor has the members along dim 0, and so has x.
_ENSEMBLE = Members("blocked")


class Readers(NamedTuple):
    name: str  # That of the function which the module calls.
    from_module: ModuleReader
    from_call: Callable[..., Reading | None]  # It takes the arguments that follow the input.
    aliases: tuple[object, ...] = ()  # Other functions than the one in `F`.


def weight_and_bias(first: Step, promotes: bool = False) -> ModuleReader:
    """For a module with these two parameters, of which the bias may be None."""
    alone, both = (first,), (first, Step("shift", members=first.members, promotes=promotes))

    def reader(state: State) -> Reading | None:
        own = state[PARAMETERS]
        # Some classes keep a missing bias as a plain attribute.
        weight, bias = own["weight"], None if state.get("bias", 0) is None else own["bias"]
        if weight is None:
            return None
        return (alone, (weight,)) if bias is None else (both, (weight, bias))

    return reader


_LINEAR = Step("product", members=_ENSEMBLE), Step("shift", members=_ENSEMBLE)


def _call_of_linear(weight: Tensor, bias: Tensor | None = None) -> Reading:
    return (_LINEAR[:1], (weight,)) if bias is None else (_LINEAR, (weight, bias))


# A norm's scale and shift: without members, in a stacked norm, and in an `Ensemble`.
_PLAIN_AFFINE, _STACKED_AFFINE, _ENSEMBLE_AFFINE = (
    (Step("scale", members=members), Step("shift", members=members))
    for members in (None, Members("stacked", broadcasts=True), _ENSEMBLE)
)


def _with_affine(norm: Step, affine: tuple[Step, Step], weight: Any, bias: Any) -> Reading:
    if bias is None:
        return ((norm,), _NO_TENSOR) if weight is None else ((norm, affine[0]), (None, weight))
    if weight is None:
        return (norm, affine[1]), (None, bias)
    return (norm, affine[0], affine[1]), (None, weight, bias)


def stacked_norm(stacks: int, width: int, eps: float, weight: Any, bias: Any) -> Reading:
    norm = Step("norm", float(eps), Members("stacked", True, None, stacks), width)
    return _with_affine(norm, _STACKED_AFFINE, weight, bias)


def _layer_norm(state: State) -> Reading | None:
    own, shape, eps = state[PARAMETERS], state["normalized_shape"], state["eps"]
    if len(shape) != 1:
        return None
    if "n_stacks" in state:
        return stacked_norm(state["n_stacks"], shape[0], eps, own["weight"], own["bias"])
    norm = Step("norm", float(eps), None, shape[0])
    return _with_affine(norm, _PLAIN_AFFINE, own["weight"], own["bias"])


def _call_of_layer_norm(shape: Any, weight: Any, bias: Any, eps: float) -> Reading | None:
    if len(shape) != 1:
        return None
    return _with_affine(Step("norm", float(eps), None, shape[0]), _ENSEMBLE_AFFINE, weight, bias)


def dropout(kind: StepKind, p: object, training: bool) -> Reading | None:
    if not isinstance(p, (int, float)) or not 0 <= p < 1:
        return None
    return ((Step(kind, float(p)),), _NO_TENSOR) if training and p else ((), ())


def _activation(kind: StepKind, name: str, number: str | None = None, *aliases: object) -> Readers:
    """`number` names an attribute of the module, and an argument of the function."""
    if number is None:
        reading = (Step(kind),), _NO_TENSOR
        return Readers(name, lambda state: reading, lambda *, inplace=False: reading, aliases)

    def read(given: State) -> Reading:
        return (Step(kind, float(given[number])),), _NO_TENSOR

    return Readers(name, read, lambda **arguments: read(arguments), aliases)


_GELUS: dict[str, Reading] = {
    "none": ((Step("gelu"),), _NO_TENSOR),
    "tanh": ((Step("tanh gelu"),), _NO_TENSOR),
}
READERS: dict[type[nn.Module], Readers] = {
    nn.Linear: Readers("linear", weight_and_bias(Step("product")), _call_of_linear),
    nn.LayerNorm: Readers("layer_norm", _layer_norm, _call_of_layer_norm),
    nn.Dropout: Readers(
        "dropout",
        lambda state: dropout("masked dropout", state["p"], state["training"]),
        lambda p, training, inplace: dropout("seeded dropout", p, training),
    ),
    nn.ReLU: _activation("relu", "relu", None, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_),
    nn.LeakyReLU: _activation("leaky relu", "leaky_relu", "negative_slope"),
    nn.ELU: _activation("elu", "elu", "alpha"),
    nn.GELU: Readers(
        "gelu",
        lambda state: _GELUS[state["approximate"]],
        lambda approximate="none": _GELUS[approximate],
    ),
    nn.SiLU: _activation("silu", "silu"),
    nn.Mish: _activation("mish", "mish"),
    nn.Tanh: _activation("tanh", "tanh", None, torch.tanh, Tensor.tanh),
}
CALL_READERS = {
    function: readers.from_call
    for readers in READERS.values()
    for function in (getattr(F, readers.name), *readers.aliases)
}
for _cls, _readers in READERS.items():
    expect(_cls, _readers.name)
