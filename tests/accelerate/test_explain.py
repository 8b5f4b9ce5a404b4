"""One can tell what linstack did: by `explain`, by a warning, or by a forced backend's error."""

import copy
import logging
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import tabm
import torch
from torch import nn
from torch.testing import assert_close

import linstack
from benchmarks.peers import original_batch_linear, original_stacked
from linstack import accelerate, explain, use_backend
from tests.support import ran_on_a_kernel


def _table(model, *args, **kwargs):
    return [(" ".join(e.names), e.backend) for e in explain(model, *args, **kwargs)]


def _reason(model, name, *args):
    (entry,) = (entry for entry in explain(model, *args) if entry.names == (name,))
    assert entry.backend is None
    return entry.reason


def _mlp():
    return nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.BatchNorm1d(6), nn.Linear(6, 2), nn.Tanh())


def test_runs_layers_and_the_rest(capsys, kernel_calls):
    model = accelerate(_mlp().append(linstack.BatchLinear(2, 2, 4)))
    report = explain(types.SimpleNamespace(module=model), torch.randn(5, 4))
    assert [(entry.names, entry.backend) for entry in report] == [
        (("0", "1"), "cpu"),
        (("2",), None),
        (("3", "4"), "cpu"),
        (("5",), "cpu"),
    ]
    assert len(kernel_calls) == 3
    printed = capsys.readouterr().out
    assert printed == f"{report}\n"
    assert "cpu       0 to 1 (Linear, ReLU)\n" in printed
    assert "no faster form of BatchNorm1d" in printed


def test_each_backend_is_named(backend, device):
    layers = linstack.StackedLinearLayer(3, 4, 5), nn.Softplus(), tabm.LinearEnsemble(5, 2, k=3)
    model = accelerate(nn.Sequential(*layers)).to(device)
    name = "aten" if backend.name == "auto" else backend.name
    assert _table(model, torch.randn(2, 3, 4, device=device)) == [
        ("0", name),
        ("1", None),
        ("2", None if backend.name == "auto" else name),  # On a GPU it keeps its own forward.
    ]


def test_a_slower_backend_comes_with_its_reason():
    (entry,) = explain(linstack.BatchLinear(4, 2, 2).double(), torch.ones(4, 4).double())
    assert entry.backend == "aten"
    assert "got torch.float64" in entry.reason


def test_before_and_after_accelerate():
    model, x = tabm.TabM.make(n_num_features=4, d_out=1, d_block=8, n_blocks=2), torch.ones(5, 4)
    assert {entry.backend for entry in explain(model, x)} == {None}
    assert "call linstack.accelerate" in _reason(model, "output", x)
    blocks = " ".join(f"backbone.blocks.{block}.{layer}" for block in (0, 1) for layer in (0, 1, 2))
    assert _table(accelerate(model), x_num=x)[-2:] == [(blocks, "cpu"), ("output", "cpu")]


class ByHand(nn.Sequential):
    def forward(self, x):
        return self[1](self[1](self[0](x)))


def _hooked():
    model = _mlp()
    model[1].register_forward_hook(lambda *_: None)
    return model


REASONS = {
    "hook": (_hooked, "1", (5, 4), "a hook"),
    "alone": (_hooked, "0", (5, 4), "no neighbour"),
    "float64": (lambda: _mlp().double(), "0", (5, 4), "got torch.float64"),
    "large": (lambda: nn.Sequential(nn.Linear(999, 999), nn.ReLU()), "0", (1, 999), "as fast"),
    "in place": (lambda: nn.Sequential(nn.ReLU(True), nn.Linear(4, 4)), "0", (1, 4), "in place"),
    "options": (lambda: nn.Sequential(nn.LayerNorm((2, 4)), nn.ReLU()), "0", (2, 4), "options"),
    "own forward": (
        lambda: nn.Sequential(ByHand(nn.Linear(4, 4), nn.ReLU()), _mlp()),
        "0.0",
        (5, 4),
        "the forward of ByHand calls it",
    ),
    "another shape": (lambda: original_batch_linear()(4, 4, 3), "", (6, 6, 4), "one row for each"),
}


@pytest.mark.parametrize(("build", "name", "x_shape", "words"), REASONS.values(), ids=REASONS)
def test_reasons(build, name, x_shape, words):
    model = accelerate(build())
    x = torch.randn(x_shape, dtype=next(model.parameters()).dtype)
    assert words in _reason(model, name, x)


