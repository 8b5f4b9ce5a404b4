"""`Ensemble(models, stacked=True)` has stacked parameters, and members whose tensors are rows."""

import copy
import io
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import linstack
from linstack import Ensemble
from tests.any_models import Critic, Made, with_statistics
from tests.ensembles import X, loop, looping, vectorised, with_a_twin

pytestmark = pytest.mark.usefixtures("at_any_cost")


def _stacked(count=3):
    return with_a_twin([with_statistics() for _ in range(count)], stacked=True)


def test_its_parameters_are_stacked_and_its_members_are_the_models():
    models = [with_statistics() for _ in range(3)]
    values = torch.stack([model[0].weight for model in models])
    ensemble = Ensemble(models, stacked=True)
    assert list(ensemble) == models
    assert list(ensemble.state_dict()) == [f"stacked.{key}" for key in models[0].state_dict()]
    assert torch.equal(ensemble.stacked[0].weight, values)
    models[1](X).sum().backward()
    assert ensemble.stacked[3].bias.grad.tolist() == [[0, 0], [6, 6], [0, 0]]
    assert ensemble.stacked[1].num_batches_tracked.tolist() == [0, 1, 0]


def test_what_is_saved_or_copied_of_a_member_is_that_member_alone():
    ensemble, twin = with_a_twin([nn.Linear(64, 64) for _ in range(20)], stacked=True)
    for part, weights_only in ((ensemble[7].state_dict(), True), (ensemble[7], False)):
        torch.save(part, file := io.BytesIO())
        assert len(file.getvalue()) < 2 * 64 * 65 * 4
        assert b"linstack" not in file.getvalue()
        opened = torch.load(io.BytesIO(file.getvalue()), weights_only=weights_only)
        assert_close(opened if weights_only else opened.state_dict(), twin[7].state_dict())
    plain = copy.deepcopy(ensemble[7])
    assert type(plain.weight) is nn.Parameter
    plain.weight.data.zero_()
    assert ensemble[7].weight.any()


def test_a_copy_runs_its_own_layers_through_a_closure():
    def build():
        model = Made(lambda m, x: m.last(x))
        model.last = lambda x: model.b(x)
        return model

    ensemble = Ensemble([build() for _ in range(3)], stacked=True)
    other = linstack.select_members(ensemble, [2, 0])
    other.stacked.b.weight.data.zero_()
    assert_close(other(X), other.stacked.b.bias[:, None].expand(2, 6, 4))


def test_what_is_changed_on_stacked_reaches_the_members():
    def build():
        layers = nn.Sequential(nn.Linear(4, 4), nn.LeakyReLU(1.0))
        config = SimpleNamespace(gain=1)
        return Made(lambda m, x: m.layers(x) * m.config.gain, layers=layers, config=config)

    ensemble, seen = Ensemble([build() for _ in range(2)], stacked=True), []
    y, layers = ensemble(X), ensemble.stacked.layers
    with layers[0].register_forward_hook(lambda module, args, z: seen.append(z)), looping("hook"):
        ensemble(X)
    assert_close(torch.stack(seen), y)
    with vectorised():
        layers[1].negative_slope = 0.0
        assert_close(ensemble(X), y.relu())
    ensemble.stacked.config.gain = 2
    assert_close(ensemble(X), y.relu() * 2)
    layers[1] = nn.Tanh()
    assert_close(ensemble(X), y.tanh() * 2)
    ensemble.eval()
    layers[1].train()
    assert [layer.training for layer in ensemble[1].layers] == [False, True]


@pytest.mark.parametrize(
    "change",
    [
        lambda stacked: stacked.append(nn.Linear(2, 2)),
        lambda stacked: stacked.__delitem__(2),
        lambda stacked: stacked[0].register_buffer("more", torch.zeros(3)),
    ],
)
def test_stacked_takes_no_new_tensors(change):
    ensemble, _ = _stacked()
    change(ensemble.stacked)
    with pytest.raises(ValueError, match="has changed on `stacked` and holds tensors"):
        ensemble[0].state_dict()


