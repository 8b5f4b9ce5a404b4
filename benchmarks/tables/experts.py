"""Routed rows as their users have them: transformers' experts, and an adapter for each sequence."""

import copy
import functools
from typing import Any

import torch
from torch import Tensor, nn

import linstack
from linstack.functional import stacked_linear

from ..candidate import FASTEST, OURS, Candidate, Case, Shape, Table, Target

_IMPLEMENTATIONS = ["grouped_mm", "eager", "batched_mm"]


def _experts(shape: Shape, like: dict[str, Any]) -> Case:
    from transformers.models.mixtral.modeling_mixtral import MixtralConfig, MixtralExperts

    tokens, picks, count, width, hidden = shape
    config = MixtralConfig(hidden_size=width, intermediate_size=hidden, num_local_experts=count)
    experts = MixtralExperts(config).to(**like)
    for parameter in experts.parameters():
        nn.init.normal_(parameter, std=width**-0.5)
    x = torch.randn(tokens, width, **like)
    gates, index = torch.randn(tokens, count, device=x.device).softmax(1).topk(picks)
    gates.requires_grad_()

    def running(implementation: str) -> nn.Module:
        own = copy.deepcopy(experts)
        own.config._experts_implementation = implementation
        return own

    def candidate(module: nn.Module) -> Candidate:
        return Candidate(lambda x: module(x, index, gates), x, [*module.parameters(), gates])

    # The last one copies a weight for each row, which takes gigabytes at many tokens.
    names = _IMPLEMENTATIONS[: 3 if tokens * picks <= 4 * count else 2]
    builders = {OURS: lambda: candidate(linstack.accelerate(running("grouped_mm")))}
    builders |= {name: lambda name=name: candidate(running(name)) for name in names}
    return Case(
        builders,
        lambda x: running("eager").double()(x, index, gates.double()),
        6.0 * tokens * picks * width * hidden,
    )


def _adapters(shape: Shape, like: dict[str, Any]) -> Case:
    sequences, tokens, count, width, rank = shape
    down = nn.Parameter(torch.randn(count, rank, width, **like) * width**-0.5)
    up = nn.Parameter(torch.randn(count, width, rank, **like) * rank**-0.5)
    x = torch.randn(sequences, tokens, width, **like)
    index = torch.randint(count, (sequences,), device=x.device)
    layer = functools.partial(stacked_linear, stack_subset=index.unsqueeze(1))

    def gathered(x: Tensor) -> Tensor:
        picked = (weight.index_select(0, index).to(x.dtype).mT for weight in (down, up))
        return functools.reduce(torch.bmm, picked, x)

    builders = {
        OURS: lambda: Candidate(lambda x: layer(layer(x, down), up), x, [down, up]),
        "gather, bmm": lambda: Candidate(gathered, x, [down, up]),
    }
    return Case(builders, gathered, 4.0 * sequences * tokens * width * rank)


TABLES = [
    Table(
        "mixtral",
        "tokens, K, experts, width, hidden",
        [(tokens, 2, 8, 512, 1024) for tokens in (1, 16, 512)] + [(64, 8, 64, 512, 192)],
        _experts,
        _IMPLEMENTATIONS[:2],
        backends=False,
        targets=[
            Target(FASTEST, mode, goal, False, lambda shape: shape[1] == 2, "top 2", dtype=dtype)
            for mode, goal, dtype in (
                ("forward", 2.5, torch.float32),
                ("forward", 1.5, torch.bfloat16),
                ("train", 1.5, torch.bfloat16),
            )
        ],
    ),
    Table(
        "adapters",
        "sequences, tokens, adapters, width, rank",
        [(32, 128, 64, 1024, 16), (64, 128, 64, 512, 16), (8, 16, 64, 4096, 16)],
        _adapters,
        ["gather, bmm"],
        backends=False,
        targets=[Target("gather, bmm", mode, 1.2) for mode in ("forward", "train")],
    ),
]
