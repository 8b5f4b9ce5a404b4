"""Picking, adding, viewing, freezing, clipping and initialising members."""

import contextlib
import copy
import io
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import linstack
from linstack import add_members, freeze, member_view, select_members


def _plain():
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 2))


def _ensemble(kind, count):
    if kind == "stacked":
        return linstack.stack([_plain() for _ in range(count)])
    return linstack.BatchEnsemble(_plain(), count, repeat_training_inputs=True, convert_layers=True)


def _outputs(model, x):
    """(members, rows, outputs)."""
    if isinstance(model, linstack.BatchEnsemble):
        return model(x).view(model.num_estimators, len(x), -1)
    return model(x[:, None]).transpose(0, 1)


def _loss(model):
    model.zero_grad()
    x = torch.linspace(-1, 1, 32).view(8, 4).sin().to(next(model.parameters()))
    loss = (_outputs(model, x) - 1).square().sum()
    loss.backward()
    return loss


@pytest.fixture(params=["stacked", "rank-1"])
def kind(request):
    return request.param


@pytest.fixture
def model(kind):
    model = _ensemble(kind, 5)
    _loss(model)  # moves the running statistics
    return model.eval()


X = torch.linspace(-2, 2, 12).view(3, 4)


def test_select_members(kind, model):
    chosen, expected = select_members(model, [4, 0, 2]), _outputs(model, X)[[4, 0, 2]]
    for parameter in model.parameters():
        parameter.data.zero_()
    assert_close(_outputs(chosen, X), expected)
    assert "=3" in repr(chosen)
    assert "=5" not in repr(chosen)
    rebuilt = _ensemble(kind, 3).eval()
    rebuilt.load_state_dict(chosen.state_dict())
    assert_close(_outputs(rebuilt, X), expected)
    with pytest.raises(RuntimeError, match="checkpoint has 3 members, and the model has 5"):
        model.load_state_dict(chosen.state_dict(), strict=False)


def test_add_members(kind, model):
    grown = add_members(model, 2)
    outputs = _outputs(grown, X)
    assert_close(outputs[:5], _outputs(model, X))
    assert len(outputs[:, 0, 0].unique()) == 7
    _ensemble(kind, 7).load_state_dict(grown.state_dict())
    if kind == "stacked":
        assert_close(linstack.unstack(grown)[6][1].state_dict(), nn.BatchNorm1d(6).state_dict())


def test_a_member_added_after_conversion_starts_like_the_others():
    plain = _plain().eval()
    model = linstack.BatchEnsemble(copy.deepcopy(plain), 2, convert_layers=True, init="ones").eval()
    assert_close(_outputs(add_members(model, 1), X)[2], plain(X))


def test_member_view_trains_one_member_of_the_original(model):
    view, before = member_view(model, -2), _outputs(model, X)
    assert_close(_outputs(view, X), before[3:4])
    assert set(view.parameters()) == set(model.parameters())
    optimizer = torch.optim.AdamW(linstack.param_groups(view, weight_decay=0.1), 0.1)
    with freeze(model, optimizer, members=[0, 1, 2, 4], shared=True):
        _loss(view.train())
        assert linstack.clip_grad_norm_(view, 1).nonzero().tolist() == [[3]]
        optimizer.step()
    after = _outputs(model, X)
    assert [torch.equal(*pair) for pair in zip(before, after, strict=True)] == [1, 1, 1, 0, 1]
    assert_close(_outputs(view.eval(), X), after[3:4])
    with pytest.raises(ValueError, match="got a member_view"):
        select_members(view, [0])