def test_repeated_calls_are_counted():
    report = explain(ByHand(nn.Linear(4, 4), nn.ReLU()), torch.ones(1, 4))
    assert [entry.calls for entry in report] == [1, 2]


class Branching(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return y if y.sum() > 0 else -y


@pytest.mark.usefixtures("at_any_cost")
def test_an_ensemble_answers_for_its_models():
    x = torch.ones(2, 4)
    assert _table(linstack.Ensemble([_mlp()[:2] for _ in range(3)]), x) == [
        ("", "cpu"),
        ("", "vmap"),
    ]
    assert "member by member" in _reason(
        linstack.Ensemble([Branching(4, 2), Branching(4, 2)]), "", x
    )


def test_it_leaves_no_trace_even_after_an_error():
    model, call = accelerate(_mlp().append(nn.Dropout())), nn.Module.__call__
    x = torch.randn(5, 4)
    before = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    explain(model, x)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        explain(model, x.T)
    assert_close((model.state_dict(), torch.get_rng_state()), before, rtol=0, atol=0)
    assert nn.Module.__call__ is call
    with pytest.raises(TypeError, match="got function"):
        explain(_mlp, x)


def test_a_lazy_model_keeps_what_it_got():
    model = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d())
    explain(model, torch.randn(5, 4))
    assert model(torch.randn(5, 4)).shape == (5, 3)


def test_other_threads_stay_out_of_the_report():
    class Spawning(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = linstack.BatchLinear(4, 4, 2)

        def forward(self, x):
            with ThreadPoolExecutor(1) as pool:
                return self.layer(pool.submit(self.layer, x).result())

    assert [entry.calls for entry in explain(Spawning(), torch.ones(2, 4))] == [1]


def test_a_compiled_model_is_explained_as_it_runs_eagerly():
    model = torch.compile(accelerate(_mlp()[:2]), backend="eager")
    assert _table(model, torch.ones(2, 4)) == [("_orig_mod.0 _orig_mod.1", "cpu")]


@pytest.mark.filterwarnings("error::UserWarning")
def test_accelerate_warns_if_it_finds_nothing():
    for model in (nn.Conv1d(2, 2, 1), ByHand(nn.Linear(4, 4), nn.ReLU())):
        with pytest.warns(UserWarning, match="found nothing to accelerate.*nn.Sequential"):
            accelerate(model)
    with pytest.warns(UserWarning, match="fast without this call"):
        accelerate(linstack.BatchLinear(4, 4, 2))
    accelerate(accelerate(_mlp()))
    ensemble = accelerate(linstack.Ensemble([_mlp(), _mlp()]))
    assert all(type(member) is nn.Sequential for member in ensemble)


FALLBACKS = {
    "a broadcast": (
        lambda: tabm.LinearBatchEnsemble(4, 5, k=3, scaling_init="ones"),
        (2, 3, 1),
        (),
    ),
    "three dimensions": (lambda: original_batch_linear()(4, 5, 3), (6, 6, 4), ()),
    "a tuple": (lambda: original_stacked()(3, 4, 5), (2, 2, 4), (None, [0, 1])),
}


@pytest.mark.parametrize(("build", "x_shape", "more"), FALLBACKS.values(), ids=FALLBACKS)
@pytest.mark.parametrize("name", ["cpu", "aten"])
def test_a_forced_backend_raises_where_a_layer_would_fall_back(name, build, x_shape, more, caplog):
    layer, x = accelerate(build()), torch.randn(x_shape)
    with use_backend(name), pytest.raises(RuntimeError, match=f"the {name} backend cannot run"):
        layer(x, *more)
    with caplog.at_level(logging.INFO, "linstack"):
        assert not any(ran_on_a_kernel(layer(x, *more)) for _ in range(2))
    assert ["to its own forward" in message for message in caplog.messages] == [True]


def test_and_where_a_run_would_but_not_under_a_transform():
    model, layer = accelerate(_mlp()[:2].double()), accelerate(original_stacked()(3, 4, 5))
    x = torch.ones(2, 3, 4)
    with use_backend("cpu"):
        with pytest.raises(RuntimeError, match=r"cpu backend cannot fuse.*float64"):
            model(x.double())
        assert_close(torch.vmap(layer)(x[None])[0], layer(x))
    with use_backend("aten"):
        assert model(x.double()).shape == (2, 3, 6)
