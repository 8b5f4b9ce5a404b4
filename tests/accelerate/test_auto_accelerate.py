"""`auto_accelerate` reaches models that are built elsewhere, and no others."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import tabm
import torch
from torch import nn
from torch.nn.modules import module as module_globals
from torch.testing import assert_close

import linstack
from linstack import accelerate, auto_accelerate
from tests.support import HAS_TORCHSCRIPT, chains_behind, ran_on_a_kernel

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
X = torch.ones(6, 4)


def _tabm(arch_type="tabm"):
    torch.manual_seed(0)
    return tabm.TabM.make(n_num_features=4, d_out=1, d_block=8, k=3, arch_type=arch_type)


def _mlp():
    return nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Dropout(0.5))


def _seeded(model):
    torch.manual_seed(1)
    return model(X)


def _classes(model):
    return [type(module) for module in model.modules()]


@pytest.mark.parametrize("fast_dropout", [False, True])
@pytest.mark.parametrize("arch_type", ["tabm", "tabm-mini", "tabm-packed"])
def test_it_does_what_accelerate_does(arch_type, fast_dropout):
    stored = pickle.dumps(_tabm(arch_type))
    with auto_accelerate(fast_dropout=fast_dropout), ThreadPoolExecutor(1) as pool:
        models = _tabm(arch_type), pickle.loads(stored), pool.submit(_tabm, arch_type).result()
    by_hand = accelerate(_tabm(arch_type), fast_dropout=fast_dropout)
    for model in models:
        assert _classes(model) == _classes(by_hand) != _classes(_tabm(arch_type))
        assert list(model.state_dict()) == list(by_hand.state_dict())
        assert chains_behind(model(X)) == chains_behind(by_hand(X))
        assert torch.equal(_seeded(model), _seeded(by_hand))


class Around(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.before = _mlp()
        self.middle = nn.ModuleDict({"layer": layer})
        self.after = _mlp()

    def forward(self, x):
        return self.after(self.middle["layer"](self.before(x)[:, None].expand(-1, 3, -1)))


@pytest.mark.parametrize(
    "layer", [lambda: tabm.LinearEnsemble(4, 4, k=3), lambda: linstack.StackedLinearLayer(3, 4, 4)]
)
def test_what_comes_before_and_after_the_layer_is_reached(layer):
    with auto_accelerate():
        model = Around(layer())
    assert len(chains_behind(model(X))) == 2


class Delegating(nn.Module):
    """Any question to it before it has its child would never end."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def __getattr__(self, name):
        return super().__getattr__(name) if name == "inner" else getattr(self.inner, name)


def test_other_models_are_not_touched():
    def build():
        return [Around(nn.Linear(4, 4)), nn.Transformer(8, 2, 1, 1, 8, batch_first=True)]

    with auto_accelerate(fast_dropout=True):
        _tabm()
        models = build() + copy.deepcopy(build())
        Delegating(_mlp())
        if HAS_TORCHSCRIPT:
            torch.jit.script(_mlp())
    for model, plain in zip(models, build() * 2, strict=True):
        assert _classes(model) == _classes(plain)
        assert [set(vars(m)) for m in model.modules()] == [set(vars(m)) for m in plain.modules()]


def _state_of_torch():
    hooks = {name: dict(t) for name, t in vars(module_globals).items() if name.endswith("_hooks")}
    return hooks, dict(vars(nn.Module))


def test_it_ends_cleanly_in_any_order_and_after_an_error():
    before = _state_of_torch()
    first, second = auto_accelerate(), auto_accelerate(fast_dropout=True)
    assert "seeded dropout" in chains_behind(_tabm()(X))[0]
    third = auto_accelerate()
    first.remove()
    first.remove()
    assert "masked dropout" in chains_behind(_tabm()(X))[0]
    third.remove()
    assert "seeded dropout" in chains_behind(_tabm()(X))[0]
    with pytest.raises(KeyError), second:
        raise KeyError
    assert not ran_on_a_kernel(copy.deepcopy(_tabm())(X))
    with pytest.raises(TypeError, match="got 1"):
        auto_accelerate(fast_dropout=1)
    assert _state_of_torch() == before


def test_it_keeps_no_model_alive():
    with auto_accelerate():
        model = weakref.ref(_tabm())
        gc.collect()
        assert model() is None


def test_a_pickle_that_begins_at_a_child_which_knows_its_parent():
    model = Around(tabm.LinearEnsemble(4, 4, k=3))
    model.before.owners = [model]
    with auto_accelerate():
        again = pickle.loads(pickle.dumps(model.before)).owners[0]
    assert_close(_seeded(again), _seeded(model))


def test_what_it_cannot_reach_it_says_once():
    class Doubled(tabm.LinearEnsemble):
        def forward(self, x):
            return 2 * super().forward(x)

    with auto_accelerate(fast_dropout=True), pytest.warns(UserWarning, match="its own") as said:  # noqa: PT031
        for _ in range(2):
            unknown = Around(Doubled(4, 4, k=3))
            _tabm()
    assert type(unknown.after) is nn.Sequential
    assert [str(w.message).partition(":")[0] for w in said] == ["linstack left Doubled as it is"]


def test_linstacks_own_verbs_work_meanwhile():
    plain = [_mlp().eval() for _ in range(3)]
    expected = torch.stack([model(X) for model in plain], 1)
    with auto_accelerate():
        stack = linstack.stack(plain)
        assert_close(stack(X[:, None]), expected)
        assert_close(linstack.Ensemble(plain)(X), expected.transpose(0, 1))
        assert _classes(linstack.unstack(stack)[1]) == _classes(_mlp())
        assert _classes(linstack.unstack(linstack.convert(_mlp(), 3))[1]) == _classes(_mlp())
    assert _classes(plain[0]) == _classes(_mlp())
