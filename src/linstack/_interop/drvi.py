"""A faster `forward` for the decoder of scvi-tools' DRVI: each head fused with its aggregation."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from .._torch.modules import bare_weight
from ..functional import stacked_linear

_AGGREGATIONS = ("mean", "logsumexp")


def decoder(
    is_stacked_layer: Callable[[nn.Module], bool],
    module: Any,
    /,
    z: Tensor,
    *cat_list: object,
    cont: Tensor | None = None,
    **kwargs: object,
) -> tuple[Tensor | None, ...] | None:
    """None when the values of each split are wanted, by the model or by a hook on a head."""
    heads = module.px_scale_decoder, module.px_r_decoder, module.px_dropout_decoder
    aggregation = module.split_aggregation
    if module.inspect_mode or aggregation not in _AGGREGATIONS or "_aggregate" in vars(module):
        return None
    for head in heads:
        if head is None:
            continue
        kind = type(head) if is_stacked_layer(head) else nn.Linear
        if bare_weight(head, kind, allows_bias=True) is None:
            return None

    hidden = module.px_decoder(module._apply_split(z, **kwargs), *cat_list, cont=cont, **kwargs)

    def aggregated(head: Any, flipped: bool = False) -> Tensor | None:
        if head is None:
            return None
        x, bias = hidden, head.bias
        if flipped:  # a soft minimum over the splits
            x, bias = -x, None if bias is None else -bias
        y = stacked_linear(x, head.weight, bias, reduce=aggregation)
        if aggregation == "logsumexp":
            y = y - math.log(hidden.shape[-2])
        return -y if flipped else y

    return aggregated(heads[0]), aggregated(heads[1]), aggregated(heads[2], flipped=True), None


def examples(cls: type[nn.Module]) -> list[tuple[nn.Module, tuple[int, ...]]]:
    options = {"n_hidden": 5, "model_cell_dispersion": True, "model_zero_inflation": True}
    return [
        (cls(6, 7, 3, split_aggregation=aggregation, reuse_weights=reuse, **options), (4, 6))
        for aggregation in _AGGREGATIONS
        for reuse in ("everywhere", "nowhere")
    ]
