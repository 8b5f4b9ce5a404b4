"""`convert(all_layers=True)`, what `convert` warns of, and `load_ensemble`."""

import copy
import io
import itertools

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import linstack
from linstack import BatchEnsemble, convert, load_ensemble, unstack

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
MEMBERS, BATCH, HEADS = 2, 4, 2


def _attention_call(layer, masks, has_batch):
    def sequence(length, width):
        shape = (BATCH, length) if layer.batch_first else (length, BATCH)
        return torch.randn(*(shape if has_batch else [length]), width, dtype=torch.float64)

    batch, options = (BATCH,) if has_batch else (), {}
    if "padding" in masks:
        options["key_padding_mask"] = torch.rand(*batch, 5) * torch.arange(5).sign() > 0.5
    if "causal" in masks:
        options |= {"attn_mask": torch.ones(3, 5).triu(1).bool(), "is_causal": True}
    if "each head" in masks:
        options["attn_mask"] = torch.randn((BATCH if has_batch else 1) * HEADS, 3, 5).double()
    return (sequence(3, 4), sequence(5, layer.kdim), sequence(5, layer.vdim)), options


@pytest.mark.parametrize(
    "settings",
    [
        {"batch_first": True},
        {"bias": False},
        {"kdim": 3, "vdim": 6, "batch_first": True},
        {"add_bias_kv": True, "add_zero_attn": True},
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "masks", [[], ["padding"], ["causal"], ["causal", "padding"], ["each head"]], ids=str
)
def test_each_member_of_attention_is_torchs_attention(settings, masks):
    source = nn.MultiheadAttention(4, HEADS, **settings).double()
    for parameter in source.parameters():
        nn.init.normal_(parameter)
    layer, same = (
        convert(nn.Sequential(copy.deepcopy(source)), MEMBERS, init=init, all_layers=True)[0]
        for init in (0.3, "ones")
    )
    members = unstack(layer)
    assert {type(member) for member in members} == {nn.MultiheadAttention}
    source.load_state_dict(unstack(same)[1].state_dict())
    for has_batch, need_weights, averages in itertools.product([True, False], repeat=3):
        inputs, options = _attention_call(layer, masks, has_batch)
        options |= {"need_weights": need_weights, "average_attn_weights": averages}
        assert_close(same(*inputs, **options), source(*inputs, **options))
        assert_close(
            linstack.Ensemble([source])(*inputs, **options)[0][0], source(*inputs, **options)[0]
        )
        y, dim = layer(*inputs, **options)[0], 0 if layer.batch_first else 1
        expected = [member(*inputs, **options)[0] for member in members]
        if has_batch:
            blocks = [each.chunk(MEMBERS, dim)[at] for at, each in enumerate(expected)]
        assert_close(y, torch.cat(blocks, dim) if has_batch else expected[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attn_mask": torch.ones(3, 2)}, r"attn_mask .* \(3, 3\), got .* \(3, 2\)"),
        ({"key_padding_mask": torch.ones(2, 3).long()}, "key_padding_mask .* got torch.int64"),
        ({"is_causal": True}, "attn_mask is None"),
    ],
)
def test_a_bad_mask_is_named(options, message):
    layer = nn.MultiheadAttention(4, 2, batch_first=True)
    layer = convert(nn.Sequential(layer), 2, all_layers=True)[0]
    with pytest.raises(RuntimeError, match=message):
        layer(*[torch.ones(2, 3, 4)] * 3, **options)


def test_attention_that_cannot_be_replaced_stays_with_a_reason():
    first, second = nn.MultiheadAttention(4, 2), nn.MultiheadAttention(4, 2)
    with pytest.raises(ValueError, match=r"put it in an nn\.Sequential"):
        convert(first, 2, all_layers=True)
    second.in_proj_weight = first.in_proj_weight
    with pytest.raises(ValueError, match="projections are tied"):
        convert(nn.ModuleList([first, second]), 2, all_layers=True)


def _transformer():
    return nn.Transformer(8, 2, 1, 1, 16, 0.0, batch_first=True)


@pytest.mark.parametrize("training", [False, True])
def test_a_whole_transformer_passes_the_check_and_unstacks(training):
    model = convert(_transformer(), 3, all_layers=True)
    ensemble = BatchEnsemble(model, 3, repeat_training_inputs=True).train(training)
    inputs = torch.randn(2, 5, 8), torch.randn(2, 4, 8)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    members = unstack(ensemble)
    with torch.set_grad_enabled(training):
        found = ensemble(*inputs, **masks)
    assert_close(found, torch.cat([m(*inputs, **masks) for m in members]), atol=1e-5, rtol=1e-4)
    assert sum(isinstance(m, linstack.BatchLinear) for m in model.modules()) == 3 * 4 + 2 * 2
    assert members[0].encoder.use_nested_tensor
    assert_close(
        unstack(linstack.select_members(model, [2]))[0].state_dict(), members[2].state_dict()
    )
    _transformer().load_state_dict(members[0].state_dict())


def test_a_plain_layer_inside_a_stacked_one_is_converted_and_one_in_an_ensemble_is_not():
    stacked, ensemble = linstack.StackedLinearLayer(2, 40, 40), linstack.Ensemble([nn.Linear(4, 4)])
    stacked.gate = nn.Linear(4, 4)
    convert(nn.Sequential(stacked, ensemble), 2)
    assert (type(stacked.gate), type(ensemble.stacked)) == (linstack.BatchLinear, nn.Linear)


def _convolutions():
    return nn.ModuleList([nn.Conv1d(2, 2, 1), nn.Conv2d(2, 2, 9), nn.ConvTranspose2d(2, 2, 1)])


def test_all_layers_reaches_every_convolution_and_the_default_does_not():
    for all_layers, expected in ((False, [0, 1, 0]), (True, [1, 1, 1])):
        model = convert(_convolutions(), 2, all_layers=all_layers)
        assert [hasattr(layer, "r_group") for layer in model] == expected
    with pytest.raises(TypeError, match="all_layers to be True or False, got 'yes'"):
        convert(_convolutions(), 2, all_layers="yes")
    with pytest.raises(ValueError, match=r"found no layer .* all_layers=True"):
        convert(nn.Sequential(nn.Conv1d(2, 2, 1)), 2)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (nn.Conv1d(4, 4, 3), r"75% of the weight .* in Conv1d\. Pass all_layers=True"),
        (nn.GRUCell(4, 4), r"86% of the weight .* in GRUCell\. linstack\.Ensemble"),
    ],
)
def test_much_weight_without_members_is_told_unless_it_is_meant(other, message):
    def model():
        return nn.Sequential(nn.Embedding(999, 4), copy.deepcopy(other), nn.Linear(4, 4))

    unchanged = model()
    with pytest.raises(UserWarning, match=message):
        convert(unchanged, 2)
    assert type(unchanged[2]) is nn.Linear
    convert(model(), 2, exclude="1")
    convert(model(), 2, include="2")