def test_a_shallow_copy_shares_the_parameters():
    ensemble, twin = _stacked()
    other = copy.copy(ensemble)
    assert other.stacked is ensemble.stacked
    assert_close([[other(X)], [ensemble(X)]], [loop(twin, X)] * 2)


def test_an_optimizer_that_was_made_before_raises():
    models = nn.ModuleList(nn.Linear(4, 2) for _ in range(3))
    optimizer = torch.optim.Adam(models.parameters())
    Ensemble(models, stacked=True)(X).sum().backward()
    with pytest.raises(ValueError, match="make the optimizer afterwards"):
        optimizer.step()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda e: e.append(with_statistics()), "members of a stacked Ensemble are fixed"),
        (lambda e: e.pop(0), "are fixed"),
        (lambda e: e[1].double(), "only rows"),
        (lambda e: e[1].requires_grad_(False), "only rows"),
        (lambda e: e[1][0].weight.register_hook(print), "only rows"),
        (lambda e: setattr(e[1][0], "bias", None), "only rows"),
        (lambda e: setattr(e[1][1], "running_mean", torch.zeros(5)), "only rows"),
        (lambda e: torch.optim.Adam(e[1:].parameters()), "non-leaf"),
        (lambda e: linstack.freeze(e[1:], torch.optim.SGD(e.parameters())), "whole ensemble"),
        (lambda e: Ensemble(e, stacked=True), "stacked Ensemble already"),
    ],
)
def test_what_a_row_cannot_do_raises(change, message):
    ensemble, twin = _stacked()
    with pytest.raises(ValueError, match=message):
        change(ensemble)
    assert_close([ensemble(X)], loop(twin, X))


def _tied(is_tied):
    model = Made(None)
    model.b.weight = model.a.weight if is_tied else model.b.weight
    return model


def _overlapping():
    model = Made(None)
    model.b.weight = nn.Parameter(model.a.weight[1:])
    return model


def _hooked():
    model = nn.Linear(2, 2)
    model.bias.register_hook(print)
    return model


def _with_an_optimizer():
    model = nn.Linear(2, 2)
    model.optimizer = torch.optim.SGD(model.parameters())
    return model


class _WithExtraState(nn.Linear):
    def get_extra_state(self):
        return 1


@pytest.mark.parametrize(
    ("models", "message"),
    [
        (lambda: [Critic(8), Critic(9)], r"fc1.weight is \(8, 5\) .* \(9, 5\) .* in model 1"),
        (lambda: [nn.Linear(2, 2), nn.Linear(2, 2, bias=False)], "bias .* absent in model 1"),
        (lambda: [nn.Linear(2, 2), nn.Linear(2, 2).double()], "float64"),
        (lambda: [nn.Linear(2, 2), nn.Linear(2, 2).requires_grad_(False)], "frozen in model 1"),
        (lambda: [_tied(False), _tied(True)], "tied to a.weight in model 1"),
        (lambda: [a := Critic(), Critic(), a], "of model 2 shares its memory"),
        (lambda: [_overlapping()], "b.weight of model 0 shares its memory with a.weight"),
        (lambda: [nn.Linear(2, 2), _hooked()], "bias of model 1 .* has a hook"),
        (lambda: [_with_an_optimizer()], "holds an optimizer"),
        (lambda: [_WithExtraState(2, 2)], "stores _extra_state"),
        (lambda: [nn.LazyLinear(2)], "call each model once"),
        (lambda: [nn.Embedding(2, 2, sparse=True)], "sparse gradient"),
        (lambda: [torch.compile(nn.Linear(2, 2), backend="eager")], "is compiled"),
        (list, "at least one model"),
    ],
)
def test_what_it_cannot_honour_is_refused_and_left_as_it_was(models, message):
    models = models()
    before = [id(p) for model in models for p in model.parameters()]
    with pytest.raises(ValueError, match=message):
        Ensemble(models, stacked=True)
    assert [id(p) for model in models for p in model.parameters()] == before


def test_a_step_between_a_call_and_its_backward_pass_is_an_error():
    ensemble, _ = _stacked()
    y = ensemble[0](X)
    with torch.no_grad():
        ensemble.stacked[0].weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
