"""Picking, adding, viewing, freezing, clipping and initialising members."""

import contextlib
import copy
import gc
import io
import math
import pickle
import re
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import linstack
from linstack import add_members, freeze, member_view, select_members
from tests.ensembles import both_forms
from tests.support import ran_on_a_kernel


def _plain():
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 2))


def _ensemble(kind, count):
    if kind == "stacked":
        return linstack.stack([_plain() for _ in range(count)])
    if kind.startswith("any"):
        return linstack.Ensemble([_plain() for _ in range(count)], stacked=kind == "any stacked")
    return linstack.BatchEnsemble(_plain(), count, repeat_training_inputs=True, convert_layers=True)


def _stacked_ensemble(models):
    return linstack.Ensemble(models, stacked=True)


def _outputs(model, x):
    """(members, rows, outputs)."""
    if isinstance(model, linstack.BatchEnsemble):
        return model(x).view(model.num_estimators, len(x), -1)
    return model(x) if isinstance(model, linstack.Ensemble) else model(x[:, None]).transpose(0, 1)


def _loss(model):
    model.zero_grad()
    x = torch.linspace(-1, 1, 32).view(8, 4).sin().to(next(model.parameters()))
    loss = (_outputs(model, x) - 1).square().sum()
    loss.backward()
    return loss


@pytest.fixture(params=["stacked", "rank-1", "any", "any stacked"])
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
    assert re.search("=3|3 x", repr(chosen))
    assert not re.search("=5|5 x", repr(chosen))
    rebuilt = _ensemble(kind, 3).eval()
    rebuilt.load_state_dict(chosen.state_dict())
    assert_close(_outputs(rebuilt, X), expected)
    if kind != "any":  # That loads as a list does.
        with pytest.raises(RuntimeError, match="checkpoint has 3 members, and the model has 5"):
            model.load_state_dict(chosen.state_dict(), strict=False)


# A view of an `Ensemble` is a list of its members, which the tests of that cover.
made_of_layers = pytest.mark.parametrize("kind", ["stacked", "rank-1"])


@made_of_layers
def test_add_members(kind, model):
    grown = add_members(model, 2)
    outputs = _outputs(grown, X)
    assert_close(outputs[:5], _outputs(model, X))
    assert len(outputs[:, 0, 0].unique()) == 7
    _ensemble(kind, 7).load_state_dict(grown.state_dict())
    if kind != "rank-1":
        assert_close(linstack.unstack(grown)[6][1].state_dict(), nn.BatchNorm1d(6).state_dict())


def test_a_member_added_after_conversion_starts_like_the_others():
    plain = _plain().eval()
    model = linstack.BatchEnsemble(copy.deepcopy(plain), 2, convert_layers=True, init="ones").eval()
    assert_close(_outputs(add_members(model, 1), X)[2], plain(X))


@made_of_layers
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


PICKS = [[3], [1, 2], [0, 4], [3, 1], [4, 0, 1], [2, 2], torch.tensor([-1, 0]), range(1, 5, 2)]


@made_of_layers
@pytest.mark.parametrize("members", PICKS, ids=str)
@pytest.mark.parametrize("training", [False, True])
def test_a_view_of_several_members_is_their_selection(kind, model, members, training):
    rows = torch.arange(5)[torch.as_tensor(members)]
    chosen, view = select_members(model, members), member_view(model, members)
    before = copy.deepcopy(model.state_dict())
    assert_close(_loss(view.train(training)), _loss(chosen.train(training)))
    assert not model.training
    assert not any(module.training for module in model.modules())
    whole = model.state_dict(keep_vars=True)
    for name, expected in chosen.state_dict(keep_vars=True).items():
        has_members = whole[name].shape != expected.shape
        values = before[name].index_put((rows,), expected) if has_members else expected
        assert_close(whole[name], values)
        if (gradient := expected.grad) is not None:
            zeros = torch.zeros_like(whole[name])
            gradient = zeros.index_add(0, rows, gradient) if has_members else gradient
            assert_close(whole[name].grad, gradient, atol=1e-4, rtol=1e-4)


def test_a_view_follows_its_model_and_a_new_view_sees_a_changed_one(kind, model):
    view = member_view(model, [3, 1])
    model.load_state_dict(_ensemble(kind, 5).state_dict())
    assert_close(_outputs(view, X), _outputs(model, X)[[3, 1]])
    assert_close(_outputs(copy.deepcopy(view), X), _outputs(view, X))
    next(m for m in model.modules() if isinstance(m, nn.Sequential))[2] = nn.ReLU()
    assert_close(_outputs(member_view(model, [3, 1]), X), _outputs(model, X)[[3, 1]])


