"""`stack` tells of models that it cannot run as they would run alone, and of no others."""

import copy
import dataclasses
import functools
import pickle
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import linstack
from linstack import stack, unstack

from .stored_models import NormalisedCritic

# The second is Dynamo's own, which it hides unless warnings are errors.
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:The .grad attribute")


class Net(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.first, self.last = nn.Linear(3, 4), nn.Linear(4, 2)
        self.scale, self.gate = nn.Parameter(torch.ones(4)), nn.Parameter(torch.zeros(()))
        self.register_buffer("weight_of_term", torch.zeros(()))
        self.run = forward

    def forward(self, *args):
        return self.run(self, *args)


def _nets(forward, count=3):
    return [Net(forward) for _ in range(count)]


def _straight_through(m, x):
    h = m.first(x)
    return m.last(h + (h.mean() - h.mean().detach()))


def _with_dropout(m, x):
    h = F.dropout(m.first(x), 0.2, m.training)
    return m.last(h - h.mean() * m.training)


MIXING = {
    "a norm of one's own": lambda m, x: m.last(F.layer_norm(m.first(x), m.scale.shape, m.scale)),
    "behind a gate": lambda m, x: m.last(m.first(x) + m.gate * m.first(x).mean()),
    "behind a buffer": lambda m, x: m.last(m.first(x) + m.weight_of_term * m.first(x).mean()),
    "in the inputs": lambda m, x: m.last(m.first(x - x.mean())),
    "in the gradient alone": _straight_through,
    "in training, with dropout": _with_dropout,
    "with noise": lambda m, x: m.last(m.first(x).softmax(1)) + torch.randn(2),
}


@pytest.mark.parametrize("name", MIXING)
@pytest.mark.parametrize("example", [torch.zeros, torch.randn])
def test_zeros_do_not_blind_the_check(name, example):
    models = _nets(MIXING[name])
    for model in models:
        nn.init.zeros_(model.last.weight)
    with pytest.raises(ValueError, match=r"stacked Net.*count dimensions from the end"):
        stack(models, example_inputs=example(5, 3))


def _until_small(y):
    while y.abs().max() > 100:
        y = y / 2
    return y


BRANCHES = {
    "on the largest": lambda y: y if y.max() < 10 else y / 10,
    "on a far threshold": lambda y: y if y.abs().max().item() < 1e6 else y * 0,
    "on the smallest": lambda y: y + 1 if y.min() < -50 else y,
    "on all": lambda y: y + 1 if (y.abs() < 1e-4).all() else y,
    "on NaN": lambda y: torch.zeros_like(y) if y.isnan().any() else y,
    "without an if": lambda y: y / y.abs().max().clamp(min=50),
    "in a loop": _until_small,
}


@pytest.mark.parametrize("name", BRANCHES)
def test_a_branch_on_values_that_the_examples_do_not_take(name):
    models = _nets(lambda m, x: BRANCHES[name](m.last(m.first(x).tanh())))
    with pytest.warns(UserWarning, match=r"stacked Net, one member decides .* torch\.where"):
        stack(models, example_inputs=torch.randn(5, 3) / 100)


def _validated(m, x):
    y = m.last(m.first(x))
    assert y.isfinite().all()
    return y


def _force(m, x):
    x.requires_grad_()
    return torch.autograd.grad(m.last(m.first(x).tanh()).sum(), x, create_graph=True)[0]


SOUND = {
    "an assertion": _validated,
    "where": lambda m, x: torch.where((y := m.first(x)).amax(-1, True) < 10, y, y / 10),
    "a norm of one's own": lambda m, x: m.last(F.layer_norm(m.first(x), (4,)) * m.scale + m.gate),
    "own dropout": lambda m, x: m.last(F.dropout(m.first(x), 0.5, m.training)),
    "a sample in training": lambda m, x: (
        torch.distributions.Gamma(m.first(x).exp(), 1).rsample() if m.training else m.first(x)
    ),
    "classes": lambda m, x: m.first(x).argmax(-1),
    "a gradient inside": _force,
    "in place": lambda m, x: m.first(x.mul_(2)),
    "a view of the input": lambda m, x: m.first(x.view(-1, 3).view(x.shape)),
}


@pytest.mark.parametrize("name", SOUND)
@pytest.mark.parametrize("count", [1, 3, 5])
def test_a_sound_forward_hears_nothing_and_the_check_leaves_no_trace(device, name, count):
    models = [model.to(device).eval() for model in _nets(SOUND[name], count)]
    x = torch.randn(5, 3, device=device)
    before, state = (x.clone(), copy.deepcopy(models[0].state_dict())), torch.get_rng_state()
    with torch.no_grad():
        together = stack(models, example_inputs=x)
    assert torch.equal(torch.get_rng_state(), state)
    assert_close((x, models[0].state_dict()), before, rtol=0, atol=0)
    assert all(p.grad is None for model in (together, *models) for p in model.parameters())
    assert_close(together(x.clone()[:, None]), torch.stack([m(x.clone()) for m in models], 1))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_rounding_that_a_norm_magnifies_is_no_fault(dtype):
    def build():
        return nn.Sequential(*(m for _ in range(2) for m in (nn.Linear(3, 3), nn.BatchNorm1d(3))))

    for rows in range(2, 9):
        stack(
            [build().to(dtype) for _ in range(3)], example_inputs=torch.ones(rows, 3, dtype=dtype)
        )


@dataclasses.dataclass
class Config:
    dropout: float


def _closure(value):
    return lambda x: x * value


@pytest.mark.parametrize(
    ("hold", "path"),
    [
        (Config, r"setting\.dropout"),
        (lambda p: {"net": {"p": p}}, r"setting\['net'\]\['p'\]"),
        (lambda p: [types.SimpleNamespace(p=p)], r"setting\[0\]\.p"),
        (lambda p: functools.partial(F.dropout, p=p), "setting.*'p'.*"),
        (_closure, "setting.*"),
        (np.float32, "setting"),
        (lambda p: np.array([p]), "setting"),
        (lambda p: [torch.tensor(p)], r"setting\[0\]"),
        (lambda p: [nn.Dropout(p)], r"setting\[0\]\.p"),
        (lambda p: torch.distributions.Normal(p, 1), r"setting\.loc"),
    ],
)
def test_a_setting_inside_an_object(hold, path):
    def models(*values):
        built = [nn.Sequential(nn.Linear(2, 2)) for _ in values]
        for model, value in zip(built, values, strict=True):
            model.setting = hold(value)
        return built

    stack(models(0.5, 0.5))
    message = rf"{path} of the model \(Sequential\) is .*0\.5.* in model 0 and .* in model 2"
    with pytest.warns(UserWarning, match=message):
        stack(models(0.5, 0.5, 0.0))


def test_models_in_different_modes():
    with pytest.warns(UserWarning, match="training of the model .* True in model 0 and False"):
        stack([nn.Linear(2, 2), nn.Linear(2, 2).eval()])


def test_what_the_models_share():
    trunk, heads = nn.Linear(2, 2), [nn.Linear(2, 2) for _ in range(3)]
    models = [nn.Sequential(trunk, head) for head in heads]
    with pytest.warns(UserWarning, match=r"share 0 \(Linear\), but each member gets a copy"):
        stack(models)
    with pytest.warns(UserWarning, match="more than once, so those members start identical"):
        stack([models[0]] * 3)
    trunk.requires_grad_(False)
    stack(models)
    norm = nn.BatchNorm1d(2, affine=False)
    with pytest.warns(UserWarning, match=r"share 1 \(BatchNorm1d\)"):
        stack([nn.Sequential(head, norm) for head in heads])


@pytest.mark.parametrize("copied", [lambda model: model, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_trained_checkpoint_loads_into_a_fresh_stack(copied):
    fresh, trained = ([NormalisedCritic() for _ in range(3)] for _ in range(2))
    for critic in trained:
        critic.mean.normal_()
    x = torch.randn(5, 4)
    source, target = (
        nn.ModuleDict({"q": copied(stack(models, example_inputs=x))}) for models in (trained, fresh)
    )
    assert target["q"].mean.shape == (4,)
    target.load_state_dict(source.state_dict())
    assert_close(target["q"](x[:, None]), torch.stack([critic(x) for critic in trained], 1))
    (member,) = unstack(linstack.select_members(target["q"], [2]))
    assert_close(member.state_dict(), trained[2].state_dict())
    assert b"linstack" not in pickle.dumps(member)


def test_concatenation_along_dim_1_is_told_what_to_write():
    models = _nets(lambda m, obs, act: m.first(torch.cat([obs, act], 1)))
    obs, act = torch.randn(5, 2), torch.randn(5, 1)
    cure = r"(?s)torch\.cat\(\[a, b\], dim=-1\)"
    with pytest.raises(ValueError, match=cure):
        stack(models, example_inputs=(obs, act))
    with pytest.warns(UserWarning, match="as in dim=-1"):
        unchecked = stack(models)
    with pytest.raises(RuntimeError, match=f"{cure}.*example_inputs"):
        unchecked(obs[:, None], act[:, None])


def test_an_unchecked_stack_compiles_and_unstacks():
    torch.compiler.reset()
    with pytest.warns(UserWarning, match="pass example_inputs"):
        model, x = stack([NormalisedCritic() for _ in range(2)]), torch.randn(5, 1, 4)
    assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(x), model(x))
    assert b"linstack._" not in pickle.dumps(model)
    assert b"linstack" not in pickle.dumps(unstack(model))


@pytest.mark.parametrize("first", [nn.ReLU(inplace=True), nn.Dropout(0, inplace=True)])
def test_a_first_module_that_works_in_place(first):
    models = [nn.Sequential(nn.Identity(), first, nn.Linear(3, 2)) for _ in range(3)]
    x = torch.randn(5, 3)
    expected = torch.stack([model(x.clone()) for model in models], 1)
    assert_close(pickle.loads(pickle.dumps(stack(models)))(x[:, None]), expected)
