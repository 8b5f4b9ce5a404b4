"""Steps of a sweep, in which each member has its own rate, decay and data."""

import copy
import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import linstack

from ..candidate import OURS, Candidate, Case, Shape, Table, Target
from .steps import flops_of, mlp

ONE_SETTING = "one setting"
AS_A_STACK = f"{OURS} as a stack"
QUARTER = f"{OURS} with a quarter left"


def _loss(model: nn.Module, x: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(model(x), labels)


def _sweep(shape: Shape, like: dict[str, Any]) -> Case:
    rows, members, *widths = shape
    models = [mlp(widths, lambda _: [nn.ReLU()]).to(**like) for _ in range(members)]
    x = torch.randn(members, rows, widths[0], **like)
    labels = torch.randint(widths[-1], (members, rows), device=x.device)
    rates, decays = torch.logspace(-6, -5, members).tolist(), torch.rand(members).tolist()

    def together(make: Callable[[nn.Module], Any], count: int = members) -> Candidate:
        ensemble = linstack.Ensemble(copy.deepcopy(models), stacked=True)
        optimizer, own_labels = make(ensemble), labels[:count]
        if count < members:
            linstack.keep_members_(ensemble, optimizer, range(count))
        return Candidate(
            lambda x: ensemble.map(_loss, x, own_labels, in_dims=0).sum(),
            x[:count],
            [],
            optimizer=optimizer,
            is_floor=count < members,
        )

    def as_a_stack() -> Candidate:
        stack = linstack.accelerate(linstack.stack(models))

        def loss(x: Tensor) -> Tensor:
            scores = stack(x.transpose(0, 1)).transpose(0, 1).flatten(0, 1)
            return F.cross_entropy(scores, labels.flatten(), reduction="sum") / rows

        return Candidate(loss, x, [], optimizer=ours(stack))

    def separate_runs() -> Candidate:
        own = copy.deepcopy(models)
        optimizers = [
            torch.optim.AdamW(model.parameters(), rate, weight_decay=decay)
            for model, rate, decay in zip(own, rates, decays, strict=True)
        ]

        def train() -> None:
            for model, optimizer, *data in zip(own, optimizers, x, labels, strict=True):
                optimizer.zero_grad()
                _loss(model, *data).backward()
                optimizer.step()

        return Candidate(functools.partial(summed, own), x, [], train=train)

    def summed(models: list[nn.Module], x: Tensor) -> Any:
        return sum(map(_loss, models, x, labels))

    def loop() -> Candidate:
        """With one backward pass, and one fused optimizer."""
        own = copy.deepcopy(models)
        groups = [
            {"params": model.parameters(), "lr": rate, "weight_decay": decay}
            for model, rate, decay in zip(own, rates, decays, strict=True)
        ]
        optimizer = torch.optim.AdamW(groups, fused=True)
        return Candidate(functools.partial(summed, own), x, [], optimizer=optimizer)

    ours = functools.partial(linstack.optim.AdamW, lr=rates, weight_decay=decays)
    builders = {
        OURS: lambda: together(ours),
        QUARTER: lambda: together(ours, members // 4),
        AS_A_STACK: as_a_stack,
        "separate runs": separate_runs,
        "loop": loop,
        ONE_SETTING: lambda: together(
            lambda m: torch.optim.AdamW(m.parameters(), 1e-5, fused=True)
        ),
    }
    if importlib.util.find_spec("jax") and x.is_cpu:
        from . import jax_sweep

        builders["JAX"] = lambda: jax_sweep.candidate(models, x, labels, rates, decays)
    exact = [copy.deepcopy(model).double() for model in models]
    return Case(builders, functools.partial(summed, exact), flops_of(rows * members, widths))


SWEEP = Table(
    "sweep",
    "rows, members, widths",
    [(32, 32, 49, 64, 64, 10), (32, 256, 49, 64, 64, 10), (32, 64, 784, 128, 10)],
    _sweep,
    ["JAX", "separate runs", "loop", ONE_SETTING],
    targets=[
        Target("JAX", "train", 1.4),
        Target("JAX", "train", 1, every_shape=True),
        Target(
            "separate runs",
            "train",
            25,
            applies=lambda shape: shape[1] == 256,
            remark="256 members",
        ),
        Target(ONE_SETTING, "train", 1),
        Target(OURS, "train", 3, ours=QUARTER),
    ],
    backends=False,
    burst=0.05,
)
