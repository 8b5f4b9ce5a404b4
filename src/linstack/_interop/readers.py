"""Reads a module as the steps of a chain. This happens at every call, so any change is honoured.

A reader gets the module's `__dict__`, and returns None for a module that it does not understand.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

from torch import Tensor, nn

from .._known.code import Code
from .._layers.batch_linear import BatchLinear
from .._layers.rank_one import in_dtype_of, observed
from .._layers.stacked_linear import StackedLinearLayer
from .._layers.stacked_norm import StackedLayerNorm
from .._op.chain import GELUS, Kind, Layer, Members, Step, norm_layer
from .._torch.modules import bare_state
from .._torch.patches import patched_function

State: TypeAlias = dict[str, Any]
Reading: TypeAlias = tuple[Layer, tuple[Tensor | None, ...]]
Reader: TypeAlias = Callable[[State], Reading | None]

# A subclass is another key, because it may compute anything. Each class comes with the `forward`
# that its reader describes, and a foreign class with its code, in case someone replaces those.
_READERS: dict[type, tuple[object, Reader, Code | None, type]] = {}
_NO_TENSOR = (None,)


def register(
    cls: type[nn.Module], reader: Reader, code: Code | None = None, stands_for: type | None = None
) -> None:
    """`stands_for` is the class under which `patched_function` knows what this one calls."""
    _READERS[cls] = cls.forward, reader, code, stands_for or cls


def is_known(module: nn.Module) -> bool:
    return type(module) in _READERS


def read(module: nn.Module) -> Reading | None:
    """The module's steps and their tensors, if calling it would do just that and run no hook."""
    cls = type(module)
    if cls not in _READERS:
        return None
    (forward, reader, code, stands_for), state = _READERS[cls], bare_state(module)
    if state is None or cls.forward is not forward or patched_function(stands_for):
        return None
    if code is not None and (code.replaced_function() or code.own_method_of(module)):
        return None
    try:
        return reader(state)
    except KeyError:  # FSDP1, for one, replaces parameters by plain attributes.
        return None


def weight_and_bias(first: Step, promotes: bool = False) -> Reader:
    """For a module with these two parameters, of which the bias may be None."""
    alone, both = (first,), (first, Step("shift", members=first.members, promotes=promotes))

    def reader(state: State) -> Reading | None:
        own = state["_parameters"]
        # Some classes keep a missing bias as a plain attribute.
        weight, bias = own["weight"], None if state.get("bias", 0) is None else own["bias"]
        if weight is None:
            return None
        return (alone, (weight,)) if bias is None else (both, (weight, bias))

    return reader


def weight_alone(step: Step) -> Reader:
    return lambda state: ((step,), (state["_parameters"]["weight"],))


def _around_a_linear(state: State, members: Members, promotes: bool) -> Reading | None:
    child, own = read(state["_modules"]["linear"]), state["_parameters"]
    r, s, bias = own["r_group"], own["s_group"], own["bias"]
    if child is None or child[0] != (_PRODUCT,) or r is None or s is None:
        return None
    scale, weight = Step("scale", 0.0, members, None, promotes), child[1][0]
    if not promotes and weight is not None and r.dtype is not weight.dtype:
        r, s = in_dtype_of(weight, r, s)
    if bias is None:
        return (scale, _PRODUCT, scale), (r, weight, s)
    return (scale, _PRODUCT, scale, Step("shift", 0.0, members, None, promotes)), (
        r,
        weight,
        s,
        bias,
    )


def _batch_linear(state: State) -> Reading | None:
    if observed.by is not None:
        return None
    members = Members(state.get("member_dim", 0), broadcasts=True)
    return _around_a_linear(state, members, promotes=False)


def rank_one_in_blocks(state: State) -> Reading | None:
    if len(state["_parameters"]["r_group"]) != state["num_estimators"]:
        return None
    return _around_a_linear(state, Members(0, rank=2), promotes=True)


def rank_one_along_dim_1(state: State) -> Reading | None:
    """The older TabM may leave out either scale, and share the bias."""
    own = state["_parameters"]
    r, s, bias = own["r"], own["s"], own["bias"]
    if r is None and s is None:
        return None  # No step would be left to insist on three dimensions.
    shift = _SHARED_SHIFT if bias is not None and bias.dim() == 1 else _SHIFT_ALONG_1
    pairs = (_SCALE_ALONG_1, r), (_PRODUCT, own["weight"]), (_SCALE_ALONG_1, s), (shift, bias)
    present = [pair for pair in pairs if pair[1] is not None]
    return tuple([step for step, _ in present]), tuple([tensor for _, tensor in present])


def layer_norm(state: State) -> Reading | None:
    own, shape = state["_parameters"], state["normalized_shape"]
    if len(shape) != 1 or (own["weight"] is None and own["bias"] is not None):
        return None
    return norm_layer(state["eps"], shape[0], own["weight"], own["bias"], state.get("n_stacks"))


def dropout_as(kind: Kind) -> Reader:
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


_PRODUCT, _SHARED_SHIFT = Step("product"), Step("shift", promotes=True)
_SCALE_ALONG_1 = Step("scale", members=Members(-2, broadcasts=True, rank=3), promotes=True)
_SHIFT_ALONG_1 = _SCALE_ALONG_1._replace(kind="shift")
linear = weight_and_bias(_PRODUCT)
for _cls, _reader in {
    nn.Linear: linear,
    StackedLinearLayer: weight_and_bias(Step("product", members=Members(-2, broadcasts=True))),
    BatchLinear: _batch_linear,
    nn.LayerNorm: layer_norm,
    StackedLayerNorm: layer_norm,
    nn.Dropout: dropout_as("masked dropout"),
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
