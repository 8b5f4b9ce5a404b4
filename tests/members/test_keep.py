"""`keep_members_`: those that stay train on as if nothing had happened."""

import copy
import functools
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import linstack
from linstack import keep_members_, optim
from tests.members.test_optim import (
    SETTINGS,
    X,
    assert_members_are,
    builds,
    outputs,
    plain,
    train,
)

OPTIMIZERS = {
    f"our {name}": functools.partial(getattr(optim, name), **SETTINGS[name]) for name in SETTINGS
} | {
    name: lambda model, name=name: getattr(torch.optim, name)(
        model.named_parameters(), 0.01, **{"momentum": 0.9} if name in ("SGD", "RMSprop") else {}
    )
    for name in "SGD Adam AdamW Adamax NAdam RAdam RMSprop Adagrad Adadelta Rprop ASGD".split()  # noqa: SIM905
}


@builds
@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_those_that_stay_train_on_as_before(build, make, at_any_cost):
    models = [plain().double() for _ in range(4)]
    whole, halved = (build(copy.deepcopy(models)) for _ in range(2))
    for model in (whole, halved):
        optimizer = make(model)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        for members in ([2, 0, 1], torch.tensor([True, False, True]), None):
            train(model, optimizer, 2, scheduler)
            if model is halved and members is not None:
                keep_members_(model, optimizer, members)
    assert_members_are(halved, [linstack.unstack(whole)[at] for at in (2, 1)])
    assert [*map(id, optimizer.param_groups[0]["params"])] == [*map(id, halved.parameters())]
    assert set(optimizer.state) == set(halved.parameters())
    make_anew = type(optimizer)
    fresh = make_anew(halved if make_anew.__module__ == "linstack.optim" else halved.parameters())
    fresh.load_state_dict(optimizer.state_dict())


def test_the_kernel_goes_on_with_the_right_settings(cpu_backend):
    whole = linstack.accelerate(linstack.stack([plain() for _ in range(4)]))
    halved = copy.deepcopy(whole)
    for model in (whole, halved):
        train(model, optimizer := optim.AdamW(model, **SETTINGS["AdamW"]), 2)
        loss = outputs(model).sum()  # Its graph is still alive afterwards.
        if model is halved:
            keep_members_(model, optimizer, [2, 0])
        train(model, optimizer, 2)
    assert loss.requires_grad
    assert_members_are(halved, [linstack.unstack(whole)[at] for at in (2, 0)])


@builds
def test_it_may_come_between_the_backward_pass_and_the_step(build):
    together = build([plain() for _ in range(4)])
    optimizer, before = optim.SGD(together, [1, 2, 3, 4]), linstack.unstack(copy.deepcopy(together))
    outputs(together).sum().backward()
    with torch.inference_mode():
        keep_members_(together, optimizer, 2)
    optimizer.step()
    (member,) = linstack.unstack(together)
    assert_close(before[2][3].bias - member[3].bias, torch.full((2,), 3.0 * len(X)))


def test_a_batch_ensemble_keeps_what_is_shared():
    model = linstack.BatchEnsemble(plain(), 4, convert_layers=True, combine="stack").eval()
    train(model, optimizer := torch.optim.Adam(model.parameters()), 2)
    expected, weight = model(X)[:, [3, 1]], model.core_model[0].weight
    keep_members_(model, optimizer, [3, 1])
    assert_close(model(X), expected)
    assert model.core_model[0].weight is weight
    train(model, optimizer, 1)
    assert {int(state["step"]) for state in optimizer.state.values()} == {3}


@pytest.mark.parametrize("stacked", [False, True])
def test_the_members_stay_your_models_and_the_others_keep_their_values(stacked):
    trunk = nn.Linear(4, 4)
    models = [nn.Sequential(trunk, plain()) for _ in range(4)]
    together = linstack.Ensemble(models, stacked=stacked).eval()
    train(together, optimizer := optim.AdamW(together, [0.1, 0.2, 0.3, 0.4]), 1)
    expected, dropped = together(X), copy.deepcopy(models[0][1].state_dict())
    keep_members_(together, optimizer, [3, 1])
    assert list(together) == [models[3], models[1]]
    assert_close(torch.stack([model(X) for model in models]), expected)
    assert_close(pickle.loads(pickle.dumps(together))(X), expected[[3, 1]])
    train(together, optimizer, 1)
    assert_close(models[0][1].state_dict(), dropped, rtol=0, atol=0)
    assert_close(together(X), torch.stack([models[3](X), models[1](X)]))
    assert int(optimizer.state[trunk.weight]["step"]) == 2


