"""No function takes a layer with members for a shared one without saying so."""

import copy

import pytest
import tabm
import torch
from torch import nn
from torch.testing import assert_close

import linstack
from benchmarks.peers import original_batch_linear, original_stacked

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def _tabm(arch_type):
    options = {"n_num_features": 5, "d_out": 1, "d_block": 8, "k": 3, "n_blocks": 2}
    return linstack.accelerate(tabm.TabM.make(**options, arch_type=arch_type))


@pytest.mark.parametrize("arch_type", ["tabm", "tabm-mini", "tabm-packed"])
def test_param_groups_on_tabm(arch_type):
    model = _tabm(arch_type)
    rate = None if arch_type == "tabm-packed" else 0.5
    groups = linstack.param_groups(model, weight_decay=0.1, member_lr=rate)
    options = {p: group for group in groups for p in group["params"]}
    for name, parameter in model.named_parameters():
        is_scale = name.endswith((".r", ".s", "affine.weight"))
        is_matrix = name.endswith("weight") and not is_scale
        assert options[parameter]["weight_decay"] == (0.1 if is_matrix else 0), name
        assert not is_scale or options[parameter]["lr"] == 0.5, name
        assert not is_matrix or "lr" not in options[parameter], name


def _mix_and_twin():
    """A model with a foreign layer, and the same with linstack's."""
    mix = nn.Sequential(linstack.StackedLinearLayer(3, 4, 5), original_stacked()(3, 5, 2))
    twin = nn.Sequential(linstack.StackedLinearLayer(3, 4, 5), linstack.StackedLinearLayer(3, 5, 2))
    twin.load_state_dict(mix.state_dict())
    return linstack.accelerate(mix), twin


def test_clipping_and_freezing_reach_a_known_layer():
    found, x = [], torch.randn(7, 3, 4)
    for model in _mix_and_twin():
        optimizer = torch.optim.AdamW(linstack.param_groups(model, weight_decay=0.1))
        with linstack.freeze(model, optimizer, members=[1]):
            model(x).square().sum().backward()
            norms = linstack.clip_grad_norm_(model, 0.1)
            gradients = [p.grad.clone() for p in model.parameters()]
            optimizer.step()
        found.append([norms, gradients, model.state_dict()])
    assert_close(*found)


def test_a_model_of_known_layers_alone():
    model = _tabm("tabm")
    model(torch.randn(6, 5))[:, 1].sum().backward()
    assert linstack.clip_grad_norm_(model, 1).nonzero().tolist() == [[1]]


REBUILDERS = {
    "select_members": lambda model: linstack.select_members(model, [2, 1, 0]),
    "add_members": lambda model: linstack.add_members(model, 1),
    "member_view": lambda model: linstack.member_view(model, 1),
    "unstack": linstack.unstack,
}
VERBS = REBUILDERS | {
    "clip_grad_norm_": lambda model: linstack.clip_grad_norm_(model, 1),
    "param_groups": lambda model: linstack.param_groups(model, weight_decay=0.1),
    "freeze": lambda model: linstack.freeze(model, torch.optim.SGD(model.parameters()), members=0),
    "init_members_": lambda model: linstack.init_members_(model, nn.init.ones_),
}


@pytest.mark.parametrize("verb", REBUILDERS)
def test_what_rebuilds_a_model_refuses_tabm_by_its_layers(verb):
    with pytest.raises(ValueError, match=rf"{verb} cannot change the members of backbone"):
        REBUILDERS[verb](_tabm("tabm"))


def _beside_ours(module):
    return nn.Sequential(linstack.StackedLinearLayer(3, 4, 4), module)


@pytest.mark.parametrize("verb", REBUILDERS)
@pytest.mark.parametrize(
    "build",
    [
        lambda: linstack.accelerate(original_stacked()(3, 4, 2)),
        lambda: original_batch_linear()(4, 2, 3),
        lambda: tabm.LinearEnsemble(4, 2, k=3),
        lambda: tabm.LayerNormEnsemble(4, k=3),
    ],
)
def test_what_rebuilds_a_model_refuses_a_foreign_layer(verb, build):
    with pytest.raises(
        ValueError, match=rf"{verb} cannot change the members of 1.* with 3: replace"
    ):
        REBUILDERS[verb](_beside_ours(build()))


class ByHand(nn.Module):
    def __init__(self, *shapes, **attributes):
        super().__init__()
        vars(self).update(attributes)
        for position, shape in enumerate(shapes):
            self.register_parameter(f"p{position}", nn.Parameter(torch.ones(shape)))


@pytest.mark.parametrize("verb", VERBS)
@pytest.mark.parametrize(
    "module",
    [
        ByHand((3, 4, 4), (3, 1, 4)),
        ByHand((3, 4)),
        ByHand((5, 4, 4), ensemble_size=5),
        tabm.BatchNorm1dEnsemble(4, k=3, affine=False),
    ],
    ids=["matrices", "a scale", "another count", "end to end"],
)
def test_every_verb_tells_of_a_layer_that_it_does_not_know(verb, module):
    with pytest.warns(UserWarning, match=rf"{verb} .*1 \({type(module).__name__}\)"):
        VERBS[verb](_beside_ours(copy.deepcopy(module)))


@pytest.mark.parametrize("verb", VERBS)
def test_a_shared_layer_of_a_like_size_is_not_taken_for_one(verb):
    shared = nn.Linear(4, 3), nn.Embedding(3, 4), ByHand((3, 4), (3,)), ByHand((4, 3), k=3)
    VERBS[verb](_beside_ours(nn.ModuleList([*shared, ByHand((3, 4, 4), num_experts=3)])))


def test_convert_tells_of_a_foreign_layer():
    with pytest.warns(UserWarning, match=r"have members already.*1 \(BatchLinear\)"):
        linstack.convert(nn.Sequential(nn.Linear(4, 4), original_batch_linear()(4, 2, 3)), 3)