def test_a_view_does_not_keep_its_model_alive(kind):
    model = _ensemble(kind, 2)
    _outputs(member_view(model, 0), X)
    reference = weakref.ref(next(model.parameters()))
    del model
    gc.collect()
    assert reference() is None


@pytest.mark.slow
@pytest.mark.usefixtures("at_any_cost")
def test_a_view_reaches_the_kernels_and_compiles(kind, model):
    view = member_view(linstack.accelerate(model), [4, 1])
    assert ran_on_a_kernel(_outputs(view, X))
    torch.compiler.reset()
    compiled = torch.compile(lambda x: _outputs(view, x), backend="aot_eager")
    assert_close(compiled(X), _outputs(model, X)[[4, 1]])
    inside = torch.compile(lambda x: _outputs(member_view(model, [0, 2]), x), backend="aot_eager")
    assert_close(inside(X), _outputs(model, X)[[0, 2]])


@pytest.mark.parametrize("kind", ["stacked", "rank-1", "any"])
@pytest.mark.parametrize("members", [[2], [3, 0, 1]], ids=str)
def test_tools_that_exchange_the_tensors_of_a_view_leave_it_whole(kind, model, members):
    view, x = member_view(model, members), X[:, None] if kind == "stacked" else X
    expected, copies = view(x), {name: p.clone() for name, p in view.named_parameters()}
    assert_close(torch.func.functional_call(view, copies, x), expected)
    assert_close(torch.export.export(view, (x,)).module()(x), expected)
    view.load_state_dict(view.state_dict())
    assert_close(view(x), expected)


@made_of_layers
@pytest.mark.parametrize("members", [[1], [3, 0, 1]], ids=str)
def test_a_view_follows_the_mode_the_moves_and_the_settings_of_its_model(kind, model, members):
    view = member_view(model.train(), members)
    before = copy.deepcopy(model.eval().state_dict())
    assert_close(_outputs(view, X), _outputs(model, X)[members])
    assert_close(model.state_dict(), before)
    _loss(model.double().float().train())
    next(m for m in model.modules() if isinstance(m, nn.BatchNorm1d)).eps = 0.5
    model.eval()
    assert_close(_outputs(view, X), _outputs(model, X)[members])
    view.train()
    model.double()
    _outputs(view, X.double())
    assert (view.training, model.training) == (True, False)


@made_of_layers
def test_functional_call_on_a_view_holds_while_the_view_follows_its_model(kind, model):
    view, x = member_view(model.train(), [2, 0]), X[:, None] if kind == "stacked" else X
    other = copy.deepcopy(model.eval())
    for parameter in other.parameters():
        parameter.data.mul_(2)
    tensors = dict((expected := member_view(other, [2, 0])).named_parameters())
    assert_close(torch.func.functional_call(view, tensors, x), expected(x))
    assert_close(_outputs(view, X), _outputs(model, X)[[2, 0]])
    next(m for m in model.modules() if isinstance(m, nn.Sequential))[2] = nn.ReLU()
    assert_close(_outputs(view, X), _outputs(model, X)[[2, 0]])


class _Routing(nn.Module):
    """Whoever routes rows stacks the parts of a model, and calls them."""

    def __init__(self):
        super().__init__()
        self.first = linstack.stack([nn.Linear(4, 6) for _ in range(5)])
        self.norm = linstack.stack([nn.LayerNorm(6) for _ in range(5)])
        nn.init.normal_(self.norm.weight)

    def forward(self, x, subset=None):
        return self.norm(self.first(x, stack_subset=subset), stack_subset=subset)


@pytest.mark.parametrize(
    "subset",
    [[3, 1], [2], 2, slice(1, 4), torch.tensor([[4, 0]]), torch.tensor([[0, 1], [4, 4], [2, 0]])],
    ids=str,
)
def test_stacked_parts_take_a_stack_subset(subset):
    model, index = _Routing(), torch.arange(5)[subset]
    assert_close(model(X[:, None], subset), model(X[:, None])[torch.arange(3)[:, None], index])


def test_shared_parameters_are_clipped_at_the_largest_of_the_members_norms():
    layer = linstack.BatchLinear(4, 2, 3)
    (1000 * layer(X)).sum().backward()
    linstack.clip_grad_norm_(layer, (1, 3, 2))
    assert_close(linstack.clip_grad_norm_(layer, math.inf), torch.tensor([1.0, 3, 2]))
    assert_close(layer.weight.grad.norm(), torch.tensor(3.0))


