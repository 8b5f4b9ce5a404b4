"""Faster `forward` methods for DRVI, as scvi-tools and as drvi-py have it.

Most run the class's own `forward` on a stand-in for the module, whose runs of layers are fused. So
covariates, likelihoods and the rest stay the package's own work.
"""

import functools
import math
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .._op.context import credit
from .._op.description import PRODUCTS
from .._other_packages.matching import MATCH, UNACCELERATED
from .._torch.hooks import bare_state
from .._torch.modules import attributes, stand_in
from .layers import dtype_after, is_plain_index, stacked_in
from .readers import is_known, read
from .sequences import call_in_turn

_EACH_SPLIT = "the model wants the values of each split"
_OTHER_HEAD = "a head has a hook, or is not a single linear layer that linstack knows"
_AUTOCAST = "it does not know the dtypes that autocast gives on this device"


class _Run:
    """Takes the place of some modules that would be called in turn."""

    def __init__(self, first: nn.Module) -> None:
        self.modules = [first]

    def __call__(self, x: Tensor, output_subset: None = None) -> Any:
        return call_in_turn(self.modules, x)


def _in_runs(
    module: Any, starts: Collection[nn.Module], left_alone: Collection[nn.Module] = ()
) -> list[list[Any]]:
    """The blocks of `module.fc_layers`, with each run of known modules in its first one's place."""
    blocks: list[list[Any]] = []
    run = None
    for block in module.fc_layers:
        blocks.append([])
        for layer in _present(block):
            if not is_known(layer) or layer in left_alone:
                run = None
                blocks[-1].append(layer)
            elif run is None or layer in starts:
                run = _Run(layer)
                blocks[-1].append(run)
            else:
                run.modules.append(layer)
    return blocks


def _present(block: Iterable[nn.Module | None]) -> list[nn.Module]:
    return [layer for layer in block if layer is not None]


def _first_of(part: Any) -> Any:
    return part.modules[0] if isinstance(part, _Run) else part


def _stand_in(module: nn.Module, **changes: object) -> Any:
    return stand_in(module, getattr(module, UNACCELERATED), changes)


def scvi_layers(module: Any, x: Tensor, *cat_list: object, **kwargs: object) -> Any:
    has_covariates = kwargs.get("cont") is not None or any(module.n_cat_list)
    starts: list[nn.Module] = []
    for number, block in enumerate(module.fc_layers):
        if has_covariates and module.inject_into_layer(number):
            starts += [layer for layer in _present(block) if module._is_linear_layer(layer)]
        if getattr(module, "residual", False):
            starts += _present(block)[:1]

    def is_linear_layer(part: Any) -> bool:
        return module._is_linear_layer(_first_of(part))

    blocks = _in_runs(module, starts)
    fused = _stand_in(module, fc_layers=blocks, _is_linear_layer=is_linear_layer)
    return fused.forward(x, *cat_list, **kwargs)


def package_layers(
    module: Any, x: Tensor, cat_full_tensor: object, output_subset_indices: object = None
) -> Any:
    if output_subset_indices is not None:
        return "it was asked for some of its outputs"
    injected, left_alone = module.injectable_layers, module.linear_batch_projections
    if module.covariate_projection_modeling != "cat":  # The covariates join after these layers.
        left_alone = left_alone + injected
    blocks = _in_runs(module, injected, left_alone)
    injected = [part for block in blocks for part in block if _first_of(part) in injected]
    fused = _stand_in(module, fc_layers=blocks, injectable_layers=injected)
    return fused.forward(x, cat_full_tensor)


def _kinds_of(head: nn.Module) -> list[str]:
    reading = read(head)
    return [step.kind for step in reading[0]] if reading else []


def _can_reduce(head: nn.Module) -> bool:
    kinds = _kinds_of(head)
    return len(kinds) > 0 and kinds[0] in PRODUCTS and kinds[1:] in ([], ["shift"])