def test_an_optimizer_for_each_member_and_one_that_looks_at_whole_tensors():
    together = linstack.Ensemble([plain() for _ in range(3)])
    optimizers = [torch.optim.Adafactor(model.parameters()) for model in together]
    for optimizer in optimizers:
        train(together, optimizer, 1)
    keep_members_(together, optimizers, [2])
    keep_members_(together, optimizers, [0])
    assert [len(optimizer.state) for optimizer in optimizers] == [0, 0, 5]


def test_declared_tensors_and_ties_follow():
    class Scaled(nn.Module):
        per_member = ("gain", "same", "size")

        def __init__(self):
            super().__init__()
            self.layer, self.size = linstack.StackedLinearLayer(3, 4, 2), 3
            self.gain = self.same = nn.Parameter(torch.arange(3.0), requires_grad=False)

    keep_members_(model := Scaled(), None, [2, 1])
    assert (model.size, model.gain.tolist(), model.gain.requires_grad) == (2, [2, 1], False)
    assert model.same is model.gain


def test_an_optimizer_that_was_left_out_raises():
    model = linstack.stack([plain() for _ in range(4)])
    forgotten = torch.optim.SGD(model.parameters())
    keep_members_(model, None, [3, 2])
    with pytest.raises(ValueError, match="pass it every optimizer"):
        forgotten.step()


@builds
def test_an_earlier_view_never_shows_another_member(build):
    model = build([plain() for _ in range(4)]).eval()
    views = [linstack.member_view(model, member) for member in range(4)]
    expected = [outputs(view) for view in views]
    keep_members_(model, None, [3, 2])
    for view, values in zip(views, expected, strict=True):
        if isinstance(model, linstack.Ensemble):
            assert_close(outputs(view), values)
        else:
            with pytest.raises(ValueError, match="renumbered"):
                view(X[:, None])


class _Factored(torch.optim.Adam):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.state[self.param_groups[0]["params"][-1]]["columns"] = torch.ones(7)


def _frozen(model):
    linstack.freeze(model, optimizer := torch.optim.SGD(model.parameters()), members=0)
    return optimizer


def _hooked(model):
    model[0].weight.register_hook(print)


@pytest.mark.parametrize(
    ("make", "members", "error", "message"),
    [
        (optim.SGD, [], ValueError, "at least one member"),
        (optim.SGD, [4], IndexError, "does not fit the 4"),
        (optim.SGD, [1, 1], ValueError, r"at most once, got \[1, 1\]"),
        (lambda m: "adam", [1], TypeError, "got str"),
        (lambda m: torch.optim.LBFGS(m.parameters()), [1], ValueError, "state of LBFGS"),
        (lambda m: torch.optim.Adafactor(m.parameters()), [1], ValueError, "state of Adafactor"),
        (lambda m: _Factored(m.parameters()), [1], ValueError, "in columns of the state"),
        (lambda m: torch.optim.SGD(plain().parameters()), [1], ValueError, "trains none"),
        (lambda m: optim.SGD(nn.ModuleList([m, copy.deepcopy(m)])), [1], ValueError, "outside"),
        (_frozen, [1], ValueError, "end the model's freeze"),
        (_hooked, [1], ValueError, "hook on 0.weight"),
    ],
)
def test_a_refusal_changes_nothing(make, members, error, message):
    model = linstack.stack([plain() for _ in range(4)]).eval()
    optimizer, parameters, expected = make(model), list(model.parameters()), outputs(model)
    with pytest.raises(error, match=message):
        keep_members_(model, optimizer, members)
    assert list(model.parameters()) == parameters
    assert torch.equal(outputs(model), expected)


def test_it_works_once_a_freeze_has_ended():
    layer = linstack.StackedLinearLayer(3, 4, 2)
    with linstack.freeze(layer, optimizer := optim.SGD(layer), members=0):
        train(layer, optimizer, 1)
    keep_members_(layer, optimizer, [1, 2])
    assert layer.n_stacks == 2
