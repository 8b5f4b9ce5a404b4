"""`accelerate` on drvi-py, DRVI's own package. Run with `make test-drvi`."""

import copy

import numpy as np
import pytest
import scvi
import torch
from drvi.model import DRVI
from torch.testing import assert_close

from linstack import accelerate, auto_accelerate, explain, use_backend
from tests.support import chains_behind, ran_on_a_kernel

pytestmark = pytest.mark.filterwarnings("ignore:(?!linstack|fast_dropout)", "error:linstack|fast_d")
TRAINING = {"max_epochs": 2, "accelerator": "cpu", "enable_progress_bar": False, "batch_size": 32}


@pytest.fixture(scope="module", autouse=True)
def _on_the_kernel():
    with use_backend("cpu"):
        yield


def _cells():
    np.random.seed(0)
    cells = scvi.data.synthetic_iid(batch_size=40, n_genes=37)
    cells.obs["depth"] = np.random.randn(len(cells))
    return cells


def _model(**options):
    cells = _cells()
    keys = {"categorical_covariate_keys": ["labels"], "continuous_covariate_keys": ["depth"]}
    DRVI.setup_anndata(cells, batch_key="batch", **keys)
    scvi.settings.seed = 0
    sizes = {"n_latent": 8, "encoder_dims": [24, 24], "decoder_dims": [24, 20]}
    return DRVI(cells, **sizes | options)


def _batch(model):
    return next(iter(model._make_data_loader(model.adata, batch_size=50)))


def _loss(model):
    torch.manual_seed(1)
    return model.module(_batch(model))[2].loss


def _step(model):
    loss, trained = _loss(model), [p for p in model.module.parameters() if p.requires_grad]
    return loss, torch.autograd.grad(loss, trained, materialize_grads=True)


def _same_step(**options):
    plain, faster = _model(**options), accelerate(_model(**options))
    assert_close(_step(faster), _step(plain), atol=2e-4, rtol=1e-4)
    return _loss(faster)


@pytest.mark.parametrize("aggregation", ["logsumexp", "sum"])
@pytest.mark.parametrize("reuse", ["everywhere", "last", "intermediate", "nowhere", "not_first"])
@pytest.mark.parametrize("strategy", ["dense", "random_batch@11"])
def test_loss_and_gradients(aggregation, reuse, strategy):
    loss = _same_step(
        split_aggregation=aggregation,
        decoder_reuse_weights=reuse,
        reconstruction_strategy=strategy,
        dispersion="gene-cell",
    )
    is_shared_mean = aggregation == "sum" and reuse not in ("intermediate", "nowhere")
    assert ran_on_a_kernel(loss, reduces=True) != is_shared_mean
    assert [chain.count("norm") for chain in chains_behind(loss)] == [2, 2]


@pytest.mark.parametrize("is_deep", [False, True])
@pytest.mark.parametrize(
    "strategy", ["one_hot", "emb", "emb_shared", "one_hot_linear", "emb_linear"]
)
def test_covariates(strategy, is_deep):
    loss = _same_step(
        covariate_modeling_strategy=strategy,
        deeply_inject_covariates=is_deep,
        encode_covariates=True,
    )
    assert ran_on_a_kernel(loss, reduces=True) == (not is_deep or "linear" not in strategy)
    assert chains_behind(loss)


@pytest.mark.parametrize(
    ("options", "reduces"),
    [
        ({"split_method": "split", "n_split_latent": 2, "decoder_dropout_rate": 0.2}, True),
        ({"split_method": "power", "gene_likelihood": "normal_unit_var"}, True),
        ({"split_method": "split_diag", "dispersion": "gene-batch", "gene_likelihood": "nb"}, True),
        ({"use_batch_norm": "both", "last_layer_gradient_scale": 0.5}, True),
        ({"decoder_dims": [], "decoder_reuse_weights": "nowhere"}, True),
        ({"split_aggregation": "max", "decoder_reuse_weights": "nowhere"}, False),
        ({"split_aggregation": "sum_plus", "reconstruction_strategy": "random_batch@11"}, False),
        ({"n_split_latent": 1}, False),
    ],
    ids=str,
)
def test_other_options(options, reduces):
    assert ran_on_a_kernel(_same_step(**options), reduces=True) == reduces


