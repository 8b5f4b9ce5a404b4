"""`accelerate` on scvi-tools' own DRVI. Run with `make test-drvi`."""

import copy
import pickle

import lightning
import numpy as np
import pytest
import scvi
import torch
from scvi.external import DRVI
from torch.testing import assert_close

from linstack import StackedLinearLayer, accelerate, auto_accelerate, convert, optim, use_backend
from linstack._backends.kept_terms import KeptTermsPlan
from tests.backends.test_gpu_counts import assert_no_more_work_than_the_peer
from tests.support import chains_behind, plans_behind, ran_on_a_kernel, run_python

pytestmark = pytest.mark.filterwarnings("ignore:(?!linstack)")
TRAINING = {"max_epochs": 2, "accelerator": "cpu", "enable_progress_bar": False, "batch_size": 32}


@pytest.fixture(scope="module", autouse=True)
def _on_the_kernel():
    """aten's reduction leaves the same autograd node, and must not pass for the kernel's."""
    with use_backend("cpu"):
        yield


def _cells():
    np.random.seed(0)
    cells = scvi.data.synthetic_iid(batch_size=40, n_genes=37)
    cells.obs["depth"] = np.random.randn(len(cells))
    return cells


def _model(covariates=True, **options):
    cells = _cells()
    keys = {"categorical_covariate_keys": ["labels"], "continuous_covariate_keys": ["depth"]}
    DRVI.setup_anndata(cells, batch_key="batch", **keys if covariates else {})
    scvi.settings.seed = 0
    return DRVI(cells, **{"n_latent": 8, "n_hidden": 24, "n_layers": 2} | options)


def _decode(model, samples=()):
    z = torch.ones(*samples, 5, 8)
    return model.module.decoder(
        z, *[torch.zeros(5, 1, dtype=torch.long)] * 2, cont=torch.ones(5, 1)
    )


def _is_fused(model):
    return ran_on_a_kernel(_decode(model)[0], reduces=True)


def _loss_and_gradients(model):
    batch = next(iter(model._make_data_loader(model.adata, batch_size=50)))
    torch.manual_seed(1)
    loss = model.module(batch)[2].loss
    return loss, torch.autograd.grad(loss, list(model.module.parameters()), materialize_grads=True)


def _assert_same_step(**options):
    plain, faster = _model(**options), accelerate(_model(**options))
    assert_close(_loss_and_gradients(faster), _loss_and_gradients(plain), atol=2e-4, rtol=1e-4)
    assert ran_on_a_kernel(_loss_and_gradients(faster)[0])
    return faster


@pytest.mark.parametrize("aggregation", ["logsumexp", "mean"])
@pytest.mark.parametrize(
    "reuse", ["everywhere", "last", "hidden", "nowhere", "hidden_except_first"]
)
def test_loss_and_gradients(aggregation, reuse):
    faster = _assert_same_step(
        split_aggregation=aggregation,
        decoder_reuse_weights=reuse,
        deeply_inject_covariates=True,
        gene_likelihood="zinb",
        dispersion="gene-cell",
    )
    assert _is_fused(faster) == (aggregation == "logsumexp" or reuse in ("hidden", "nowhere"))


@pytest.mark.parametrize(
    "options",
    [
        {"split_method": "split_mask"},
        {"n_split_latent": 2, "residual": True},
        {"batch_representation": "embedding"},
        {"covariates": False, "gene_likelihood": "nb"},
    ],
    ids=str,
)
def test_other_options(options):
    _assert_same_step(**options)


@pytest.mark.parametrize("reuse", ["everywhere", "nowhere"])
def test_the_head_keeps_its_terms(reuse):
    faster = _assert_same_step(n_hidden=40, decoder_reuse_weights=reuse)
    assert any(isinstance(plan, KeptTermsPlan) for plan in plans_behind(_decode(faster)[0]))


@pytest.mark.parametrize("reuse", ["everywhere", "nowhere"])
@pytest.mark.parametrize("aggregation", ["logsumexp", "mean"])
def test_under_autocast_the_decoder_stays_fused_with_its_dtypes(reuse, aggregation):
    options = {"decoder_reuse_weights": reuse, "split_aggregation": aggregation}
    options |= {"gene_likelihood": "zinb", "dispersion": "gene-cell"}
    plain, faster = _model(**options), accelerate(_model(**options))
    with torch.autocast("cpu"):
        assert_close(_decode(faster), _decode(plain), atol=0.03, rtol=0.02)
        assert _is_fused(faster) == (aggregation == "logsumexp" or reuse == "nowhere")
        assert chains_behind(_decode(faster)[0])


