"""A rule for the loss that vmap would take apart in Python, which is slower than a small model."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..._torch.batching import Level


def cross_entropy(level: Level, input: Tensor, target: Tensor, **options: Any) -> Tensor | None:
    """For rows of scores with a label each. All the members' rows are then one batch."""
    if options["size_average"] is not None or options["reduce"] is not None:
        return None
    is_usual = options["weight"] is None and options["reduction"] in ("mean", "sum", "none")
    if not (is_usual and level.holds(input)):
        return None
    return level.outside(_of_all_rows, level, level.stacked(input), level.stacked(target), options)


def _of_all_rows(level: Level, scores: Tensor, labels: Tensor, options: Any) -> Tensor | None:
    if scores.dim() != 3 or labels.shape != scores.shape[:2] or labels.dtype is not torch.int64:
        return None
    # A sum of 16-bit losses could overflow where their mean does not.
    if scores.element_size() < 4:
        return None
    reduction, each_row = options["reduction"], options | {"reduction": "none"}
    losses = F.cross_entropy(scores.flatten(0, 1), labels.flatten(), **each_row).view(labels.shape)
    if reduction != "none":
        losses = losses.sum(1)
    if reduction == "mean":
        losses = losses / (labels != options["ignore_index"]).sum(1)
    return level.batched(losses)