@both_forms
def test_add_members_raises_where_it_cannot_know_a_new_member(stacked):
    with pytest.raises(ValueError, match="append models instead"):
        add_members(linstack.Ensemble([_plain(), _plain()], stacked=stacked), 1)
    model = _ensemble("stacked", 2)
    model[0].requires_grad_(False)
    with pytest.raises(ValueError, match=r"0 \(StackedLinearLayer\) is frozen"):
        add_members(model, 1)


OPTIMIZERS = {
    "AdamW": lambda parameters: torch.optim.AdamW(parameters, 0.01, weight_decay=0.1),
    "fused AdamW": lambda parameters: torch.optim.AdamW(
        parameters, 0.01, weight_decay=0.1, fused=True
    ),
    "SGD": lambda parameters: torch.optim.SGD(parameters, 0.001, 0.9, weight_decay=0.1),
    "Adafactor": lambda parameters: torch.optim.Adafactor(parameters, weight_decay=0.1),
    "LBFGS": lambda parameters: torch.optim.LBFGS(parameters, 0.01, max_iter=2),
}


@pytest.mark.slow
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
    handle = freeze(model, optimizer, members=[0, 1])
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


@pytest.mark.parametrize("members", [[], [1]])
def test_what_is_shared_is_held_as_soon_as_a_member_is(members):
    trunk = nn.Linear(4, 4)
    model = linstack.Ensemble(nn.Sequential(trunk, nn.Linear(4, 2)) for _ in range(3))
    optimizer, before = torch.optim.AdamW(model.parameters()), model(X)
    freeze(model, optimizer, members=members)
    model(X).sum().backward()
    optimizer.step()
    assert [m for m in range(3) if torch.equal(model(X)[m], before[m])] == members
    with pytest.raises(TypeError, match="got 'no'"):
        freeze(model, optimizer, shared="no")


@pytest.mark.parametrize("batches", [0, 2])
@pytest.mark.parametrize("kind", ["stack", "convert", "Ensemble", "stacked"])
def test_update_bn_leaves_a_frozen_member_alone(kind, batches):
    def build():
        models = [nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)) for _ in range(3)]
        builders = {
            "convert": lambda each: linstack.convert(each[0], 3),
            "stacked": _stacked_ensemble,
        }
        model = (builders.get(kind) or getattr(linstack, kind))(models)
        model(x + torch.randn(()))
        return model.eval()

    def first_member(model):
        return linstack.member_view(model, 0)(x)

    x = X[:, None] if kind == "stack" else X
    model, loaded = build(), build()
    with freeze(model, torch.optim.SGD(model.parameters()), members=[0]):
        model.load_state_dict(loaded.state_dict())
        torch.optim.swa_utils.update_bn([x * 3] * batches, model)
        assert not batches or torch.equal(first_member(model), first_member(loaded))
        members = linstack.unstack(model)
    assert torch.equal(first_member(model), first_member(loaded))
    assert torch.equal(model(x), loaded(x)) == (kind == "convert")
    assert b"linstack" not in pickle.dumps(members)


def test_without_shared_the_shared_weight_trains():
    layer = linstack.BatchLinear(4, 2, 3)
    optimizer, before = torch.optim.AdamW(layer.parameters()), copy.deepcopy(layer)
    freeze(layer, optimizer, members={1}, shared=False)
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
    no_effect = pytest.warns(
        UserWarning, match=f"member_lr=0.5 has no effect.*{type(model).__name__} has none"
    )
    with no_effect if kind != "rank-1" else contextlib.nullcontext():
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
        "any": [f"{member}.{layer}.weight" for member in range(5) for layer in "03"],
        "any stacked": ["stacked.0.weight", "stacked.3.weight"],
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


@both_forms
def test_the_layers_of_an_ensemble_are_initialised_member_by_member(stacked):
    models = [nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3)) for _ in "ab"]
    linstack.init_members_(linstack.Ensemble(models, stacked=stacked), nn.init.eye_)
    assert_close([model[0].weight.data for model in models], [torch.eye(3)] * 2)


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
        (lambda m: linstack.clip_grad_norm_(m, [1, 2]), ValueError, r"5 members, got \[1, 2\]"),
        (lambda m: linstack.clip_grad_norm_(m, -torch.ones(5)), ValueError, "got -1"),
        (lambda m: member_view(m, [1, 5]), IndexError, "member does not fit the 5"),
        (lambda m: member_view(m, [[1, 2]]), IndexError, r"one dimension, got shape \(1, 2\)"),
        (lambda m: member_view(m.state_dict(), 0), TypeError, "got OrderedDict"),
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
