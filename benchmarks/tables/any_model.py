"""Whole steps of `Ensemble`, against a loop over the same models and against `torch.func.vmap`."""

import copy
import functools
from collections.abc import Callable, Iterable
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.distributions import Normal
from torch.nn import functional as F

import linstack

from ..candidate import FASTEST, OURS, Candidate, Case, Shape, Table, Target
from .awkward_models import AWKWARD, FEATURES
from .steps import flops_of, mlp

OBSERVATIONS, ACTIONS = 17, 6  # As in HalfCheetah.
STACKED = f"{OURS} stacked"
Run = Callable[[Any, Tensor], Tensor]


class _Functional(nn.Module):
    """The architecture of CleanRL's critics, which call their activations as functions."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(OBSERVATIONS + ACTIONS, width), nn.Linear(width, width)
        self.last = nn.Linear(width, 1)

    def forward(self, observation: Tensor, action: Tensor) -> Tensor:
        hidden = F.relu(self.first(torch.cat([observation, action], 1)))
        return self.last(F.relu(self.second(hidden)))


class _Normed(nn.Linear):
    def __init__(self, inputs: int, outputs: int, p: float = 0.0) -> None:
        super().__init__(inputs, outputs)
        dropout = [nn.Dropout(p)] if p else []
        self.after = nn.Sequential(*dropout, nn.LayerNorm(outputs), nn.Mish())

    def forward(self, x: Tensor) -> Tensor:
        return self.after(super().forward(x))


def _with_norms(width: int) -> nn.Module:
    """The architecture of TD-MPC2's critics, which predict 101 bins."""
    first = _Normed(OBSERVATIONS + ACTIONS, width, p=0.01)
    return nn.Sequential(first, _Normed(width, width), nn.Linear(width, 101))


def _stable_baselines(width: int) -> nn.Module:
    from gymnasium.spaces import Box
    from stable_baselines3.common.policies import ContinuousCritic
    from stable_baselines3.common.torch_layers import FlattenExtractor

    observations, actions = Box(-9, 9, (OBSERVATIONS,)), Box(-1, 1, (ACTIONS,))
    extractor = FlattenExtractor(observations)
    return ContinuousCritic(
        observations,
        actions,
        [width] * 2,
        extractor,
        OBSERVATIONS,
        n_critics=1,
        share_features_extractor=False,
    )


def _small_mlp(width: int) -> nn.Module:
    return mlp([49, width, width, 10], lambda _: [nn.ReLU()])


