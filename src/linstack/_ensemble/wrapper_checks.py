"""Whether a model keeps a tiled batch along dim 0, and calls its rank-1 layers."""

import contextlib
import threading
import warnings
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from .._checks import label
from .._layers.rank_one import RankOneLayer, layers_whose_weight_is_read


def check_layout(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if getattr(module, "batch_first", True) is False:
            setting = "batch_first=False"
        elif isinstance(module, RankOneLayer) and vars(module).get("member_dim"):
            setting = "member_dim=-2"
        else:
            continue
        raise ValueError(
            f"the members must lie along dim 0, but {label(name, module)} has {setting}"
        )


@contextlib.contextmanager
def watching_layers(model: nn.Module, members: int, rows: int | None) -> Iterator[None]:
    """Refuse a tiled batch that reaches a layer in another layout, and report bypassed layers."""
    layers = {m: name for name, m in model.named_modules() if isinstance(m, RankOneLayer)}
    called, thread = set(), threading.get_ident()

    def check(layer: Any, args: Any) -> None:
        if threading.get_ident() != thread:  # a call with a batch of its own
            return
        called.add(layer)
        if not (rows and args and isinstance(args[0], Tensor)) or args[0].is_nested:
            return
        shape = args[0].shape
        if shape[0] % members or (shape[0] % rows and len(shape) > 2 and shape[1] == rows):
            raise ValueError(
                f"expected the {rows} tiled rows along dim 0, but {label(layers[layer], layer)} "
                f"got shape {tuple(shape)}, which would mix the members: do not convert it"
            )

    with contextlib.ExitStack() as hooks, layers_whose_weight_is_read() as read:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(check))
        yield
    if bypassed := [name for layer, name in layers.items() if layer in read - called]:
        warnings.warn(
            f"the model read the weight of {', '.join(bypassed)} without calling the layer, which "
            "leaves out r and s: exclude it from conversion",
            stacklevel=2,
        )