@pytest.mark.parametrize("reuse", ["everywhere", "nowhere"])
def test_under_autocast(reuse):
    found = []
    for prepare in (accelerate, lambda model: model):
        model = prepare(
            _model(decoder_reuse_weights=reuse, reconstruction_strategy="random_batch@11")
        )
        torch.manual_seed(1)
        with torch.autocast("cpu"):
            found.append(model.module(_batch(model))[1]["px_params"]["mean"])
    assert_close(*found, atol=0.03, rtol=0.02)
    assert ran_on_a_kernel(found[0], reduces=True)


def test_a_hook_on_the_head_still_sees_each_split():
    model, shapes = accelerate(_model()), []
    head = model.module.decoder.params_nets["mean"]
    for module in (head, head.linear_projections[0]):
        with module.register_forward_hook(lambda _, __, y: shapes.append(y.shape)):
            assert "a head has a hook" in str(explain(model, _batch(model)))
            _loss(model)
        assert shapes.pop() == (50, 8, 37)


def test_fast_dropout_and_copies():
    model = accelerate(_model(), fast_dropout=True)
    model.module = copy.deepcopy(model.module)
    assert sum(chain.count("seeded dropout") for chain in chains_behind(_loss(model))) == 2
    assert ran_on_a_kernel(_loss(model), reduces=True)


def test_the_compiled_decoder_stays_fused(kernel_calls):
    model = accelerate(_model())
    expected = _step(model)
    kernel_calls.clear()
    model.module.decoder.compile(backend="aot_eager")
    assert_close(_step(model), expected, atol=2e-4, rtol=1e-4)
    assert "logsumexp forward" in [call.name for call in kernel_calls]


@pytest.fixture(scope="module")
def trained():
    """A plain and an accelerated model, trained from one seed."""
    models = []
    for prepare in (lambda model: model, accelerate):
        models.append(prepare(_model(reconstruction_strategy="random_batch@20")))
        models[-1].train(**TRAINING)
    return models


def test_training_and_interpretability(trained):
    assert_close(*(m.history["train_loss"].to_numpy(float) for m in trained), rtol=1e-5, atol=0)
    effects = []
    for model in trained:
        torch.manual_seed(1)
        effects.append(np.asarray(model.get_reconstruction_effect_of_each_split()))
    assert_close(*effects, rtol=2e-2, atol=1e-3)


def test_save_and_load(trained, tmp_path):
    trained[1].save(tmp_path / "model", save_anndata=True)
    plain = DRVI.load(tmp_path / "model", accelerator="cpu")
    with auto_accelerate():
        faster = DRVI.load(tmp_path / "model", accelerator="cpu")
    assert_close(plain.module.state_dict(), trained[1].module.state_dict(), rtol=0, atol=0)
    assert_close(_step(faster), _step(plain), atol=2e-4, rtol=1e-4)
    assert [ran_on_a_kernel(_loss(model), reduces=True) for model in (plain, faster)] == [
        False,
        True,
    ]


def test_a_query_model_learns_only_what_the_plain_one_learns(trained):
    def query():
        cells = _cells()
        cells.obs["batch"] = "new"
        scvi.settings.seed = 1
        model = DRVI.load_query_data(cells, trained[1], accelerator="cpu")
        before = copy.deepcopy(dict(model.module.named_parameters()))
        model.train(**TRAINING, plan_kwargs={"weight_decay": 0.0})
        return model, {name: p - before[name] for name, p in model.module.named_parameters()}

    _, expected = query()
    with auto_accelerate():
        model, changes = query()
    assert ran_on_a_kernel(_loss(model), reduces=True)
    assert_close(changes, expected, atol=1e-4, rtol=0)
    assert_close(*({name: c != 0 for name, c in each.items()} for each in (changes, expected)))
    assert any(change.any() for change in changes.values())
