"""The layers that `convert` reaches, how their members start, and `load_ensemble`."""

import contextlib
import copy
import io
import itertools
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import linstack
from linstack import BatchEnsemble, convert, load_ensemble, unstack
from tests.stored_models import Translator
from tests.support import chains_behind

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
        convert(nn.Sequential(copy.deepcopy(source)), MEMBERS, init=init)[0]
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
    layer = convert(nn.Sequential(layer), 2)[0]
    with pytest.raises(RuntimeError, match=message):
        layer(*[torch.ones(2, 3, 4)] * 3, **options)


def test_attention_that_cannot_be_replaced_stays_with_a_reason():
    first, second = nn.MultiheadAttention(4, 2), nn.MultiheadAttention(4, 2)
    with pytest.raises(ValueError, match=r"put it in an nn\.Sequential"):
        convert(first, 2)
    second.in_proj_weight = first.in_proj_weight
    with pytest.raises(ValueError, match="projections are tied"):
        convert(nn.ModuleList([first, second]), 2)


def _transformer():
    return nn.Transformer(8, 2, 1, 1, 16, 0.0, batch_first=True)


@pytest.mark.parametrize("training", [False, True])
def test_a_whole_transformer_passes_the_check_and_unstacks(training):
    model = convert(_transformer(), 3)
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
    assert (type(stacked.gate), type(ensemble[0])) == (linstack.BatchLinear, nn.Linear)


def _convolutions():
    return nn.ModuleList([nn.Conv1d(2, 2, 1), nn.Conv2d(2, 2, 9), nn.ConvTranspose2d(2, 2, 1)])


def test_every_convolution_is_reached_unless_all_layers_is_false():
    for options, expected in (({"all_layers": False}, [0, 1, 0]), ({}, [1, 1, 1])):
        model = convert(_convolutions(), 2, **options)
        assert [hasattr(layer, "r_group") for layer in model] == expected
    with pytest.raises(TypeError, match="all_layers to be True or False, got 'yes'"):
        convert(_convolutions(), 2, all_layers="yes")
    with pytest.raises(ValueError, match=r"found no layer .* all_layers at True"):
        convert(nn.Sequential(nn.Conv1d(2, 2, 1)), 2, all_layers=False)


def test_a_transposed_convolution_still_takes_its_output_size():
    model, x = nn.Sequential(nn.ConvTranspose2d(2, 3, 3, 2)), torch.randn(4, 2, 5, 5)
    expected = model[0](x, output_size=(12, 11))
    assert_close(convert(model, 2, init="ones")[0](x, output_size=(12, 11)), expected)


def test_much_weight_without_members_is_told_unless_it_is_meant():
    def model():
        return nn.Sequential(nn.Embedding(999, 4), nn.GRUCell(4, 4), nn.Linear(4, 4))

    unchanged = model()
    with pytest.raises(UserWarning, match=r"86% of the weight .* in GRUCell\. linstack\.Ensemble"):
        convert(unchanged, 2)
    assert type(unchanged[2]) is nn.Linear
    convert(model(), 2, exclude="1")
    convert(model(), 2, include="2")


def _spread(model):
    scales = [p.detach().flatten() for n, p in model.named_parameters() if n.endswith("_group")]
    return round(torch.cat(scales).std().item(), 1)


CONVERSIONS = {
    "convert": lambda model, **options: convert(model, 8, **options),
    "wrapper": lambda model, **options: BatchEnsemble(model, 8, convert_layers=True, **options),
    "from_linear": lambda model, **options: linstack.BatchLinear.from_linear(
        model[0], 8, **options
    ),
}


@pytest.mark.parametrize("conversion", CONVERSIONS.values(), ids=CONVERSIONS)
def test_a_fresh_model_gets_the_originals_init_and_a_trained_one_less_noise(conversion):
    model = nn.Sequential(nn.Linear(40, 40), nn.Tanh(), nn.Linear(40, 2))
    found = []
    for options in ({}, {"init": "normal"}):
        torch.manual_seed(1)
        found.append(conversion(copy.deepcopy(model), **options).state_dict())
    assert_close(*found, rtol=0, atol=0)
    model(torch.randn(3, 40)).exp().sum().backward()
    torch.optim.Adam(model.parameters()).step()
    assert _spread(conversion(copy.deepcopy(model))) == 0.1
    for options in ({"init": "normal"}, {"keep_weights": False}):
        assert _spread(conversion(copy.deepcopy(model), **options)) == 0.5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Conv1d(30, 60, 3, groups=3),
        lambda: nn.Conv2d(60, 30, 3),
        lambda: nn.ConvTranspose2d(60, 10, 2),
        lambda: nn.MultiheadAttention(32, 2),
        lambda: nn.MultiheadAttention(32, 2, kdim=5, vdim=70),
        lambda: nn.Transformer(32, 2, 1, 1, 64, batch_first=True),
    ],
)
def test_each_of_torchs_initial_bounds_is_known(build, dtype):
    model = nn.Sequential(build()).to(dtype)
    assert _spread(convert(copy.deepcopy(model), 8)) == 0.5
    for parameter in model.parameters():
        parameter.data.mul_(1.1).add_(1e-3)
    assert _spread(convert(model, 8)) <= 0.1