class _Actor(nn.Module):
    """A squashed Gaussian policy, as in SAC. In eval mode it gives its mean."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            mlp([OBSERVATIONS, width, width], lambda _: [nn.ReLU()]), nn.ReLU()
        )
        self.mean, self.log_scale = nn.Linear(width, ACTIONS), nn.Linear(width, ACTIONS)

    def forward(self, observation: Tensor) -> Tensor:
        hidden = self.body(observation)
        policy = Normal(self.mean(hidden), self.log_scale(hidden).clamp(-5, 2).exp())
        action = policy.rsample() if self.training else policy.mean
        return action.tanh().sum(1) + policy.log_prob(action).sum(1)


def _cnn(width: int, norm: Callable[[int], nn.Module] = nn.BatchNorm2d) -> nn.Module:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
        return [convolution, norm(outputs), nn.ReLU(), nn.MaxPool2d(2)]

    head = nn.Flatten(), nn.Linear(2 * width * 49, 64), nn.ReLU(), nn.Linear(64, 10)
    return nn.Sequential(*block(1, width), *block(width, 2 * width), *head)


def _transformer(width: int, p: float) -> nn.Module:
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, p, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    return nn.Sequential(nn.Linear(16, width), encoder, nn.Linear(width, 10))


def _on_a_pair(model: Any, x: Tensor) -> Tensor:
    y = model(x[:, :OBSERVATIONS], x[:, OBSERVATIONS:])
    return y[0] if isinstance(y, tuple) else y


def _directly(model: Any, x: Tensor) -> Tensor:
    return model(x)


def _build(
    shape: Shape,
    like: dict[str, Any],
    architecture: Callable[[int], nn.Module],
    run: Run,
    sample: tuple[int, ...],
    fused: bool = True,
    has_vmap: bool = True,
) -> Case:
    rows, members, width = shape[:3]
    models = [architecture(width).to(**like) for _ in range(members)]
    x = torch.rand(rows, *sample, **like)

    def loss(y: Tensor) -> Tensor:
        return (y - 1).square().mean()

    def candidate(call: Run, model: nn.Module, parameters: Iterable[Tensor]) -> Candidate:
        def without_noise(x: Tensor) -> Tensor:
            # Under vmap, a transformer in eval mode would take a path that has no gradient.
            with mock.patch("torch.backends.mha.get_fastpath_enabled", return_value=False):
                y = loss(call(model.eval(), x))
            model.train()
            return y

        optimizer = torch.optim.Adam(parameters, 1e-5, fused=fused or None)
        return Candidate(
            lambda x: loss(call(model, x)), x, [], optimizer=optimizer, without_noise=without_noise
        )

    def one_by_one(models: Iterable[nn.Module], x: Tensor) -> Tensor:
        return torch.stack([run(model, x) for model in models])

    def ours(stacked: bool) -> Candidate:
        ensemble = linstack.Ensemble(copy.deepcopy(models), stacked=stacked)
        return candidate(run, ensemble, ensemble.parameters())

    def loop() -> Candidate:
        own = nn.ModuleList(copy.deepcopy(models))
        return candidate(one_by_one, own, own.parameters())

    def vmap() -> Candidate:
        state = torch.func.stack_module_state(models)

        def member(model: nn.Module, state: Any, x: Tensor) -> Tensor:
            return run(lambda *args: torch.func.functional_call(model, state, args), x)

        mapped = torch.vmap(member, (None, 0, None), randomness="different")
        base = copy.deepcopy(models[0])
        return candidate(lambda model, x: mapped(model, state, x), base, state[0].values())

    exact = [copy.deepcopy(model).double().eval() for model in models]
    weights = sum(m.weight.numel() for m in models[0].modules() if isinstance(m, nn.Linear))
    builders = {OURS: lambda: ours(False), STACKED: lambda: ours(True), "loop": loop}
    return Case(
        builders | ({"vmap": vmap} if has_vmap else {}),
        lambda x: loss(one_by_one(exact, x)),
        2.0 * rows * members * weights if len(sample) == 1 else 0,
    )


def _pair(shape: Shape, like: dict[str, Any]) -> Case:
    """Two critics of many for one call, as REDQ takes them. Each call makes its view anew."""
    rows, members, width = shape[:3]
    widths = [OBSERVATIONS + ACTIONS, width, width, 1]
    models = [mlp(widths, lambda _: [nn.ReLU()]).to(**like) for _ in range(members)]
    x = torch.randn(rows, widths[0], **like)
    exact = [copy.deepcopy(model).double() for model in models]

    def pair() -> list[int]:
        return torch.randperm(members)[:2].tolist()

    def view_of(model: nn.Module, call: Run) -> Candidate:
        return Candidate(
            lambda x: call(linstack.member_view(model, pair()), x), x, [*model.parameters()]
        )

    def of_a_stack(view: Any, x: Tensor) -> Tensor:
        return view(x[:, None]).transpose(0, 1)

    def loop(models: list[nn.Module], x: Tensor) -> Tensor:
        return torch.stack([models[member](x) for member in pair()])

    parameters = [p for model in models for p in model.parameters()]
    builders = {
        OURS: lambda: view_of(linstack.Ensemble(models), _directly),
        STACKED: lambda: view_of(linstack.Ensemble(copy.deepcopy(models), stacked=True), _directly),
        f"{OURS} stack": lambda: view_of(linstack.stack(models), of_a_stack),
        f"{OURS} fused stack": lambda: view_of(
            linstack.accelerate(linstack.stack(models)), of_a_stack
        ),
        "loop": lambda: Candidate(functools.partial(loop, models), x, parameters),
    }
    return Case(builders, functools.partial(loop, exact), flops_of(rows * 2, widths))


def _over_the_loop(own: float, stacked: float, members: int = 10) -> list[Target]:
    return [
        Target("loop", "train", ratio, ours=ours, applies=lambda s: s[1] == members, remark=ours)
        for ours, ratio in ((OURS, own), (STACKED, stacked))
    ]


_CRITICS = {
    "cleanrl": (_Functional, _on_a_pair, _over_the_loop(1.3, 1.5)),
    "sb3": (_stable_baselines, _on_a_pair, _over_the_loop(1.3, 1.5)),
    "tdmpc2": (_with_norms, _directly, _over_the_loop(2.1, 2.4)),
}


def _table(name: str, shapes: list[Shape], targets: list[Target], **options: Any) -> Table:
    build = functools.partial(_build, **options)
    axes, peers = "rows, members, width", ["loop", "vmap"][: 1 + options.get("has_vmap", True)]
    return Table(
        f"any-{name}", axes, shapes, build, peers, targets=targets, backends=False, burst=0.03
    )


_NO_SLOWER = [Target(FASTEST, "train", 1, every_shape=True)]
TABLES = [
    *(
        _table(
            name + suffix,
            [(256, 2, 256), (256, 10, 256)],
            targets,
            architecture=architecture,
            run=run,
            sample=(OBSERVATIONS + ACTIONS,),
            fused=not suffix,
        )
        for suffix in ("", "-default-adam")
        for name, (architecture, run, targets) in _CRITICS.items()
    ),
    _table(
        "small-mlps",
        [(64, 32, 64), (64, 256, 64)],
        _over_the_loop(2, 9, members=256),
        architecture=_small_mlp,
        run=_directly,
        sample=(49,),
    ),
    _table(
        "actors",
        [(256, 10, 64), (256, 10, 256)],
        _over_the_loop(1.5, 1.5),
        architecture=_Actor,
        run=_directly,
        sample=(OBSERVATIONS,),
        has_vmap=False,  # It cannot run `rsample`.
    ),
    _table(
        "group-norm",
        [(32, 10, 8)],
        _over_the_loop(1.5, 1.5),
        architecture=functools.partial(_cnn, norm=functools.partial(nn.GroupNorm, 2)),
        run=_directly,
        sample=(1, 28, 28),
    ),
    _table(
        "cnn",
        [(32, 2, 8), (32, 10, 8), (64, 5, 16), (128, 4, 32)],
        _NO_SLOWER + _over_the_loop(2.1, 2.4),
        architecture=_cnn,
        run=_directly,
        sample=(1, 28, 28),
    ),
    *(
        _table(
            name,
            [(8, 2, 32), (8, 10, 32), (32, 2, 64), (32, 5, 64), (32, 4, 128)],
            _NO_SLOWER + _over_the_loop(2.1, 2.4) * bool(p),
            architecture=functools.partial(_transformer, p=p),
            run=_directly,
            sample=(32, 16),
        )
        for name, p in (("transformer", 0.1), ("transformer-no-dropout", 0.0))
    ),
    *(
        _table(
            name,
            [shape],
            [Target("loop", mode, 0.9) for mode in ("forward", "train")],
            architecture=architecture,
            run=_directly,
            sample=(FEATURES,),
            has_vmap=False,
        )
        for name, (architecture, shape) in AWKWARD.items()
    ),
    Table(
        "any-pair",
        "rows, members, width",
        [(256, 10, 256)],
        _pair,
        ["loop"],
        targets=[
            Target("loop", mode, 1, ours=ours, remark=ours)
            for ours in (OURS, STACKED, f"{OURS} stack", f"{OURS} fused stack")
            for mode in ("forward", "train")
        ],
        backends=False,
        burst=0.03,
    ),
]