def _reduced(
    head: Any, reduce: str, x: Tensor, output_subset: Tensor | None = None, sign: int = 1
) -> Tensor:
    """The head, and the mean over the splits or the log of the mean of their exponentials.

    A sign of -1 makes the second a soft minimum.
    """
    weight, bias = attributes(head, "weight", "bias")
    weight = weight.mT if _kinds_of(head)[0] == "transposed product" else weight
    # A stacked head adds its bias outside the product, and on a GPU autocast widens a reduction.
    dtype = dtype_after(x, bias if weight.dim() == 3 else None)
    dtype = torch.float32 if dtype and x.is_cuda else dtype
    if sign < 0:
        x, bias = -x, None if bias is None else -bias
    wide = dtype and torch.float32
    y = stacked_in(wide, x, weight, bias, output_subset, reduce=reduce, keeps_terms=True)
    credit(head)
    if reduce == "logsumexp":
        y = y - math.log(x.shape[-2])
    return (y if sign > 0 else -y).to(dtype or y.dtype)


def scvi_decoder(
    module: Any, z: Tensor, *cat_list: object, cont: Tensor | None = None, **kwargs: object
) -> tuple[Tensor | None, ...] | str:
    heads = module.px_scale_decoder, module.px_r_decoder, module.px_dropout_decoder
    reduce = module.split_aggregation
    if module.inspect_mode:
        return _EACH_SPLIT
    if dtype_after(z) and not (z.is_cpu or z.is_cuda):
        return _AUTOCAST
    if reduce not in ("mean", "logsumexp"):
        return f"it cannot fuse the aggregation {reduce!r}"
    if not all(_can_reduce(head) for head in _present(heads)):
        return _OTHER_HEAD
    hidden = module.px_decoder(module._apply_split(z, **kwargs), *cat_list, cont=cont, **kwargs)
    scale, dispersion, dropout = (
        head if head is None else _reduced(head, reduce, hidden, sign=sign)
        for head, sign in zip(heads, (1, 1, -1), strict=True)
    )
    return scale, dispersion, dropout, None


def package_decoder(
    module: Any,
    z: Tensor,
    cat_full_tensor: object,
    cont_full_tensor: object,
    library: object,
    reconstruction_indices: object = None,
    return_original_params: bool = False,
) -> Any:
    reduce = {"sum": "mean", "logsumexp": "logsumexp"}.get(module.split_aggregation)
    if return_original_params or module.n_split <= 1:
        return _EACH_SPLIT
    if dtype_after(z) and not (z.is_cpu or z.is_cuda):
        return _AUTOCAST
    if reduce is None:
        return f"it cannot fuse the aggregation {module.split_aggregation!r}"
    if not is_plain_index(reconstruction_indices):
        return "the genes are not given as a 1-D tensor"
    nets = {}
    for name, role in module.gene_likelihood_module.parameters.items():
        net = module.params_nets[name]
        nets[name] = _reducing_head(net, reduce) if role == "no_transformation" else net
        if nets[name] is None:
            return _OTHER_HEAD
    fused = _stand_in(module, params_nets=nets, _aggregate_split=lambda y, dim: y)
    return fused.forward(z, cat_full_tensor, cont_full_tensor, library, reconstruction_indices)


def _reducing_head(net: Any, reduce: str) -> Callable[..., Tensor] | None:
    """What takes the place of a head of drvi-py, and gives its result already aggregated."""
    match = vars(type(net)).get(MATCH)
    if match is None or match.row.kind != "drvi-py's layers" or match.code.replaced_function():
        return None
    blocks = [list(block) for block in net.fc_layers]
    if bare_state(net) is None or net.linear_batch_projections or len(blocks) != 1:
        return None
    *embeddings, linear = blocks[0]
    if not (linear is net.linear_projections[-1] and _can_reduce(linear)):
        return None
    reduced = functools.partial(_reduced, linear, reduce)
    return _stand_in(
        net,
        fc_layers=[[*embeddings, reduced]],
        linear_projections=[reduced],
        injectable_layers=[reduced] if linear in net.injectable_layers else [],
    ).forward
