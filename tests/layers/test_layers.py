"""The two modules: construction, conversion, copying, and whatever users attach to them."""

import copy
import math
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close

from linstack import BatchLinear, StackedLinearLayer
from tests.support import rank_one_formula, stacked_loop

LAYERS = {
    "stacked": (StackedLinearLayer, (3, 4, 5), (6, 3, 4)),
    "batch": (BatchLinear, (4, 5, 3), (6, 4)),
}
layers = pytest.mark.parametrize(("cls", "arguments", "x_shape"), LAYERS.values(), ids=LAYERS)


def _formula(layer, x, weight=None):
    weight = layer.weight if weight is None else weight
    return rank_one_formula(x, weight, layer.r_group, layer.s_group, layer.bias)


@pytest.mark.parametrize(
    ("members", "expected"),
    [
        (3, [0, 0, 1, 1, 2, 2, 0, 0]),
        (4, [0, 0, 1, 1, 2, 2, 3, 3, 0, 0, 1]),
        (4, []),
        (4, [0]),
        (4, [0, 1, 2]),
        (4, [0, 1, 2, 3, 0]),
        (4, [0, 1, 2, 3, 0, 1, 2]),
    ],
)
@pytest.mark.parametrize("between", [(), (1,), (8,), (2, 3)])
def test_which_member_gets_which_row(backend, members, expected, between):
    layer = BatchLinear(2, 1, members, device=backend.device)
    layer.bias.data.copy_(torch.arange(members)[:, None])
    y = layer(torch.zeros(len(expected), *between, 2, device=backend.device))
    assert y.shape == (len(expected), *between, 1)
    assert [row.unique().item() for row in y] == expected


def test_empty_sequences(backend):
    layer = BatchLinear(2, 5, 3, device=backend.device)
    y = layer(backend.randn(7, 0, 2))
    y.sum().backward()
    assert y.shape == (7, 0, 5)
    assert not any(parameter.grad.any() for parameter in layer.parameters())


@pytest.mark.parametrize("leading", [(), (0,), (4, 0), (2, 3, 4)])
@pytest.mark.parametrize("stacks", [1, 3])
def test_leading_dimensions(backend, leading, stacks):
    x = backend.randn(*leading, stacks, 4)
    stacked = StackedLinearLayer(3, 4, 5, device=x.device)
    assert_close(stacked(x), stacked_loop(x, stacked.weight, stacked.bias))
    batch = BatchLinear(4, 5, 3, device=x.device, member_dim=-2)
    assert_close(batch(x), (x * batch.r_group) @ batch.weight.T * batch.s_group + batch.bias)


@pytest.mark.parametrize(
    ("init", "mean", "deviation"),
    [("normal", 1, 0.5), ("signs", 0, 1), ("ones", 1, 0), (0.1, 1, 0.1)],
)
def test_init(init, mean, deviation):
    layer = BatchLinear(500, 500, 20, init=init)
    layer.reset_parameters()
    for scale in (layer.r_group, layer.s_group):
        assert scale.mean().item() == pytest.approx(mean, abs=0.05 * deviation)
        assert scale.std().item() == pytest.approx(deviation, rel=0.05)
        assert init != "signs" or (scale.abs() == 1).all()


def test_from_linears():
    linears = [nn.Linear(4, 5, dtype=torch.float64).eval() for _ in range(3)]
    for linear in linears:
        linear.bias.requires_grad_(False)
    layer, x = StackedLinearLayer.from_linears(iter(linears)), torch.randn(6, 1, 4).double()
    assert_close(layer(x), torch.cat([linear(x) for linear in linears], 1))
    assert (layer.training, layer.weight.requires_grad, layer.bias.requires_grad) == (0, 1, 0)
    layer.weight.data.zero_()
    assert linears[0].weight.all()


