"""The foreign classes that `accelerate` knows. They are found by name, and never imported."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from torch import nn

from .._op.chain import Members, Step
from .._torch.modules import children_in_turn
from . import containers, drvi, layers, readers


@dataclass(frozen=True)
class Foreign:
    # That of a layer takes the module first, and returns None to leave a call to the class's own
    # `forward`. containers.py has the others.
    forward: Callable[..., object]
    examples: Callable[[type], list[tuple[nn.Module, tuple[int, ...]]]]  # with their input shapes
    replaces: tuple[str, ...] = ("forward",)  # a subclass that overrides one is not ours to change
    # This is set for a layer that can be part of a chain.
    reader: readers.Reader | None = None
    # This is set for a container. It gives the modules that the container calls in turn.
    children: Callable[[nn.Module], Iterable[nn.Module]] | None = None


def foreign_class(cls: type) -> tuple[type, Foreign] | None:
    """The known class that `cls` is or derives from, and its entry."""
    for base in cls.__mro__:
        entry = _KNOWN.get((base.__module__.partition(".")[0], base.__qualname__))
        if entry:
            return base, entry
    return None


def _is_stacked_layer(module: nn.Module) -> bool:
    """Whether it is a foreign stacked layer that `accelerate` has accepted."""
    return getattr(type(module).forward, "foreign", None) is _STACKED


def _tabm_backbone(**options: object) -> Foreign:
    sizes = {"d_in": 4, "n_blocks": 2, "d_block": 5, "dropout": 0.0}
    return Foreign(
        containers.tabm_backbone,
        lambda cls: [(cls(**sizes, **options), (2, 3, 4))],
        children=containers.tabm_children,
    )


_STACKED = Foreign(
    layers.stacked_linear_layer,
    lambda cls: [(cls(3, 4, 5), (2, 3, 4))],
    reader=readers.weight_and_bias(Step("product", members=Members(-2))),
)
_KNOWN = {
    ("torch", "Sequential"): Foreign(
        containers.sequential, lambda cls: [], ("forward", "__iter__"), children=children_in_turn
    ),
    ("scvi", "StackedLinearLayer"): _STACKED,
    ("stacked_linear", "StackedLinearLayer"): _STACKED,
    ("torch_uncertainty", "BatchLinear"): Foreign(
        layers.torch_uncertainty_batch_linear,
        lambda cls: [(cls(4, 5, 4), (11, 4)), (cls(4, 5, 4), (12, 4))],
        reader=readers.torch_uncertainty_batch_linear,
    ),
    ("tabm", "LinearEnsemble"): Foreign(
        layers.tabm_linear_ensemble,
        lambda cls: [(cls(4, 5, k=3), (2, 3, 4))],
        reader=readers.weight_and_bias(Step("transposed product", members=Members(-2, rank=3))),
    ),
    ("tabm", "LinearBatchEnsemble"): Foreign(
        layers.tabm_linear_batch_ensemble,
        lambda cls: [(cls(4, 5, k=3, scaling_init="normal"), (2, 3, 4))],
        reader=readers.tabm_linear_batch_ensemble,
    ),
    ("tabm", "ElementwiseAffine"): Foreign(
        layers.only_in_a_chain,
        lambda cls: [(cls((3, 4), bias=True, scaling_init="normal"), (2, 3, 4))],
        reader=readers.weight_and_bias(Step("scale", members=Members(-2))),
    ),
    ("tabm", "MLPBackboneEnsemble"): _tabm_backbone(k=3),
    ("tabm", "MLPBackboneMiniEnsemble"): _tabm_backbone(
        k=3, affine_bias=True, affine_scaling_init="normal"
    ),
    ("tabm", "MLPBackboneBatchEnsemble"): _tabm_backbone(
        k=3, tabm_init=False, scaling_init="normal", start_scaling_init_chunks=None
    ),
    ("scvi", "DecoderDRVI"): Foreign(
        functools.partial(drvi.decoder, _is_stacked_layer), drvi.examples, ("forward", "_aggregate")
    ),
}
