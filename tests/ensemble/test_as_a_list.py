"""Whatever works on an `nn.ModuleList` of the models works on their `Ensemble`."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import linstack
from linstack import Ensemble
from tests.any_models import Made, with_statistics
from tests.ensembles import (
    X,
    assert_members_equal,
    both_forms,
    loop,
    looping,
    vectorised,
    with_a_twin,
)

pytestmark = pytest.mark.usefixtures("at_any_cost")


def _mlp():
    return nn.Sequential(nn.Linear(4, 5, bias=False), nn.Tanh(), nn.Linear(5, 2, bias=False))


def _mlps(count=3):
    return [_mlp() for _ in range(count)]


def test_it_is_a_list_of_the_very_models():
    models = _mlps(4)
    ensemble = Ensemble(models[:3])
    assert isinstance(ensemble, nn.ModuleList)
    assert (len(ensemble), ensemble.num_members, ensemble[-1]) == (3, 3, models[2])
    assert list(ensemble.state_dict()) == list(nn.ModuleList(models[:3]).state_dict())
    ensemble(X)
    for change in (
        lambda each: each.append(models[3]),
        lambda each: each.__delitem__(0),
        lambda each: each.insert(1, models[0]),
        lambda each: each.__setitem__(0, models[3]),
    ):
        expected = nn.ModuleList(ensemble)
        change(ensemble), change(expected)
        assert list(ensemble) == list(expected)
        assert_close([ensemble(X)], loop(expected, X))
        assert_close([ensemble[::-2](X)], loop(expected[::-2], X))


def test_it_may_start_empty():
    ensemble = Ensemble([])
    with pytest.raises(ValueError, match="at least one model"):
        ensemble(X)
    ensemble += _mlps()
    assert ensemble(X).shape == (3, 6, 2)
    with pytest.raises(TypeError, match="stacked to be True or False, got 1"):
        Ensemble(ensemble, stacked=1)


@pytest.mark.parametrize("name", ["Adam", "Adafactor", "Muon"])
@pytest.mark.parametrize("one_for_each", [False, True])
def test_optimizers_that_were_made_before(name, one_for_each):
    def optimizers(models):
        groups = models if one_for_each else [models]
        return [
            getattr(torch.optim, name)(m.parameters(), 0.01 * (k + 1)) for k, m in enumerate(groups)
        ]

    models = nn.ModuleList(_mlps())
    twin = copy.deepcopy(models)
    earlier, ensemble = optimizers(models) + optimizers(twin), Ensemble(models)
    for _ in range(3):
        with vectorised():
            (ensemble(X).square().sum() + loop(twin, X)[0].square().sum()).backward()
        for optimizer in earlier:
            optimizer.step()
            optimizer.zero_grad()
    assert_members_equal(ensemble, twin, atol=2e-3, rtol=0)  # Muon computes in bfloat16.


class _Noisy(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("noise", torch.zeros(4))
        self.cached = None

    def redraw(self):
        self.noise = torch.randn(4)

    def train(self, mode=True):
        self.cached = None if mode else self.weight.detach().sum(0)
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + self.noise + (0 if self.cached is None else self.cached)


@both_forms
@pytest.mark.parametrize(
    "change",
    [
        lambda each: each.apply(
            lambda m: isinstance(m, nn.Linear) and nn.init.xavier_normal_(m.weight)
        ),
        lambda each: each.apply(lambda m: isinstance(m, _Noisy) and m.redraw()),
        lambda each: each[1].reset_parameters(),
        lambda each: each[2].load_state_dict(_Noisy().state_dict()),
        lambda each: setattr(each[1].weight, "data", torch.randn(4, 4)),
        lambda each: each[0].state_dict()["bias"].zero_(),
        lambda each: each.eval(),
        lambda each: each.requires_grad_(False),
    ],
)
def test_a_change_between_calls(change, stacked):
    ensemble, twin = with_a_twin([_Noisy() for _ in range(3)], stacked)
    ensemble(X)
    for each in (ensemble, twin):
        torch.manual_seed(1)
        change(each)
    with vectorised():
        assert_close([ensemble(X)], loop(twin, X))


def test_a_view_is_its_members_alone():
    ensemble = Ensemble([with_statistics().eval() for _ in range(4)])
    view, before = linstack.member_view(ensemble, 3), ensemble(X)
    assert view[0] is ensemble[3]

    def trains():
        optimizer = torch.optim.AdamW(view.parameters(), 0.1)
        ensemble(X).sum().backward()
        optimizer.step()

    for change in (
        view.reset_parameters,
        lambda: view.load_state_dict(Ensemble([with_statistics()]).state_dict()),
        trains,
    ):
        change()
        after = ensemble(X)
        assert [torch.equal(*pair) for pair in zip(before, after, strict=True)] == [1, 1, 1, 0]
        before = after


def test_gradient_hooks_run_once_with_each_members_own():
    (ensemble, twin), seen = with_a_twin(_mlps()), []
    for models in (ensemble, twin):
        models[1][0].weight.register_hook(lambda gradient: seen.append(gradient) or gradient * 3)
    with vectorised():
        ensemble(X).sum().backward()
    loop(twin, X)[0].sum().backward()
    assert_close(*seen)
    assert_members_equal(ensemble, twin)


@both_forms
def test_clipping_inside_map(stacked):
    ensemble, twin = with_a_twin(_mlps(), stacked)
    for _ in range(2):
        norms = ensemble.map(lambda m: nn.utils.clip_grad_norm_(m.parameters(), 0.1))
        assert_close(
            norms, torch.stack([nn.utils.clip_grad_norm_(m.parameters(), 0.1) for m in twin])
        )
        assert_members_equal(ensemble, twin)
        (ensemble(X).sum() + loop(twin, X)[0].sum()).backward()


def _without_training_a(m, x):
    m.a.requires_grad_(False)
    y = m.b(m.a(x))
    m.a.requires_grad_(True)
    return y


def test_freezing_for_a_part_of_the_call_or_of_the_members():
    ensemble, twin = with_a_twin([Made(_without_training_a) for _ in range(3)])
    for _ in range(2):
        (ensemble(X).sum() + loop(twin, X)[0].sum()).backward()
        assert_members_equal(ensemble, twin)
    assert ensemble[0].a.weight.grad is None

    def penalty(m):
        return sum(p.square().sum() for p in m.parameters() if p.requires_grad)

    ensemble.map(penalty)
    ensemble[2].a.requires_grad_(False)
    assert_close(ensemble.map(penalty), torch.stack([penalty(m) for m in ensemble]))


def test_state_inside_a_c_object():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        quantize = getattr(getattr(torch.ao, "quantization", None), "quantize_dynamic", None)
        if quantize is None or torch.backends.quantized.engine == "none":
            pytest.skip("this torch cannot quantize")
        ensemble = Ensemble(map(quantize, _mlps()))
        for _ in range(3):
            assert_close([ensemble(X)], loop(ensemble, X))


@pytest.mark.torchscript
def test_scripted_members():
    ensemble = Ensemble(map(torch.jit.script, _mlps()))
    with looping("compiled by itself"):
        assert_close([ensemble(X)], loop(ensemble, X))


def test_lazy_members_and_sparse_gradients():
    ensemble = Ensemble([nn.LazyLinear(2) for _ in range(3)])
    assert_close([ensemble(X)], loop(ensemble, X))
    with vectorised():
        assert_close([ensemble(X)], loop(ensemble, X))
    tables = Ensemble([nn.Embedding(5, 2, sparse=True) for _ in range(3)])
    for _ in range(2):
        tables(torch.tensor([1, 3])).sum().backward()
    assert all(table.weight.grad.is_sparse for table in tables)


def test_a_trainable_part_that_only_some_members_share():
    models = _mlps()
    models[2][0] = models[0][0]
    ensemble, twin = with_a_twin(models)
    with vectorised():
        ensemble(X).sin().sum().backward()
    loop(twin, X)[0].sin().sum().backward()
    assert_members_equal(ensemble, twin)


@both_forms
@pytest.mark.parametrize("members", [[3], [3, 1], [4, 0, 1], [2, 2], [0, 1, 2, 3, 4]], ids=str)
def test_a_view_inside_a_model_trains_and_clips_its_members(members, stacked):
    ensemble, twin = with_a_twin([with_statistics() for _ in range(5)], stacked)
    view = linstack.member_view(nn.Sequential(ensemble, nn.Tanh()), members)
    chosen = [twin[member] for member in members]
    for _ in range(2):
        view(X).sum().backward()
        loop(chosen, X)[0].tanh().sum().backward()
    if len(set(members)) == len(members):
        norms = [nn.utils.clip_grad_norm_(model.parameters(), 0.1) for model in chosen]
        assert_close(linstack.clip_grad_norm_(view, 0.1), torch.stack(norms))
    assert_members_equal(ensemble, twin, atol=1e-4, rtol=1e-4)


@both_forms
def test_a_freeze_keeps_a_members_statistics_and_the_speed(stacked):
    ensemble, twin = with_a_twin([with_statistics() for _ in range(3)], stacked)
    with linstack.freeze(ensemble, torch.optim.SGD(ensemble.parameters()), members=[1]):
        for _ in range(2):
            with vectorised():
                ensemble(X), ensemble[:2](X)
            twin[0](X), twin[0](X), twin[2](X), ensemble[1](X)
        with vectorised():
            copy.deepcopy(ensemble)(X)
    assert_members_equal(ensemble, twin)
