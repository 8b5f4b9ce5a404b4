"""How each kind of known class runs."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import nn

from .._fusing.steps import READERS, ModuleReader, weight_and_bias
from .._op.description import Members, Step
from .._other_packages.table import ClassKind
from . import containers, drvi, embeddings, experts, layers, readers


class Way(NamedTuple):
    # It takes the module and the call's arguments. To leave the call to the class's own `forward`,
    # it returns the reason. A layer without one is as fast as it can be when it is alone, and
    # `subclass.py` has that of an `nn.Sequential`.
    forward: Callable[..., object] | None
    reader: ModuleReader | None = None  # With this, the layer can be part of a chain.
    is_a_container: bool = False


def _container(forward: Callable[..., object]) -> Way:
    return Way(forward, is_a_container=True)


_SCALE = Step("scale", members=Members("stacked"), promotes=True)
WAYS: Mapping[ClassKind, Way] = {
    "stacks": Way(
        layers.stacks, weight_and_bias(Step("product", members=Members("stacked")), promotes=True)
    ),
    "transposed stacks": Way(
        layers.transposed_stacks,
        weight_and_bias(
            Step("transposed product", members=Members("stacked", rank=3)), promotes=True
        ),
    ),
    "transposed stacks by broadcasting": Way(layers.transposed_stacks_by_broadcasting),
    "experts": Way(experts.experts),
    "packed": Way(layers.packed),
    "rank one in blocks": Way(layers.rank_one_in_blocks, readers.rank_one_in_blocks),
    "rank one along dim 1": Way(layers.rank_one_along_dim_1, readers.rank_one_along_dim_1),
    "affine": Way(None, weight_and_bias(_SCALE, promotes=True)),
    "scale": Way(None, readers.weight_alone(_SCALE)),
    "linear": Way(None, READERS[nn.Linear].from_module),
    "layer norm": Way(None, READERS[nn.LayerNorm].from_module),
    "sequential": Way(None, is_a_container=True),
    "blocks": _container(containers.blocks),
    "affine and blocks": _container(containers.affine_and_blocks),
    "blocks and output": _container(containers.blocks_and_output),
    "piecewise-linear embeddings": _container(embeddings.piecewise_linear),
    "scvi-tools' layers": _container(drvi.scvi_layers),
    "scvi-tools' decoder": _container(drvi.scvi_decoder),
    "drvi-py's layers": _container(drvi.package_layers),
    "drvi-py's decoder": _container(drvi.package_decoder),
}
