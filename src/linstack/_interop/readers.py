"""Reads a module as the steps of a chain. This happens at every call, so any change is honoured.

A reader gets the module's `__dict__`, and returns None for a module that it does not understand.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

from torch import Tensor, nn

from .._layers.batch_linear import BatchLinear
from .._layers.rank_one import observed
from .._layers.stacked_linear import StackedLinearLayer
from .._layers.stacked_norm import StackedLayerNorm
from .._op.chain import GELUS, Kind, Layer, Members, Step, norm_layer
from .._torch.modules import bare_state

State: TypeAlias = dict[str, Any]
Reading: TypeAlias = tuple[Layer, tuple[Tensor | None, ...]]
Reader: TypeAlias = Callable[[State], Reading | None]

# A subclass is another key, because it may compute anything. Each class comes with the `forward`
# that its reader describes, in case someone replaces that.
_READERS: dict[type, tuple[object, Reader]] = {}
_NO_TENSOR = (None,)


def register(cls: type[nn.Module], reader: Reader) -> None:
    _READERS[cls] = cls.forward, reader


def is_known(module: nn.Module) -> bool:
    return type(module) in _READERS


def read(module: nn.Module, fast_dropout: bool = False) -> Reading | None:
    """The module's steps and their tensors, if calling it would do just that and run no hook."""
    cls = type(module)
    if cls not in _READERS:
        return None
    (forward, reader), state = _READERS[cls], bare_state(module)
    if state is None or cls.forward is not forward:
        return None
    try:
        return _seeded_dropout(state) if fast_dropout and cls is nn.Dropout else reader(state)
    except KeyError:  # FSDP1, for one, replaces parameters by plain attributes.
        return None


def weight_and_bias(first: Step) -> Reader:
    """For a module with these two parameters, of which the bias may be None."""
    alone, both = (first,), (first, Step("shift", members=first.members))

    def reader(state: State) -> Reading | None:
        weight, bias = state["_parameters"]["weight"], state["_parameters"]["bias"]
        if weight is None:
            return None
        return (alone, (weight,)) if bias is None else (both, (weight, bias))

    return reader


def _rank_one(members: Members, weight: Any, r: Any, s: Any, bias: Any) -> Reading | None:
    if r is None or s is None:
        return None
    scale = Step("scale", 0.0, members)
    if bias is None:
        return (scale, _PRODUCT, scale), (r, weight, s)
    return (scale, _PRODUCT, scale, Step("shift", 0.0, members)), (r, weight, s, bias)


def _around_a_linear(state: State, members: Members) -> Reading | None:
    child, own = read(state["_modules"]["linear"]), state["_parameters"]
    if child is None or child[0] != (_PRODUCT,):
        return None
    return _rank_one(members, child[1][0], own["r_group"], own["s_group"], own["bias"])


def _batch_linear(state: State) -> Reading | None:
    if observed.by is not None:
        return None
    return _around_a_linear(state, Members(state.get("member_dim", 0), broadcasts=True))


def torch_uncertainty_batch_linear(state: State) -> Reading | None:
    if len(state["_parameters"]["r_group"]) != state["num_estimators"]:
        return None
    return _around_a_linear(state, Members(0, rank=2))


def tabm_linear_batch_ensemble(state: State) -> Reading | None:
    own = state["_parameters"]
    return _rank_one(Members(-2, True, 3), own["weight"], own["r"], own["s"], own["bias"])


def _layer_norm(state: State) -> Reading | None:
    own, shape = state["_parameters"], state["normalized_shape"]
    if len(shape) != 1 or (own["weight"] is None and own["bias"] is not None):
        return None
    return norm_layer(state["eps"], shape[0], own["weight"], own["bias"], state.get("n_stacks"))


def _dropout_as(kind: Kind) -> Reader:
    def reader(state: State) -> Reading | None:
        p = state["p"]
        if not isinstance(p, (int, float)) or not 0 <= p < 1:
            return None
        return ((Step(kind, float(p)),), _NO_TENSOR) if state["training"] and p else ((), ())

    return reader


def _constant(*steps: Step) -> Reader:
    reading = steps, _NO_TENSOR * len(steps)
    return lambda state: reading


def _with_number(kind: Kind, attribute: str) -> Reader:
    return lambda state: ((Step(kind, float(state[attribute])),), _NO_TENSOR)


def _gelu(state: State) -> Reading | None:
    kind = GELUS[state["approximate"]]
    return (Step(kind),), _NO_TENSOR


_PRODUCT = Step("product")
_seeded_dropout = _dropout_as("seeded dropout")
for _cls, _reader in {
    nn.Linear: weight_and_bias(_PRODUCT),
    StackedLinearLayer: weight_and_bias(Step("product", members=Members(-2, broadcasts=True))),
    BatchLinear: _batch_linear,
    nn.LayerNorm: _layer_norm,
    StackedLayerNorm: _layer_norm,
    nn.Dropout: _dropout_as("masked dropout"),
    nn.Identity: _constant(),
    nn.ReLU: _constant(Step("relu")),
    nn.LeakyReLU: _with_number("leaky relu", "negative_slope"),
    nn.ELU: _with_number("elu", "alpha"),
    nn.GELU: _gelu,
    nn.SiLU: _constant(Step("silu")),
    nn.Mish: _constant(Step("mish")),
    nn.Tanh: _constant(Step("tanh")),
}.items():
    register(_cls, _reader)
