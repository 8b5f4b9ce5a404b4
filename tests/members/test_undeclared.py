"""No function takes what has members for shared: it is right, or it raises."""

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


WITH_TENSORS = [verb for verb in VERBS if verb != "init_members_"]


@pytest.mark.parametrize("verb", WITH_TENSORS)
@pytest.mark.parametrize(
    "module",
    [
        ByHand((3, 4, 4), (3, 1, 4)),
        ByHand((1, 3, 4)),
        ByHand((3,)),
        ByHand(mask=torch.ones(3, 4)),
        nn.ParameterList([torch.ones(3, 4)]),
        nn.ModuleList([nn.Linear(4, 4) for _ in range(3)]),
    ],
    ids=["matrices", "along dim 1", "a vector", "an attribute", "in a list", "a head for each"],
)
def test_what_has_the_members_size_must_be_declared(verb, module):
    model = _beside_ours(copy.deepcopy(module))
    with pytest.raises(ValueError, match=rf"{verb} .*1 \({type(module).__name__}\).*per_member"):
        VERBS[verb](model)
    model[1].per_member = ()
    VERBS[verb](model)


@pytest.mark.parametrize("verb", [verb for verb in VERBS if verb != "param_groups"])
def test_members_that_lie_end_to_end_in_a_norm_are_refused(verb):
    with pytest.raises(ValueError, match=r"1 \(BatchNorm1dEnsemble\)"):
        VERBS[verb](_beside_ours(tabm.BatchNorm1dEnsemble(4, k=3)))


@pytest.mark.parametrize("verb", VERBS)
def test_a_shared_layer_of_a_like_size_is_not_taken_for_one(verb):
    VERBS[verb](_beside_ours(nn.ModuleList([nn.Linear(4, 3), nn.Embedding(3, 4), ByHand((4, 3))])))
    VERBS[verb](linstack.convert(nn.Sequential(nn.Linear(4, 4), ByHand((3,), heads=3)), 3))


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.size = linstack.StackedLinearLayer(4, 3, 2), 4
        self.gain = nn.Parameter(torch.rand(4, 2))

    def forward(self, x):
        return (self.layer(x) * self.gain).sum(1) / self.size


@pytest.mark.parametrize("verb", REBUILDERS)
def test_a_stored_count_must_be_declared(verb):
    with pytest.raises(ValueError, match=r"3 members: anything of 1 \(ByHand\)"):
        VERBS[verb](_beside_ours(ByHand(anything=3)))


def test_what_a_module_declares_goes_with_its_members():
    model, x = Averaging(), torch.randn(5, 1, 3)
    model.per_member = "gain", "size"
    each = model.layer(x) * model.gain
    for part in (linstack.select_members, linstack.member_view):
        assert_close(part(model, [3, 1])(x), each[:, [3, 1]].mean(1))
    assert_close(linstack.unstack(model)[2](x), each[:, 2])
    grown = linstack.add_members(model, 2)
    assert (grown.size, grown.gain.shape) == (6, (6, 2))
    optimizer, before = torch.optim.AdamW(model.parameters()), model.gain.clone()
    with linstack.freeze(model, optimizer, members=[1]):
        model(x).sum().backward()
        optimizer.step()
    assert (model.gain == before).all(1).tolist() == [False, True, False, False]


@pytest.mark.parametrize(
    ("names", "error", "message"),
    [
        ("gain", TypeError, "a tuple of names, got 'gain'"),
        (("gian",), ValueError, "expected gian, in per_member"),
        (("layer",), ValueError, "got StackedLinearLayer"),
    ],
)
def test_a_bad_declaration(names, error, message):
    model = Averaging()
    model.per_member = names
    with pytest.raises(error, match=message):
        linstack.select_members(model, [0])


class InBlocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.count = linstack.BatchLinear(3, 2, 4), 4
        self.gain = nn.Parameter(torch.rand(4, 1, 2))

    def forward(self, x):
        return (self.layer(x).view(self.count, -1, 2) * self.gain).flatten(0, 1)


def test_the_wrapper_needs_the_declaration_too():
    core, x = InBlocks(), torch.randn(8, 3)
    with pytest.raises(ValueError, match=r"count of the model.*gain of the model.*per_member"):
        linstack.BatchEnsemble(core, 4)(x)
    core.per_member = "gain", "count"
    model = linstack.BatchEnsemble(core, 4)
    assert_close([model(x), torch.export.export(model, (x,)).module()(x)], [core(x)] * 2)


def test_convert_tells_of_a_foreign_layer():
    with pytest.warns(UserWarning, match=r"have members already.*1 \(BatchLinear\)"):
        linstack.convert(nn.Sequential(nn.Linear(4, 4), original_batch_linear()(4, 2, 3)), 3)
