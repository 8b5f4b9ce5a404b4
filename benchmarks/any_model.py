"""Whole steps of `Ensemble`, against a loop over the same models and against `torch.func.vmap`."""

import copy
import functools
from collections.abc import Callable, Iterable
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import linstack

from .candidate import FASTEST, OURS, Candidate, Case, Shape, Table, Target
from .steps import flops_of, mlp

OBSERVATIONS, ACTIONS = 17, 6  # As in HalfCheetah.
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


def _cnn(width: int) -> nn.Module:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
        return [convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]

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

    def ours() -> Candidate:
        ensemble = linstack.Ensemble(models)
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
    return Case(
        {OURS: ours, "loop": loop, "vmap": vmap},
        lambda x: loss(one_by_one(exact, x)),
        2.0 * rows * members * weights if len(sample) == 1 else 0,
    )


class _OwnForward(nn.Module):
    def __init__(self, layers: nn.Module) -> None:
        super().__init__()
        self.layers = layers

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x)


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
        f"{OURS} own forward": lambda: view_of(
            linstack.Ensemble(map(_OwnForward, models)), _directly
        ),
        f"{OURS} stack": lambda: view_of(linstack.stack(models), of_a_stack),
        f"{OURS} fused stack": lambda: view_of(
            linstack.accelerate(linstack.stack(models)), of_a_stack
        ),
        "loop": lambda: Candidate(functools.partial(loop, models), x, parameters),
    }
    return Case(builders, functools.partial(loop, exact), flops_of(rows * 2, widths))


_CRITIC_TARGETS = [
    Target("loop", "train", 2, applies=lambda shape: shape[1] == 10, remark="ten members"),
    Target("vmap", "train", 2, applies=lambda shape: shape[1] == 10, remark="ten members"),
    Target("loop", "train", 1.3, applies=lambda shape: shape[1] == 2, remark="two members"),
]
_CRITICS = {
    "cleanrl": (_Functional, _on_a_pair),
    "sb3": (_stable_baselines, _on_a_pair),
    "tdmpc2": (_with_norms, _directly),
}


def _table(name: str, shapes: list[Shape], targets: list[Target], **options: Any) -> Table:
    build = functools.partial(_build, **options)
    axes, peers = "rows, members, width", ["loop", "vmap"]
    return Table(
        f"any-{name}", axes, shapes, build, peers, targets=targets, backends=False, burst=0.03
    )


_NO_SLOWER = [Target(FASTEST, "train", 1, every_shape=True)]
TABLES = [
    *(
        _table(
            name + suffix,
            [(256, 2, 256), (256, 10, 256)],
            _CRITIC_TARGETS,
            architecture=architecture,
            run=run,
            sample=(OBSERVATIONS + ACTIONS,),
            fused=not suffix,
        )
        for suffix in ("", "-default-adam")
        for name, (architecture, run) in _CRITICS.items()
    ),
    _table(
        "cnn",
        [(32, 2, 8), (32, 10, 8), (64, 5, 16), (128, 4, 32)],
        _NO_SLOWER,
        architecture=_cnn,
        run=_directly,
        sample=(1, 28, 28),
    ),
    *(
        _table(
            name,
            [(8, 2, 32), (8, 10, 32), (32, 2, 64), (32, 5, 64), (32, 4, 128)],
            _NO_SLOWER,
            architecture=functools.partial(_transformer, p=p),
            run=_directly,
            sample=(32, 16),
        )
        for name, p in (("transformer", 0.1), ("transformer-no-dropout", 0.0))
    ),
    Table(
        "any-pair",
        "rows, members, width",
        [(256, 10, 256)],
        _pair,
        ["loop"],
        targets=[
            Target("loop", mode, 1, ours=ours, remark=ours)
            for ours in (OURS, f"{OURS} own forward", f"{OURS} stack", f"{OURS} fused stack")
            for mode in ("forward", "train")
        ],
        backends=False,
        burst=0.03,
    ),
]