def test_training_in_mixed_precision():
    models = []
    for prepare in (lambda model: model, accelerate):
        models.append(prepare(_model(False)))
        models[-1].train(**TRAINING, precision="bf16-mixed")
    assert_close(*(m.history["train_loss"].to_numpy(float) for m in models), rtol=5e-3, atol=0)


def test_several_samples():
    assert_close(_decode(accelerate(_model()), (3,)), _decode(_model(), (3,)))


@pytest.fixture(scope="module", params=["everywhere", "nowhere"])
def trained(request):
    """A plain and an accelerated model, trained from one seed."""
    models = []
    for prepare in (lambda model: model, accelerate):
        models.append(prepare(_model(False, decoder_reuse_weights=request.param, n_latent=8)))
        models[-1].train(**TRAINING)
    return models


def test_training_and_the_latent_representation(trained):
    plain, faster = trained
    assert_close(*(m.history["train_loss"].to_numpy(float) for m in trained), rtol=1e-5, atol=0)
    latent = plain.get_latent_representation()
    assert_close(faster.get_latent_representation(), latent, atol=2e-3, rtol=0)


def test_interpretability_gets_the_values_of_each_split(trained):
    effects = []
    for model in trained:
        torch.manual_seed(1)
        effects.append(np.asarray(model.get_reconstruction_effect_of_each_split()))
    assert_close(*effects, rtol=2e-2, atol=1e-3)


def test_save_and_load(trained, tmp_path):
    faster = trained[1]
    faster.save(tmp_path / "model", save_anndata=True)
    loaded = DRVI.load(tmp_path / "model", accelerator="cpu")
    assert_close(loaded.module.state_dict(), faster.module.state_dict(), rtol=0, atol=0)
    assert not ran_on_a_kernel(_loss_and_gradients(loaded)[0])
    assert ran_on_a_kernel(_loss_and_gradients(accelerate(loaded))[0], reduces=True)
    with auto_accelerate():
        again = DRVI.load(tmp_path / "model", accelerator="cpu")
        query = DRVI.load_query_data(_cells(), again, accelerator="cpu")
    assert_close(_loss_and_gradients(again), _loss_and_gradients(loaded), rtol=0, atol=0)
    assert [*map(type, query.module.modules())] == [*map(type, loaded.module.modules())]


@pytest.mark.parametrize(
    ("options", "norms"),
    [
        ({"deeply_inject_covariates": False}, [2, 2]),
        ({"deeply_inject_covariates": True}, [1, 1, 2]),
        (
            {"deeply_inject_covariates": True, "covariates": False, "encode_covariates": True},
            [1] * 4,
        ),
        ({"residual": True}, [1] * 4),
        ({"use_batch_norm": "encoder", "deeply_inject_covariates": False}, [1, 1, 2]),
    ],
    ids=str,
)
def test_the_trunks_are_fused_up_to_where_something_joins_them(options, norms):
    model = _assert_same_step(**options)
    batch = next(iter(model._make_data_loader(model.adata, batch_size=50)))
    assert sorted(c.count("norm") for c in chains_behind(model.module(batch)[2].loss)) == norms


def test_a_model_of_scvi_tools_without_stacks_is_not_touched_unasked():
    cells = _cells()
    scvi.model.SCVI.setup_anndata(cells, batch_key="batch")
    with auto_accelerate():
        model = scvi.model.SCVI(cells)
    assert not any(hasattr(module, "_linstack_match") for module in model.module.modules())
    expected = _loss_and_gradients(model)
    assert_close(_loss_and_gradients(accelerate(model)), expected, atol=2e-4, rtol=1e-4)


def test_a_query_model_learns_only_what_the_plain_one_learns(trained):
    changes = []
    for prepare in (lambda model: model, accelerate):
        query = _cells()
        query.obs["batch"] = "new"
        scvi.settings.seed = 1
        model = prepare(DRVI.load_query_data(query, trained[1], accelerator="cpu"))
        before = copy.deepcopy(model.module.state_dict())
        model.train(**TRAINING, plan_kwargs={"weight_decay": 0.0})
        changes.append({name: p - before[name] for name, p in model.module.state_dict().items()})
    assert_close(*changes, atol=1e-4, rtol=0)
    assert_close(*({name: change != 0 for name, change in each.items()} for each in changes))
    assert any(change.any() for change in changes[1].values())