@pytest.mark.parametrize(
    ("linears", "error", "message"),
    [
        ([], ValueError, "at least one"),
        ([nn.Linear(4, 5), nn.Linear(4, 6)], ValueError, "'out_features': 6"),
        ([nn.Linear(4, 5), nn.Linear(4, 5, bias=False)], ValueError, "'bias': False"),
        ([nn.Linear(4, 5), nn.ReLU()], TypeError, "ReLU"),
        ([nn.LazyLinear(5)], ValueError, "call it once"),
    ],
)
def test_from_linears_errors(linears, error, message):
    with pytest.raises(error, match=message):
        StackedLinearLayer.from_linears(linears)


@pytest.mark.parametrize("bias", [True, False])
def test_from_linear_keeps_the_function_with_ones(device, bias):
    linear = nn.Linear(4, 5, bias, device, torch.float64).eval().requires_grad_(False)
    layer, x = BatchLinear.from_linear(linear, 3, init="ones"), torch.randn(7, 4).to(linear.weight)
    assert_close(layer(x), linear(x))
    assert (layer.training, layer.weight.requires_grad, layer.r_group.requires_grad) == (0, 0, 1)
    assert layer.weight.data_ptr() != linear.weight.data_ptr()


def test_weight_is_the_childs():
    layer, weight = BatchLinear(4, 5, 3), nn.Parameter(torch.randn(5, 4))
    layer.weight = weight
    assert layer.weight is layer.linear.weight is weight
    assert list(layer.state_dict()) == ["r_group", "s_group", "bias", "linear.weight"]


@layers
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_copies(cls, arguments, x_shape, clone):
    layer, x = cls(*arguments), torch.randn(x_shape)
    twin, expected = clone(layer), layer(x)
    layer.weight.data.zero_()
    assert torch.equal(twin(x), expected)
    assert twin._forward_pre_hooks == layer._forward_pre_hooks


@layers
def test_skip_init_and_the_meta_device(cls, arguments, x_shape):
    assert nn.utils.skip_init(cls, *arguments).weight.is_cpu
    layer = cls(*arguments, device="meta")
    y = layer(torch.empty(x_shape, device="meta"))
    y.sum().backward()
    assert (y.shape, layer.weight.grad.is_meta) == ((*x_shape[:-1], 5), True)


@layers
def test_inference_mode(backend, cls, arguments, x_shape):
    layer, x = cls(*arguments, device=backend.device), backend.randn(x_shape)
    with torch.inference_mode():
        y = layer(x.clone())
    assert torch.equal(y, layer(x))


