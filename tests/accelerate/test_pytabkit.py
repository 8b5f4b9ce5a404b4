"""The older TabM, as pytabkit and AutoGluon carry it. Run with `make test-pytabkit`."""

import copy
import pickle

import numpy as np
import pytest
import torch
from pytabkit import TabM_D_Classifier, TabM_D_Regressor
from pytabkit.models.nn_models import tabm as pytabkits
from pytabkit.models.nn_models import tabr_lib
from torch import nn
from torch.testing import assert_close

import linstack
from benchmarks.peers import module_alone
from linstack import accelerate, auto_accelerate
from tests.support import (
    assert_as_accurate_under_autocast,
    chains_behind,
    plans_behind,
    ran_on_a_kernel,
)

pytestmark = pytest.mark.filterwarnings("error:linstack", "error:.*shared")
PACKAGES = {
    "pytabkit": pytabkits,
    "AutoGluon": module_alone("autogluon.tabular.models.tabm.tabm_reference"),
}
architectures = pytest.mark.parametrize("arch_type", ["tabm", "tabm-mini", "tabm-packed"])


@pytest.fixture(autouse=True)
def _on_the_kernel():
    with linstack.use_backend("cpu"):
        yield


def _model(arch_type, package=pytabkits, **options):
    backbone = {"type": "MLP", "n_blocks": 2, "d_block": 20, "dropout": 0.2}
    sizes = {"n_num_features": 5, "cat_cardinalities": [], "n_classes": 2, "k": 3, "bins": None}
    return package.Model(backbone=backbone, arch_type=arch_type, **sizes | options)


def _step(model, *inputs):
    torch.manual_seed(1)
    y = model(*inputs)
    return y, torch.autograd.grad(y.sin().sum(), list(model.parameters()), retain_graph=True)


def _assert_same_step(original, *inputs):
    ours = _step(accelerate(copy.deepcopy(original)), *inputs)
    assert_close(ours, _step(original, *inputs), atol=1e-4, rtol=1e-4)
    return ours[0]


@architectures
@pytest.mark.parametrize("package", PACKAGES)
@pytest.mark.parametrize("share_training_batches", [True, False])
def test_loss_and_gradients(arch_type, package, share_training_batches):
    options = {"cat_cardinalities": [3], "share_training_batches": share_training_batches}
    model = _model(arch_type, PACKAGES[package], **options)
    y = _assert_same_step(model, torch.randn(12, 5), torch.randint(3, (12, 1)))
    (chain,) = chains_behind(y)
    assert (chain.count("masked dropout"), len(plans_behind(y))) == (2, 2)


@architectures
def test_under_autocast(arch_type):
    model, tabr = _model(arch_type), tabr_lib.NLinear(3, 4, 5)
    y = assert_as_accurate_under_autocast(
        accelerate(copy.deepcopy(model)), model, torch.randn(12, 5)
    )
    assert len(chains_behind(y)) == 1
    with torch.autocast("cpu"):
        _assert_same_step(tabr, torch.randn(6, 3, 4))


def test_embeddings():
    embeddings = {"type": "PiecewiseLinearEmbeddings", "d_embedding": 4, "activation": False}
    bins = [torch.linspace(-2, 2, 6)] * 5
    model = _model("tabm", bins=bins, num_embeddings=embeddings | {"version": "B"})
    nn.init.normal_(model.num_module.linear.weight)
    assert len(plans_behind(_assert_same_step(model, torch.randn(12, 5)))) == 3
    assert ran_on_a_kernel(_assert_same_step(tabr_lib.NLinear(3, 4, 5), torch.randn(6, 3, 4)))
    model(torch.randn(12, 5)).sum().backward()
    assert linstack.clip_grad_norm_(model, 1).shape == (3,)


@pytest.mark.parametrize("scales", [(True, True), (True, False), (False, True), (False, False)])
@pytest.mark.parametrize("biases", [(True, True), (True, False), (False, False)])
@pytest.mark.parametrize("members", [3, 1])
@pytest.mark.parametrize("is_in_a_run", [False, True])
def test_every_form_of_the_rank_one_layer(scales, biases, members, is_in_a_run):
    layer = pytabkits.LinearEfficientEnsemble(
        4,
        5,
        biases[0],
        k=3,
        ensemble_scaling_in=scales[0],
        ensemble_scaling_out=scales[1],
        ensemble_bias=biases[1],
        scaling_init="ones",
    )
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    model = nn.Sequential(layer, nn.Dropout(0.3), nn.Tanh()) if is_in_a_run else layer
    assert ran_on_a_kernel(_assert_same_step(model, torch.randn(6, members, 4)))


def test_layers_without_a_bias_and_a_trunk_with_an_output():
    scale, stacks = pytabkits.ScaleEnsemble(3, 4, init="normal"), pytabkits.NLinear(3, 4, 5, False)
    y = _assert_same_step(nn.Sequential(scale, stacks), torch.randn(6, 3, 4))
    assert chains_behind(y) == [["scale", "transposed product"]]
    trunk = pytabkits.MLP(d_in=4, d_out=2, n_blocks=1, d_block=5, dropout=0.0)
    assert chains_behind(_assert_same_step(trunk, torch.randn(6, 4)))[0].count("product") == 2


@architectures
def test_the_member_verbs(arch_type):
    model = accelerate(_model(arch_type))
    groups = linstack.param_groups(model, weight_decay=0.1)
    decayed = {name for name, p in model.named_parameters() if p in set(groups[0]["params"])}
    assert decayed == {"backbone.blocks.0.0.weight", "backbone.blocks.1.0.weight", "output.weight"}
    optimizer, x = torch.optim.AdamW(groups), torch.randn(6, 5)
    before = model.eval()(x)
    with linstack.freeze(model, optimizer, members=[0], shared=True):
        model(x)[:, :2].sum().backward()
        assert linstack.clip_grad_norm_(model, 1).nonzero().tolist() == [[0], [1]]
        optimizer.step()
    assert (model(x) == before).all(2).all(0).tolist()[:2] == [True, False]
    with pytest.raises(ValueError, match=r"cannot change the members of .*output \(NLinear\)"):
        linstack.member_view(model, 0)


def _network_of(estimator):
    return estimator.alg_interface_.sub_split_interfaces[0].model_


@pytest.mark.parametrize("estimator", [TabM_D_Regressor, TabM_D_Classifier])
def test_fit_predict_and_pickle(estimator):
    x = np.random.default_rng(0).normal(size=(400, 5))
    y = x[:, 0] * x[:, 1] if estimator is TabM_D_Regressor else x[:, 0] > x[:, 1]

    def fit():
        options = {"n_epochs": 6, "d_block": 32, "tabm_k": 4, "batch_size": 32, "lr": 0.01}
        return estimator(device="cpu", random_state=0, **options).fit(x, y)

    plain = fit()
    with auto_accelerate():
        fused = fit()
    with auto_accelerate(fast_dropout=True):
        fast = fit()
    assert plain.score(x, y) > 0.8
    assert fused.score(x, y) == pytest.approx(plain.score(x, y), abs=0.005)
    assert fast.score(x, y) == pytest.approx(plain.score(x, y), abs=0.05)
    loaded, row = pickle.loads(pickle.dumps(fast)), torch.ones(4, 5)
    assert np.array_equal(loaded.predict(x), fast.predict(x))
    assert "seeded dropout" in chains_behind(_network_of(loaded).train()(row))[0]
    assert not ran_on_a_kernel(_network_of(plain)(row))