def test_copies_stay_fused():
    model = accelerate(_model())
    for clone in (copy.deepcopy, lambda decoder: pickle.loads(pickle.dumps(decoder))):
        model.module.decoder = clone(model.module.decoder)
        assert _is_fused(model)


def test_a_hook_on_the_head_still_sees_each_split():
    model, shapes = accelerate(_model()), []
    head = model.module.decoder.px_scale_decoder
    with head.register_forward_hook(lambda _, __, y: shapes.append(y.shape)):
        assert not _is_fused(model)
    assert shapes == [(5, 8, 37)]
    assert _is_fused(model)


def test_a_decoder_with_its_own_aggregation_is_left_alone():
    model = _model()
    base = type(model.module.decoder)
    model.module.decoder.__class__ = type(
        "Largest", (base,), {"_aggregate": lambda _, x: x.amax(-2)}
    )
    with pytest.warns(UserWarning, match="it has its own _aggregate"):
        assert not _is_fused(accelerate(model))


def test_the_example(tmp_path):
    lines = run_python(
        "examples/drvi.py", "--epochs", 1, "--plot", tmp_path / "plot.png"
    ).splitlines()
    plain, faster = (float(line.split()[1]) for line in lines[-3:-1])
    assert faster == pytest.approx(plain, rel=1e-4)
    assert (tmp_path / "plot.png").exists()


def test_the_compiled_decoder_stays_fused(kernel_calls):
    model = accelerate(_model())
    model.module.eval()
    expected = _decode(model)[0]
    kernel_calls.clear()
    model.module.decoder.compile(backend="aot_eager")
    assert_close(_decode(model)[0], expected)
    assert "logsumexp forward" in [call.name for call in kernel_calls]


@pytest.mark.parametrize("table", ["drvi", "drvi-per-split"])
def test_on_a_gpu_a_step_does_no_more_work_than_the_plain_one(table):
    with use_backend("auto"):
        assert_no_more_work_than_the_peer(table, 90, "tf32", slice(1))
        assert_no_more_work_than_the_peer(table, 90, "bfloat16", slice(1, 2), times=8)


class _Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def _fit(model):
    trainer = lightning.Trainer(max_steps=2, accelerator="cpu", barebones=True)
    trainer.fit(model, torch.utils.data.DataLoader(torch.randn(16, 4), 4))


def test_a_model_that_lightning_has_fitted_converts_and_trains_on():
    _fit(model := _Regressor())
    before = copy.deepcopy(convert(model, 2).state_dict())
    _fit(model)
    assert not any(torch.equal(value, before[key]) for key, value in model.state_dict().items())


def test_during_a_fit_a_model_converts_only_before_its_optimizer_is_made():
    early, late = _Regressor(), _Regressor()
    early.setup = lambda stage: convert(early, 2)
    late.on_train_start = lambda: convert(late, 2)
    _fit(early)
    assert early.layer.r_group.grad is not None
    with pytest.raises(ValueError, match="optimizer only after"):
        _fit(late)


def test_lightning_trains_with_our_optimizer_and_resumes(tmp_path):
    """It stands here because Lightning comes with scvi-tools."""

    class Sweep(lightning.LightningModule):
        def __init__(self, rates):
            super().__init__()
            self.layer, self.rates = StackedLinearLayer(3, 4, 1), rates
            torch.nn.init.zeros_(self.layer.bias)

        def training_step(self, x):
            return self.layer(x).sum()

        def configure_optimizers(self):
            optimizer = optim.SGD(self, self.rates)
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    def fit(model, epochs, **options):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
        trainer = lightning.Trainer(max_epochs=epochs, accelerator="cpu", **quiet)
        trainer.fit(model, torch.utils.data.DataLoader(torch.ones(1, 1, 4)), **options)
        return trainer

    fit(Sweep([1, 2, 4]), 1).save_checkpoint(path := tmp_path / "sweep.ckpt")
    fit(resumed := Sweep(0), 2, ckpt_path=path)
    assert_close(resumed.layer.bias.flatten(), torch.tensor([-1.5, -3, -6]))
