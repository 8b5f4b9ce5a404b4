"""Whole training steps of scvi-tools' DRVI, with and without `accelerate`."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import linstack

from .candidate import OURS, Candidate, Case, Shape, Table, Target


def _case(model: nn.Module, loss: Callable[[nn.Module, Tensor], Tensor], x: Tensor) -> Case:
    def candidate(prepare: Callable[[nn.Module], nn.Module]) -> Candidate:
        own = prepare(copy.deepcopy(model))
        optimizer = torch.optim.Adam(own.parameters(), 1e-4)
        return Candidate(functools.partial(loss, own), x, [], optimizer=optimizer)

    builders = {
        OURS: lambda: candidate(linstack.accelerate),
        "plain": lambda: candidate(lambda model: model),
    }
    # In the model's own dtype: in float64 it would draw other noise.
    return Case(builders, lambda exact_x: loss(model, exact_x.to(x.dtype)), 0)


def _drvi(shape: Shape, like: dict[str, Any], reuse: str) -> Case:
    from scvi.external.drvi import DRVIModule

    rows, splits, hidden, genes = shape
    model = DRVIModule(
        genes, n_batch=1, n_latent=splits, n_hidden=hidden, decoder_reuse_weights=reuse
    )
    counts = torch.poisson(torch.ones(rows, genes)).to(**like)
    zeros = torch.zeros(rows, 1, dtype=torch.long, device=counts.device)

    def loss(model: nn.Module, counts: Tensor) -> Tensor:
        return model({"X": counts, "batch": zeros, "labels": zeros})[2].loss

    return _case(model.to(**like), loss, counts)


_DRVI_SHAPES = [(128, 32, 128, 2000), (128, 128, 256, 2000)]
TABLES = [
    Table(
        name,
        "cells, splits, hidden, genes",
        _DRVI_SHAPES,
        functools.partial(_drvi, reuse=reuse),
        ["plain"],
        backends=False,
        targets=[Target("plain", "train", goal)],
    )
    for name, reuse, goal in (("drvi", "everywhere", 1.4), ("drvi-per-split", "nowhere", 1))
]
