"""What any release stored opens whole. The files in tests/stored/ must never be written again."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import linstack
from tests.stored_models import Critic, Masked, Translator, train_once
from tests.support import ROOT, chains_behind

STORED = ROOT / "tests" / "stored"
WITH_OPTIMIZERS = sorted(STORED.glob("training/*.pt"))
FILES = sorted(STORED.glob("*.pt")) + WITH_OPTIMIZERS
# How the layer in each file was built.
LAYERS = {
    "stacked": ("StackedLinearLayer", 3, 4, 5),
    "batch": ("BatchLinear", 4, 5, 3),
    "conv1d": ("BatchConv1d", 2, 4, 3, 3),
    "conv2d": ("BatchConv2d", 2, 4, 3, 3),
    "conv-transpose2d": ("BatchConvTranspose2d", 2, 4, 3, 3),
    "layer-norm": ("StackedLayerNorm", 3, 4),
    "batch-norm": ("StackedBatchNorm1d", 3, 4),
}


def _entries(path):
    stored = torch.load(path, weights_only=False)
    return stored if isinstance(stored, list) else [stored]


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_modules_and_state_dicts(path):
    for stored in _entries(path):
        assert_close(stored["module"].state_dict(), stored["state_dict"], rtol=0, atol=0)
        assert_close(stored["module"](stored["x"]), stored["y"])
        if built := LAYERS.get(path.stem.rpartition("-")[0]):
            layer = getattr(linstack, built[0])(*built[1:]).eval()
            layer.load_state_dict(stored["state_dict"])
            assert_close(layer(stored["x"]), stored["y"])
            assert repr(layer) == repr(stored["module"])


@pytest.mark.parametrize("stacked", [False, True])
def test_a_stack_with_code_of_its_own_comes_apart_and_loads_into_an_ensemble(stacked):
    """A buffer has a member axis in one of the stored stacks, and none in the other."""
    names = "own-tensors-0.1", "stack-hooks-0.1", "training/stack-0.2"
    entries = [stored for name in names for stored in _entries(STORED / f"{name}.pt")]
    for stored in entries:
        x, members = stored["x"][:, 0], linstack.unstack(stored["module"])
        assert_close(torch.stack([member(x.clone()) for member in members], 1), stored["y"])
        for tensor in (t for member in members for t in member.state_dict().values()):
            tensor.zero_()
        ensemble = linstack.Ensemble(members, stacked=stacked)
        ensemble.load_state_dict(stored["state_dict"])
        assert_close(torch.stack([member(x.clone()) for member in ensemble], 1), stored["y"])
    first, second = entries[3], entries[1]
    first["module"].load_state_dict(second["state_dict"])
    assert_close(first["module"](second["x"]), second["y"])


def test_ensembles_of_any_model_and_converted_attention_come_apart():
    *ensembles, converted = _entries(STORED / "any-model-0.1.pt")
    for stored in ensembles:
        members = linstack.unstack(stored["module"])
        assert members[0].trunk is members[1].trunk
        assert_close(torch.stack([member(stored["x"]) for member in members]), stored["y"])
        fresh = linstack.Ensemble(members)
        fresh.load_state_dict(stored["state_dict"])
        assert_close(fresh(stored["x"]), stored["y"])
    plain = linstack.unstack(converted["module"])[0]
    assert plain.use_nested_tensor
    assert_close(
        linstack.load_ensemble(plain, converted["state_dict"])(converted["x"]), converted["y"]
    )


def test_the_state_dict_of_a_view_loads_into_a_view():
    (stored,) = _entries(STORED / "views" / "state-dict-0.1.pt")
    model = Masked()
    model.layers = linstack.stack([Masked().layers for _ in range(3)])
    model.eval()
    linstack.member_view(model, 1).load_state_dict(stored["state_dict"])
    assert_close(model(stored["x"]), stored["y"])
    assert list(linstack.member_view(model, 1).state_dict()) == list(stored["state_dict"])


def test_views_of_each_kind_of_ensemble():
    entries = _entries(STORED / "views" / "members-0.2.pt")
    assert_close(entries[0]["view"](entries[0]["x"]), entries[0]["y"])
    for stored in entries:
        blank = copy.deepcopy(stored["module"])
        for tensor in blank.state_dict().values():
            tensor.zero_()
        view = linstack.member_view(blank, [2, 0])
        view.load_state_dict(stored["state_dict"])
        assert_close(view(stored["x"]), stored["y"])


def _assert_takes_the_next_step(model, optimizer, stored):
    train_once(model, optimizer, stored["x"])
    tolerance = 0.02 if stored["y"].dtype == torch.bfloat16 else 1e-4
    found, expected = model.state_dict(), stored["next_state_dict"]
    assert_close(found, expected, atol=tolerance, rtol=tolerance, check_dtype=False)


def _assert_resumes(model, stored):
    optimizer = torch.optim.AdamW(model.parameters())
    optimizer.load_state_dict(stored["optimizer_state"])
    _assert_takes_the_next_step(model, optimizer, stored)


@pytest.mark.parametrize("path", WITH_OPTIMIZERS, ids=lambda path: path.stem)
def test_a_pickled_optimizer_still_trains_its_model(path):
    for stored in _entries(path):
        _assert_takes_the_next_step(stored["module"], stored["optimizer"], stored)


def test_the_optimizers_for_members_resume_with_their_settings():
    for stored in _entries(STORED / "training" / "optim-0.5.pt"):
        optimizer = type(stored["optimizer"])(stored["module"])
        optimizer.load_state_dict(stored["optimizer_state"])
        _assert_takes_the_next_step(stored["module"], optimizer, stored)


def test_an_ensemble_resumes_from_state_dicts():
    stored, _ = _entries(STORED / "training" / "ensemble-0.2.pt")
    model = linstack.Ensemble([Critic() for _ in range(3)], stacked=True)
    model.load_state_dict(stored["state_dict"])
    _assert_resumes(model, stored)


def test_an_old_ensemble_opens_stacked_and_its_state_dict_loads_into_a_list():
    stored, _ = _entries(STORED / "training" / "ensemble-0.2.pt")
    x, opened = stored["x"], stored["module"]
    assert_close(torch.stack([member(x) for member in opened]), stored["y"])
    assert opened.stacked.value.bias.shape == (3, 1)
    models = [Critic().eval() for _ in range(3)]
    linstack.Ensemble(models).load_state_dict(stored["state_dict"])
    assert_close(torch.stack([model(x) for model in models]), stored["y"])


def test_converted_models_resume_from_state_dicts():
    for stored in _entries(STORED / "training" / "transformer-0.2.pt")[:2]:
        _assert_resumes(linstack.load_ensemble(Translator(), stored["state_dict"]), stored)
    (stored,) = _entries(STORED / "training" / "bfloat16-0.2.pt")
    plain = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2)).bfloat16()
    model = linstack.convert(plain, 3)
    model.load_state_dict(stored["state_dict"])
    assert_close(model(stored["x"]), stored["y"])
    _assert_resumes(model, stored)


@pytest.mark.parametrize("version", ["0.1", "0.2"])
def test_fused_models_keep_their_fast_dropout(version):
    for stored in _entries(STORED / f"fused-{version}.pt"):
        (chain,) = chains_behind(stored["module"].train()(stored["x"]))
        assert "seeded dropout" in chain
        assert "masked dropout" not in chain


def test_every_public_module_is_stored():
    public = [getattr(linstack, name) for name in linstack.__all__]
    modules = {cls for cls in public if isinstance(cls, type) and issubclass(cls, nn.Module)}
    assert modules <= {type(stored["module"]) for path in FILES for stored in _entries(path)}