def test_the_default_init_on_a_trained_model_is_told():
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4))
    convert(copy.deepcopy(model), 2)
    model(torch.randn(3, 4)).exp().sum().backward()
    torch.optim.SGD(model.parameters()).step()
    for options in ({"init": 0.1}, {"init": 0.5}, {"keep_weights": False}):
        convert(copy.deepcopy(model), 2, **options)
    with pytest.warns(UserWarning, match="looks pretrained.*init=0.1"):
        BatchEnsemble(model, 2, convert_layers=True)


class _Mixed(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.table, self.conv = nn.Embedding(9, 8), nn.Conv1d(3, 3, 1)
        self.block = nn.TransformerEncoderLayer(8, 2, width, batch_first=True)
        self.head = nn.Linear(8, 9, bias=False)
        self.head.weight = self.table.weight

    def forward(self, tokens):
        return self.head(self.block(self.conv(self.table(tokens))))


TOKENS = torch.arange(9).view(3, 3)


@pytest.mark.parametrize("exclude", [None, "*.out_proj", ["block.self_attn", "conv"]], ids=str)
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_load_ensemble_converts_as_the_keys_say(exclude, is_wrapped):
    trained = convert(_Mixed(), 3, init=0.2, all_layers=True, exclude=exclude).eval()
    checkpoint = (BatchEnsemble(trained, 3) if is_wrapped else trained).state_dict()
    del checkpoint["core_model." * is_wrapped + "head.linear.weight"]
    fresh, state = _Mixed().eval(), torch.get_rng_state()
    assert load_ensemble(fresh, checkpoint) is fresh
    assert torch.equal(state, torch.get_rng_state())
    assert repr(fresh) == repr(trained)
    assert fresh.head.weight is fresh.table.weight
    assert_close(fresh(TOKENS), trained(TOKENS))
    assert 0.1 < linstack.add_members(fresh, 9).head.r_group[3:].std() < 0.3
    assert_close(load_ensemble(fresh, checkpoint)(TOKENS), trained(TOKENS))
    torch.save(fresh, file := io.BytesIO())
    assert b"linstack._" not in file.getvalue()


def _checkpoint(width=8, without=None, **more):
    state = convert(_Mixed(width), 3, all_layers=True).state_dict()
    state.pop(without, None)
    return state | {name.replace("__", "."): value for name, value in more.items()}


@pytest.mark.parametrize(
    ("checkpoint", "error", "message"),
    [
        (lambda: _checkpoint(width=5), ValueError, r"linear1.r_group|has shape \(3, 5\)"),
        (lambda: _checkpoint(without="conv.bias"), ValueError, "conv.bias is missing"),
        (lambda: _checkpoint(other=torch.ones(1)), ValueError, "the model has no other"),
        (lambda: _checkpoint(lost__r_group=torch.ones(3, 1)), ValueError, "in lost, .* no such"),
        (lambda: _checkpoint(head__r_group=torch.ones(2, 8)), ValueError, r"got \[2, 3\]"),
        (lambda: _Mixed().state_dict(), ValueError, "no key ends in r_group"),
        (lambda: "model.pt", TypeError, "'model.pt': load the file"),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(checkpoint, error, message):
    model = _Mixed()
    before = copy.deepcopy(model)
    with pytest.raises(error, match=message):
        load_ensemble(model, checkpoint())
    assert repr(model) == repr(before)
    assert_close(model.state_dict(), before.state_dict())