@pytest.mark.parametrize("has_bias", [False, True])
def test_a_model_with_an_initialisation_of_its_own_is_fresh_until_it_trains(has_bias):
    model = nn.Sequential(nn.Linear(40, 40, has_bias), nn.BatchNorm1d(40), nn.Linear(40, 2))
    nn.init.kaiming_normal_(model[0].weight)
    if has_bias:
        nn.init.zeros_(model[0].bias)
    assert _spread(convert(copy.deepcopy(model), 8)) == 0.5
    assert _spread(convert(copy.deepcopy(model).requires_grad_(False), 8)) == 0.1
    model.eval()(torch.randn(3, 40)).sum().backward()
    torch.optim.SGD(model.parameters()).step()
    assert _spread(convert(model, 8)) == 0.1


def test_a_new_norm_does_not_make_trained_layers_fresh():
    trained = nn.Sequential(nn.Linear(40, 40, False), nn.Tanh(), nn.Linear(40, 40, False))
    trained(torch.randn(3, 40)).sum().backward()
    torch.optim.Adam(trained.parameters(), 0.01).step()
    assert _spread(convert(nn.Sequential(trained, nn.LayerNorm(40), nn.Linear(40, 2)), 8)) == 0.1


def test_the_layers_of_a_deep_trained_model_share_the_noise_and_a_tied_head_gets_least():
    model = nn.Sequential(nn.Embedding(9, 40), *(nn.Linear(40, 40) for _ in range(19)))
    model.append(nn.Linear(40, 9))[-1].weight = model[0].weight
    _, first, *_, head = convert(model, 8)
    assert first.r_group.std().item() == pytest.approx(0.02, rel=0.2)
    assert head.r_group.std().item() == pytest.approx(0.001, rel=0.2)


def test_a_trained_classifier_keeps_its_accuracy():
    centres, labels = torch.randn(20, 16), torch.randint(20, (2000,))
    x = centres[labels] + 0.6 * torch.randn(2000, 16)
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 20))
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(60):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), labels).backward()
        optimizer.step()
    before = (model(x).argmax(1) == labels).float().mean()
    members = BatchEnsemble(model, 4, convert_layers=True).eval()(x).view(4, -1, 20)
    assert (members.argmax(2) == labels).float().mean(1).min() > before - 0.03 > 0.9


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("has_hook", [False, True])
def test_beside_16_bits_r_and_s_train(dtype, has_hook):
    plain = nn.Sequential(nn.Conv1d(2, 4, 3), nn.Flatten(), nn.Linear(12, 8), nn.Tanh()).to(dtype)
    model, x = convert(copy.deepcopy(plain), 2, init="ones"), torch.randn(8, 2, 5).to(dtype)
    with contextlib.ExitStack() as stack:
        for layer in (model[0], model[2]) if has_hook else ():
            stack.enter_context(layer.child.register_forward_hook(lambda *_: None))
        assert_close((model(x), model(x.float())), (plain(x),) * 2, atol=0.02, rtol=0.02)
        BatchEnsemble(model, 2)(x).square().sum().backward()
    linstack.clip_grad_norm_(model, 100.0)
    scales = [p for name, p in model.named_parameters() if name.endswith("_group")]
    torch.optim.AdamW(scales, 1e-4).step()
    assert all((scale != 1).all() for scale in scales)
    member = unstack(linstack.add_members(model, 1))[1]
    assert {parameter.dtype for parameter in member.parameters()} == {dtype}
    assert_close(member(x[4:]), model(x)[4:], atol=0.02, rtol=0.02)
    if dtype is torch.bfloat16:
        assert chains_behind(linstack.accelerate(model)(x))[0].count("scale") == 2


class _AddsItsBias(Translator):
    def forward(self, tokens):
        return super().forward(tokens) + self.bias


def test_a_bias_that_a_parent_holds_leaves_no_dead_parameter():
    model = Translator()
    expected = model(TOKENS)
    y = convert(model, 3, init="ones")(TOKENS)
    assert_close(y, expected, atol=1e-4, rtol=1e-4)
    y.sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    for other in (load_ensemble(Translator(), model.state_dict()), unstack(model)[0]):
        assert other.bias is other.head.bias
        assert_close(other(TOKENS), expected, atol=1e-4, rtol=1e-4)
    assert b"linstack" not in pickle.dumps(other)
    assert b"linstack._" not in pickle.dumps(model)


def test_a_bias_that_a_parent_uses_is_refused_and_its_older_checkpoint_opens():
    with pytest.raises(ValueError, match="bias is the old bias of head"):
        convert(_AddsItsBias(), 3)
    model, own_bias = convert(Translator(), 3), torch.randn_like(Translator().bias)
    loaded = load_ensemble(_AddsItsBias(), model.state_dict() | {"bias": own_bias})
    assert_close(loaded(TOKENS), model(TOKENS) + own_bias)
    member = unstack(loaded)[0]
    assert member.bias is not member.head.bias
    assert_close(member(TOKENS), unstack(model)[0](TOKENS) + own_bias)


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
    trained = convert(_Mixed(), 3, init=0.2, exclude=exclude).eval()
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
    state = convert(_Mixed(width), 3).state_dict()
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