@layers
def test_changing_a_saved_input_in_place_is_caught(backend, cls, arguments, x_shape):
    x = backend.randn(x_shape)
    y = cls(*arguments, device=backend.device)(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


def test_a_parametrized_stacked_weight_is_read_once():
    class Doubled(nn.Module):
        calls = 0

        def forward(self, weight):
            self.calls += 1
            return 2 * weight

    layer, doubled, x = StackedLinearLayer(3, 4, 5), Doubled(), torch.randn(6, 3, 4)
    expected = stacked_loop(x, 2 * layer.weight, layer.bias)
    parametrize.register_parametrization(layer, "weight", doubled)
    doubled.calls = 0
    assert_close(layer(x), expected)
    assert doubled.calls == 1


def test_a_pruned_stacked_weight():
    layer, x = (
        prune.l1_unstructured(StackedLinearLayer(3, 4, 5), "weight", 0.5),
        torch.randn(6, 3, 4),
    )
    layer(x).sum().backward()
    assert torch.equal(layer.weight_orig.grad.bool(), layer.weight_mask.bool())


def _replace_forward(layer):
    layer.linear.forward = lambda x: 2 * x @ layer.linear.weight.T


def _replace_child(layer):
    layer.linear = nn.Sequential(layer.linear, nn.Tanh())


CHILD_CHANGES = {
    "hook": lambda layer: layer.linear.register_forward_hook(lambda _, __, y: 2 * y),
    "pre-hook": lambda layer: layer.linear.register_forward_pre_hook(lambda _, x: x[0] + 1),
    "pruning": lambda layer: prune.l1_unstructured(layer.linear, "weight", 0.5),
    "parametrization": lambda layer: parametrizations.orthogonal(layer.linear),
    "forward": _replace_forward,
    "replacement": _replace_child,
    "child with a bias": lambda layer: setattr(layer, "linear", nn.Linear(4, 5)),
    "quantization": lambda layer: torch.ao.quantization.quantize_dynamic(layer, inplace=True),
}


@pytest.mark.filterwarnings("ignore:.*quantiz")
@pytest.mark.parametrize("change", CHILD_CHANGES)
def test_changes_to_the_child_take_effect(change):
    layer, x, member = BatchLinear(4, 5, 3), torch.randn(7, 4), [0, 0, 1, 1, 2, 2, 0]
    before = layer(x)
    CHILD_CHANGES[change](layer)
    expected = layer.linear(x * layer.r_group[member]) * layer.s_group[member] + layer.bias[member]
    assert_close(layer(x), expected)
    assert not torch.allclose(before, expected)


def test_backward_and_global_hooks_see_the_child():
    layer, x, seen = BatchLinear(4, 5, 3), torch.randn(6, 4), []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        layer(x)
    with layer.linear.register_full_backward_hook(lambda module, *_: seen.append(module)):
        layer(x).sum().backward()
    assert seen == [layer.linear, layer, layer.linear]


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("padded", [False, True])
def test_the_fused_transformer_path_never_skips_forward(padded):
    block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    block.linear1, block.linear2 = BatchLinear(8, 16, 2), BatchLinear(16, 8, 2)
    encoder, x = pickle.loads(pickle.dumps(nn.TransformerEncoder(block, 2))), torch.randn(4, 5, 8)
    mask = torch.arange(5) >= torch.tensor([[5], [2], [3], [4]] if padded else [[5]] * 4)
    options = {"src_key_padding_mask": mask} if padded else {}
    expected = encoder(x, **options)
    with torch.no_grad():
        assert_close(encoder.eval()(x, **options)[~mask], expected[~mask])


def test_rank_one_saves_no_more_batch_sized_tensors_than_linear(backend):
    if backend.name not in ("cpu", "triton"):
        pytest.skip("only the kernels promise this")
    layer, x, saved = BatchLinear(8, 8, 2, device=backend.device), backend.randn(64, 8), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = layer(x.requires_grad_())
    first, *others = [t.data_ptr() for t in saved if t.numel() >= x.numel()]
    assert first == x.data_ptr()
    assert len(others) == (backend.name == "triton")  # Around cuBLAS, it keeps the product too.
    assert_close(y, _formula(layer, x))


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: StackedLinearLayer(0, 4, 5), ValueError, "n_stacks must be at least 1, got 0"),
        (lambda: StackedLinearLayer(3, -1, 5), ValueError, "in_features.*got -1"),
        (lambda: StackedLinearLayer(3, 4, 5.0), TypeError, "out_features.*got 5.0"),
        (lambda: BatchLinear(4, 5, 0), ValueError, "num_estimators.*got 0"),
        (lambda: BatchLinear(4, 5, True), TypeError, "num_estimators.*got True"),
        (lambda: BatchLinear(4, 5, 3, init="sign"), ValueError, "got 'sign'"),
        (lambda: BatchLinear(4, 5, 3, init=-0.1), ValueError, "got -0.1"),
        (lambda: BatchLinear(4, 5, 3, init=math.nan), ValueError, "got nan"),
        (lambda: BatchLinear(4, 5, 3, member_dim=1), ValueError, "got 1"),
    ],
)
def test_bad_arguments(build, error, message):
    with pytest.raises(error, match=message):
        build()


@pytest.mark.parametrize("name", ["weight", "bias"])
def test_from_linears_refuses_a_frozen_layer_beside_a_trainable_one(name):
    linears = [nn.Linear(4, 5) for _ in range(3)]
    getattr(linears[1], name).requires_grad_(False)
    with pytest.raises(ValueError, match=rf"the {name} to be frozen in all .* at \[1\].*freeze"):
        StackedLinearLayer.from_linears(linears)
