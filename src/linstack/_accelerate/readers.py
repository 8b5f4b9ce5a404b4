"""Reads a module as the steps of a chain. A call reads it anew, unless `repeats.py` knows it.

A reader gets the module's `__dict__`, and returns None for a module that it does not understand.
"""

import sys
from typing import NamedTuple

from torch import nn

from .._fusing.costs import LARGEST_PLAIN_WEIGHT
from .._fusing.steps import READERS, ModuleReader, Reading, State, weight_and_bias
from .._layers.batch_linear import BatchLinear
from .._layers.rank_one import in_dtype_of, observed
from .._layers.stacked_linear import StackedLinearLayer
from .._layers.stacked_norm import StackedLayerNorm
from .._op.context import note
from .._op.description import Members, Step, Steps, Tensors
from .._other_packages.fingerprints import Code
from .._torch.hooks import bare_state
from .._torch.modules import CHILDREN, PARAMETERS
from .._torch.patches import EXPECTED


class _Entry(NamedTuple):
    reader: ModuleReader
    # The functions that the reader describes, by owner and name, in case someone replaces them.
    functions: tuple[tuple[object, str, object], ...]
    code: Code | None  # Another package's class has more of those.


# A subclass is another key, because it may compute anything.
_REGISTERED: dict[type, _Entry] = {}
_STAND_INS: list[tuple[type, type]] = []  # Each comes with the base to which it is equal.
# The same classes for `repeats.py`. Each has all that its reading depends on outside the module,
# and the size of the largest tensor with which it can be part of a run.
CLASSES_BY_ID: dict[int, tuple[object, int]] = {}


def register(
    cls: type[nn.Module],
    reader: ModuleReader,
    code: Code | None = None,
    stands_for: type | None = None,
) -> None:
    """`stands_for` is the class under which `patched_function` knows what this one calls."""
    expected = EXPECTED.get(stands_for or cls, ())
    own = () if cls in EXPECTED else ((cls, "forward", cls.forward),)
    _add(cls, _Entry(reader, own + expected, code))


def register_stand_in(cls: type[nn.Module], base: type[nn.Module]) -> None:
    """For a class that is equal to its base, and so shares its entry."""
    _STAND_INS.append((cls, base))
    entry = _REGISTERED[base]
    for each in (base, cls):
        _add(each, entry._replace(functions=(*entry.functions, (cls, "forward", cls.forward))))


def _add(cls: type, entry: _Entry) -> None:
    _REGISTERED[cls] = entry
    places = [*entry.functions, *(entry.code.places(cls) if entry.code else ())]
    if cls is BatchLinear:
        places.append((observed, "by", None))
    is_plain = entry.reader is READERS[nn.Linear].from_module
    CLASSES_BY_ID[id(cls)] = tuple(places), LARGEST_PLAIN_WEIGHT if is_plain else sys.maxsize


def _entry_of(cls: type) -> _Entry | None:
    for stand_in, base in _STAND_INS:  # Dynamo looks up a class by its identity.
        if cls is stand_in:
            return _REGISTERED[base]
    return _REGISTERED.get(cls)


def is_known_class(cls: type) -> bool:
    return _entry_of(cls) is not None


def is_known(module: nn.Module) -> bool:
    return is_known_class(type(module))


def read(module: nn.Module) -> Reading | None:
    """The module's steps and their tensors, if calling it would do just that and run no hook."""
    entry = _entry_of(type(module))
    if entry is None or (state := bare_state(module)) is None:
        return None
    reader, functions, code = entry
    for owner, name, function in functions:
        if getattr(owner, name) is not function:
            return None
    if code is not None and (code.replaced_function() or code.own_method_of(module)):
        return None
    try:
        return reader(state)
    except KeyError:  # FSDP1, for one, replaces parameters by plain attributes.
        return None


def read_run(modules: list[nn.Module]) -> tuple[tuple[Steps, ...], Tensors]:
    """The steps of each of the leading modules that may run as a chain, and all their tensors."""
    layers: list[Steps] = []
    tensors: Tensors = ()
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
    return tuple(layers), tensors


def weight_alone(step: Step) -> ModuleReader:
    return lambda state: ((step,), (state[PARAMETERS]["weight"],))


def _around_a_linear(state: State, members: Members, promotes: bool) -> Reading | None:
    child, own = read(state[CHILDREN]["linear"]), state[PARAMETERS]
    r, s, bias = own["r_group"], own["s_group"], own["bias"]
    if child is None or child[0] != (_PRODUCT,) or r is None or s is None:
        return None
    scale, weight = Step("scale", 0.0, members, None, promotes), child[1][0]
    if not promotes and weight is not None and r.dtype is not weight.dtype:
        r, s = in_dtype_of(weight, r, s)
    if bias is None:
        return (scale, _PRODUCT, scale), (r, weight, s)
    shift = Step("shift", 0.0, members, None, promotes)
    return (scale, _PRODUCT, scale, shift), (r, weight, s, bias)


def _batch_linear(state: State) -> Reading | None:
    if observed.by is not None:
        return None
    members = Members("stacked" if state.get("member_dim") else "blocked", broadcasts=True)
    return _around_a_linear(state, members, promotes=False)


def rank_one_in_blocks(state: State) -> Reading | None:
    if len(state[PARAMETERS]["r_group"]) != state["num_estimators"]:
        return None
    return _around_a_linear(state, Members("blocked", rank=2), promotes=True)


def rank_one_along_dim_1(state: State) -> Reading | None:
    """The older TabM may leave out either scale, and share the bias."""
    own = state[PARAMETERS]
    r, s, bias = own["r"], own["s"], own["bias"]
    if r is None and s is None:
        return None  # No step would be left to insist on three dimensions.
    shift = _SHARED_SHIFT if bias is not None and bias.dim() == 1 else _SHIFT_ALONG_1
    pairs = (_SCALE_ALONG_1, r), (_PRODUCT, own["weight"]), (_SCALE_ALONG_1, s), (shift, bias)
    present = [pair for pair in pairs if pair[1] is not None]
    return tuple([step for step, _ in present]), tuple([tensor for _, tensor in present])


_PRODUCT, _SHARED_SHIFT = Step("product"), Step("shift", promotes=True)
_SCALE_ALONG_1 = Step("scale", members=Members("stacked", broadcasts=True, rank=3), promotes=True)
_SHIFT_ALONG_1 = _SCALE_ALONG_1._replace(kind="shift")
for _cls, _readers in READERS.items():
    register(_cls, _readers.from_module)
register(
    StackedLinearLayer,
    weight_and_bias(Step("product", members=Members("stacked", broadcasts=True))),
)
register(StackedLayerNorm, READERS[nn.LayerNorm].from_module)
register(nn.Identity, lambda state: ((), ()))
register(BatchLinear, _batch_linear)