OPTIMIZERS = {
    "AdamW": lambda parameters: torch.optim.AdamW(parameters, 0.01, weight_decay=0.1),
    "fused AdamW": lambda parameters: torch.optim.AdamW(
        parameters, 0.01, weight_decay=0.1, fused=True
    ),
    "SGD": lambda parameters: torch.optim.SGD(parameters, 0.001, 0.9, weight_decay=0.1),
    "Adafactor": lambda parameters: torch.optim.Adafactor(parameters, weight_decay=0.1),
    "LBFGS": lambda parameters: torch.optim.LBFGS(parameters, 0.01, max_iter=2),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("with_closure", [False, True])
def test_a_zero_gradient_is_no_freeze(device, kind, name, with_closure):
    model, x = _ensemble(kind, 3).to(device), X.to(device)
    optimizer = OPTIMIZERS[name](model.parameters())

    def train(steps):
        model.train()
        for _ in range(steps):
            if with_closure or name == "LBFGS":
                optimizer.step(lambda: _loss(model))
            else:
                _loss(model)
                optimizer.step()
        return _outputs(model.eval(), x)

    before = train(3)  # leaves momentum
    handle = freeze(model, optimizer, members=[0, 1], shared=True)
    after = train(20)
    assert [torch.equal(*pair) for pair in zip(before, after, strict=True)] == [True, True, False]
    handle.remove()
    assert not torch.equal(train(1)[0], before[0])


def _fail(*_):
    raise KeyError


@pytest.mark.parametrize("exception", ["checkpoint", "in a hook"])
def test_a_frozen_member_survives_an_exception_in_its_norm(exception):
    model = linstack.stack([_plain()[:2] for _ in range(3)])
    if exception == "in a hook":
        model[1].register_forward_hook(_fail)
    freeze(model, torch.optim.SGD(model.parameters()), members=[1])
    before = copy.deepcopy(model.state_dict())
    with contextlib.suppress(KeyError):
        checkpoint(model, X[:, None], use_reentrant=False).square().sum().backward()
    after = model.state_dict()
    assert all(torch.equal(after[key][1], before[key][1]) for key in before)
    assert not torch.equal(after["1.running_mean"][0], before["1.running_mean"][0])


@pytest.mark.parametrize("then", ["step", "remove"])
def test_a_frozen_member_survives_an_exception_in_a_step(then):
    layer = linstack.StackedLinearLayer(3, 4, 2)
    optimizer, before = torch.optim.AdamW(layer.parameters()), layer.weight[1].clone()
    failure = optimizer.register_step_post_hook(_fail)
    handle = freeze(layer, optimizer, members=[1])
    layer(X[:, None]).sum().backward()
    with failure, pytest.raises(KeyError):
        optimizer.step()
    optimizer.step() if then == "step" else handle.remove()
    assert torch.equal(layer.weight[1], before)


def test_freeze_tells_of_an_optimizer_that_trains_another_model(model):
    with pytest.warns(UserWarning, match="trains none of the parameters"):
        freeze(model, torch.optim.SGD(copy.deepcopy(model).parameters()), members=[0])


def test_without_shared_the_shared_weight_trains():
    layer = linstack.BatchLinear(4, 2, 3)
    optimizer, before = torch.optim.AdamW(layer.parameters()), copy.deepcopy(layer)
    freeze(layer, optimizer, members={1})
    layer(X).sum().backward()
    optimizer.step()
    assert (layer.r_group == before.r_group).all(1).tolist() == [False, True, False]
    assert (layer.weight != before.weight).all()


def test_a_frozen_model_loads_and_saves_and_its_copies_are_free(kind, model):
    other, optimizer = _ensemble(kind, 5).eval(), torch.optim.SGD(model.parameters(), 0.1)
    freeze(model, optimizer, members=range(5), shared=True)
    model.load_state_dict(other.state_dict())
    _loss(model.train())
    optimizer.step()
    assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)
    torch.save(model, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    _loss(loaded)
    assert not torch.equal(_outputs(loaded.eval(), X), _outputs(other, X))


@pytest.mark.parametrize("factor", [1e6, math.nan])
def test_clipping_couples_no_members(factor):
    models, x = [_plain().double() for _ in range(3)], X.double()
    together = linstack.stack(models)
    (together(x[:, None]).square() * torch.tensor([[factor], [1], [1e-4]])).sum().backward()
    norms = linstack.clip_grad_norm_(together, 0.1)
    assert not norms[0] < 1e3
    for member, scale in ((1, 1), (2, 1e-4)):
        (models[member](x).square() * scale).sum().backward()
        assert_close(norms[member], nn.utils.clip_grad_norm_(models[member].parameters(), 0.1))
        for ours, alone in zip(together.parameters(), models[member].parameters(), strict=True):
            assert_close(ours.grad[member], alone.grad)


def test_what_is_shared_is_clipped_as_one_more_group():
    layer = linstack.BatchLinear(4, 2, 3)
    assert linstack.clip_grad_norm_(layer, 0.5).tolist() == [0, 0, 0]
    (1000 * layer(X)).sum().backward()
    linstack.clip_grad_norm_(layer, 0.5)
    own = torch.cat([layer.r_group.grad, layer.s_group.grad, layer.bias.grad], 1)
    assert_close(
        torch.cat([own.norm(dim=1), layer.weight.grad.norm()[None]]), torch.full((4,), 0.5)
    )


def test_param_groups(kind, model):
    names = {parameter: name for name, parameter in model.named_parameters()}
    no_effect = pytest.warns(UserWarning, match="member_lr=0.5 has no effect.*Sequential has none")
    with no_effect if kind == "stacked" else contextlib.nullcontext():
        groups = linstack.param_groups(model, weight_decay=0.1, member_lr=0.5)
    groups = torch.optim.AdamW(groups, 0.01).param_groups
    found = {
        names[p].removeprefix("core_model."): (g["weight_decay"], g["lr"])
        for g in groups
        for p in g["params"]
    }
    assert len(found) == len(names)
    decayed = {
        "stacked": ["0.weight", "3.weight"],
        "rank-1": ["0.linear.weight", "3.linear.weight"],
    }
    assert [name for name, (decay, _) in found.items() if decay] == decayed[kind]
    own = [f"{layer}.{name}" for layer in "03" for name in ("r_group", "s_group", "bias")]
    assert [name for name, (_, lr) in found.items() if lr == 0.5] == (
        own if kind == "rank-1" else []
    )


@pytest.mark.parametrize("init", [nn.init.kaiming_normal_, nn.init.orthogonal_, torch.randn_like])
def test_each_member_is_initialised_as_a_matrix(init):
    layer = linstack.StackedLinearLayer(8, 64, 256)
    torch.manual_seed(1)
    linstack.init_members_(layer, init)
    torch.manual_seed(1)
    assert_close(layer.weight.data, torch.stack([init(torch.empty(256, 64)) for _ in range(8)]))


def _fails_at_last(matrix):
    matrix.zero_()
    if len(matrix) == 2:
        raise ValueError("no")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m: select_members(m, [5]), IndexError, "members does not fit the 5"),
        (lambda m: select_members(m, []), ValueError, "at least one member"),
        (lambda m: select_members(_plain(), [0]), ValueError, "linstack's layers"),
        (
            lambda m: select_members(nn.ModuleList([m, _ensemble("stacked", 2)]), 0),
            ValueError,
            r"\[2, 5\]",
        ),
        (lambda m: add_members(m, -1), ValueError, "got -1"),
        (lambda m: member_view(m, []), ValueError, "one member"),
        (lambda m: freeze(m, torch.optim.SGD(m.parameters()), members=[7]), IndexError, "members"),
        (lambda m: freeze(m, "adam", members=[0]), TypeError, "got str"),
        (lambda m: linstack.clip_grad_norm_(m, -1), ValueError, "got -1"),
        (lambda m: linstack.clip_grad_norm_(m.parameters(), 1), TypeError, "got generator"),
        (lambda m: linstack.param_groups(m, weight_decay=math.nan), ValueError, "got nan"),
        (lambda m: linstack.init_members_(m, _fails_at_last), ValueError, "no"),
    ],
)
def test_a_bad_argument_changes_nothing(model, call, error, message):
    before = [t.clone() for p in model.parameters() for t in (p, p.grad)]
    with pytest.raises(error, match=message):
        call(model)
    assert_close([t for p in model.parameters() for t in (p, p.grad)], before, rtol=0, atol=0)


def test_a_parametrized_member_tensor_is_refused():
    layer = nn.utils.parametrizations.weight_norm(linstack.StackedLinearLayer(3, 4, 5))
    with pytest.raises(ValueError, match="its weight is parametrized"):
        linstack.clip_grad_norm_(layer, 1)
