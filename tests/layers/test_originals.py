"""Parity with the installed layers that ours replace."""

import pytest
import torch
from torch import nn, tensor
from torch.testing import assert_close

from benchmarks.peers import original_batch_linear, original_stacked
from linstack import BatchLinear, StackedLinearLayer

KINDS = {
    "stacked": (StackedLinearLayer, original_stacked, (3, 20, 30), (12, 3, 20)),
    "batch": (BatchLinear, original_batch_linear, (20, 30, 4), (11, 20)),
}
kinds = pytest.mark.parametrize("kind", KINDS)


def _seeded(build):
    """What `build` returns from a fixed seed, and the random number that follows."""
    torch.manual_seed(7)
    return build(), torch.rand(1)


def _pair(kind, **options):
    ours, original, arguments, _ = KINDS[kind]
    return [_seeded(lambda c=cls: c(*arguments, **options))[0] for cls in (ours, original())]


def _assert_identical(ours, theirs):
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


@kinds
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("dtype", [None, torch.float64, torch.bfloat16, torch.complex64])
def test_same_seed_same_state(device, kind, bias, dtype):
    ours, theirs = _pair(kind, bias=bias, device=device, dtype=dtype)
    _assert_identical(ours, theirs)
    assert repr(ours) == repr(theirs)
    assert (ours.bias is None) == (not bias)
    assert _seeded(ours.reset_parameters) == _seeded(theirs.reset_parameters)
    _assert_identical(ours, theirs)


def test_from_linear_without_its_weights_draws_what_the_original_draws():
    linear = nn.Linear(20, 30)
    ours, after_ours = _seeded(lambda: BatchLinear.from_linear(linear, 3, keep_weights=False))
    theirs, after_theirs = _seeded(lambda: original_batch_linear().from_linear(linear, 3))
    _assert_identical(ours, theirs)
    assert after_ours == after_theirs


def _train(layer, x, optimizer, steps):
    torch.manual_seed(1)
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.dropout(layer(x).relu_(), 0.3).square().mean().backward()
        optimizer.step()


@pytest.mark.slow
@kinds
def test_a_seeded_training_run_with_dropout(backend, kind):
    layers, x = _pair(kind, device=backend.device), backend.randn(KINDS[kind][3])
    for layer in layers:
        _train(layer, x, torch.optim.SGD(layer.parameters(), 0.5, momentum=0.9), 20)
    assert_close(layers[0].state_dict(), layers[1].state_dict())


@kinds
@pytest.mark.parametrize("order", [1, -1])
def test_checkpoints_load_strictly_in_both_directions(kind, order, tmp_path):
    (source, target), x = _pair(kind)[::order], torch.randn(KINDS[kind][3])
    optimizers = [torch.optim.Adam(layer.parameters(), 0.01) for layer in (source, target)]
    _train(source, x, optimizers[0], 3)
    torch.save([source.state_dict(), optimizers[0].state_dict()], tmp_path / "checkpoint")
    model_state, optimizer_state = torch.load(tmp_path / "checkpoint")
    target.load_state_dict(model_state, strict=True)
    optimizers[1].load_state_dict(optimizer_state)
    for layer, optimizer in zip((source, target), optimizers, strict=True):
        _train(layer, x, optimizer, 3)
    assert_close(target.state_dict(), source.state_dict())


@pytest.mark.parametrize(
    ("x_shape", "subsets"),
    [
        ((3, 20), ()),
        ((6, 3, 20), ()),
        ((7, 2, 3, 20), ()),
        ((6, 3, 20), (tensor([4, 4, -1]),)),
        ((6, 2, 20), (None, tensor([2, 0]))),
        ((2, 2, 20), (tensor([9, 1]), tensor([[2, 0], [1, 1]]))),
    ],
)
@pytest.mark.parametrize("bias", [True, False])
def test_stacked_values_and_strides(backend, x_shape, subsets, bias):
    x = backend.randn(x_shape)
    ours, theirs = (layer(x, *subsets) for layer in _pair("stacked", bias=bias, device=x.device))
    assert_close(ours, theirs, check_stride=True)


@pytest.mark.parametrize("rows", [4, 5, 7, 8, 11, 64])
def test_batch_linear_values(backend, rows):
    x = backend.randn(rows, 20)
    ours, theirs = (layer(inputs=x) for layer in _pair("batch", device=x.device))
    assert_close(ours, theirs, check_stride=True)


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.bool, torch.float16])
def test_batch_linear_promotes_its_input(dtype):
    x = torch.randint(2, (8, 20)).to(dtype)
    assert_close(*(layer(x) for layer in _pair("batch")))
