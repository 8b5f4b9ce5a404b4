"""Whole training steps of other packages' models, with and without `accelerate`."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import linstack

from ..candidate import OURS, Candidate, Case, Shape, Table, Target
from ..peers import module_alone, original_packed_layer
from .steps import model_case, squared_error, trained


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


def _drvi_py(shape: Shape, like: dict[str, Any], reuse: str) -> Case:
    from drvi.scvi_tools_based.module import DRVIModule

    rows, splits, hidden, genes, sampled = shape
    model = DRVIModule(
        genes,
        n_latent=splits,
        n_cats_per_cov=[1],
        encoder_dims=[hidden] * 2,
        decoder_dims=[hidden] * 2,
        decoder_reuse_weights=reuse,
        reconstruction_strategy=f"random_batch@{sampled}" if sampled < genes else "dense",
    )
    counts = torch.poisson(torch.ones(rows, genes)).to(**like)
    zeros = torch.zeros(rows, 1, dtype=torch.long, device=counts.device)

    def loss(model: nn.Module, counts: Tensor) -> Tensor:
        return model({"X": counts, "batch": zeros, "labels": zeros})[2].loss

    return _case(model.to(**like), loss, counts)


def _pytabkit(shape: Shape, like: dict[str, Any], arch_type: str) -> Case:
    rows, members, features, width = shape
    model = module_alone("pytabkit.models.nn_models.tabm").Model(
        n_num_features=features,
        cat_cardinalities=[],
        n_classes=None,
        backbone={"type": "MLP", "n_blocks": 3, "d_block": width, "dropout": 0.1},
        bins=None,
        arch_type=arch_type,
        k=members,
    )
    x, target = torch.randn(rows, features, **like), torch.randn(rows, 1, 1, **like)
    return model_case(model.to(**like), x, target, 0)


def _autogluon(shape: Shape, like: dict[str, Any]) -> Case:
    """Its default model. Each member has rows of its own, and only the weights need gradients."""
    rows, members, features, width = shape
    package = "autogluon.tabular.models.tabm"
    compute_bins = module_alone(f"{package}.rtdl_num_embeddings").compute_bins
    embeddings = {"d_embedding": 16, "activation": False, "version": "B"}
    model = module_alone(f"{package}.tabm_reference").Model(
        n_num_features=features,
        cat_cardinalities=[],
        n_classes=None,
        backbone={"type": "MLP", "n_blocks": 2, "d_block": width, "dropout": 0.1},
        bins=compute_bins(torch.randn(2000, features), n_bins=48),
        num_embeddings={"type": "PiecewiseLinearEmbeddings", **embeddings},
        arch_type="tabm-mini",
        k=members,
        share_training_batches=False,
    )
    nn.init.normal_(model.num_module.linear.weight, std=0.05)  # It starts at zero.
    x = torch.randn(rows * members, features, **like)
    flops = 2.0 * rows * members * width * (16 * features + width)
    loss, model = squared_error(torch.randn(rows, members, 1, **like)), model.to(**like)
    builders = {
        OURS: lambda: trained(linstack.accelerate(copy.deepcopy(model)), loss, x, in_eval=False),
        "plain": lambda: trained(copy.deepcopy(model), loss, x, in_eval=False),
    }
    exact = copy.deepcopy(model).double()
    return Case(builders, lambda x: loss(exact(x)), flops)


def _packed(shape: Shape, like: dict[str, Any]) -> Case:
    rows, members, features, width = shape
    layer = functools.partial(original_packed_layer(), alpha=2, num_estimators=members)
    first, last = layer(features, width, first=True), layer(width, 10, last=True)
    model = nn.Sequential(first, nn.ReLU(), layer(width, width), nn.ReLU(), last)
    x, target = torch.randn(rows, features, **like), torch.randn(members * rows, 10, **like)
    return model_case(model.to(**like), x, target, 0)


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
TABLES += [
    Table(
        name,
        "cells, splits, hidden, genes, genes in a step",
        [(128, 32, 128, 2000, 2000), (128, 128, 128, 2000, 2000), (128, 32, 128, 10000, 1000)],
        functools.partial(_drvi_py, reuse=reuse),
        ["plain"],
        backends=False,
        targets=[Target("plain", "train", goal)],
    )
    for name, reuse, goal in (("drvi-py", "everywhere", 2), ("drvi-py-per-split", "nowhere", 1))
]
TABLES += [
    Table(
        name,
        "rows, k, features, width",
        [(256, 32, 50, width) for width in (128, 512)],
        functools.partial(_pytabkit, arch_type=arch_type),
        ["plain"],
        backends=False,
        targets=[Target("plain", "train", 2.1)],
    )
    for name, arch_type in (("pytabkit", "tabm"), ("pytabkit-mini", "tabm-mini"))
]
TABLES.append(
    Table(
        "autogluon",
        "rows, k, features, width",
        [(32, 32, 30, 512), (256, 32, 30, 512)],
        _autogluon,
        ["plain"],
        backends=False,
        targets=[
            Target(
                "plain",
                "train",
                goal,
                applies=lambda s, rows=rows: s[0] == rows,
                remark=f"{rows} rows",
            )
            for rows, goal in ((32, 1.7), (256, 2))
        ],
    )
)
TABLES.append(
    Table(
        "packed",
        "rows, members, features, width",
        [(32, 4, 50, 64), (256, 4, 50, 256), (1024, 8, 100, 512)],
        _packed,
        ["plain"],
        backends=False,
        targets=[Target("plain", "train", 1, every_shape=True)],
    )
)
