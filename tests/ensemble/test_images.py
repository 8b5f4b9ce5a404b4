"""An `Ensemble` of convolutions is the loop, whatever the shapes and the number of threads."""

import copy
import random

import pytest
import torch
from hypothesis import settings
from torch import nn
from torch.testing import assert_close

from linstack import Ensemble
from tests.ensembles import vectorised, ways
from tests.support import threads

pytestmark = pytest.mark.usefixtures("at_any_cost")


def _assert_is_the_loop(models, x, thread_count):
    """Against float64, where torch's convolutions take other code."""
    exact, wide = copy.deepcopy(nn.ModuleList(models)).double(), x.double().requires_grad_()
    expected = torch.stack([model(wide) for model in exact])
    dy, ensemble = torch.randn(expected.shape), Ensemble(models)
    expected.backward(dy.double())
    with threads(thread_count), ways() as said:
        y = ensemble(x.requires_grad_())
        y.backward(dy)
    assert said == ["vectorised"] or "shared" in said[0]
    pairs = [(y, expected), (x.grad, wide.grad)]
    for own, wanted in zip(ensemble.parameters(), exact.parameters(), strict=True):
        pairs += [(own.grad, wanted.grad)] if own.requires_grad else []
    for position, (found, wanted) in enumerate(pairs):
        assert (found - wanted).norm() <= 1e-3 * wanted.norm() + 2e-3, f"result {position}"


@pytest.mark.parametrize("thread_count", [1, 2])
@pytest.mark.parametrize(
    ("build", "x_shape"),
    [
        (lambda: [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.SiLU()], (1, 3, 8, 8)),
        (lambda: [nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Conv2d(4, 5, 1)], (1, 3, 8, 8)),
        (lambda: [nn.Conv2d(4, 6, 3, padding=1), nn.Conv2d(6, 1, 1, 2, 1, 2)], (2, 4, 5, 1)),
        (lambda: [nn.Conv2d(2, 3, 3, padding=1), nn.Conv2d(3, 3, 1, 2)], (17, 2, 18, 6)),
    ],
    ids=["norm on one image", "1x1 on one image", "strided 1x1 on one column", "strided 1x1"],
)
def test_shapes_on_which_torch_is_wrong_with_the_channels_last(build, x_shape, thread_count):
    models = [nn.Sequential(*build()) for _ in range(3)]
    _assert_is_the_loop(models, torch.randn(x_shape), thread_count)


def _drawn_layers(draw, channels):
    """The class and arguments of each. There is no kink at which rounding could decide a slope."""
    layers = []
    for _ in range(draw([1, 2, 3])):
        groups = draw([count for count in (1, 1, 2, channels) if channels % count == 0])
        inputs, channels = channels, min(groups * draw([1, 2, 3, 6, 16]), groups * (64 // groups))
        size, stride = draw([1, 1, 2, 3, (1, 3), (3, 1)]), draw([1, 1, 2, 3, (1, 2)])
        geometry = size, stride, draw([0, 1, 2]), draw([1, 1, 2]), groups
        layers.append((nn.Conv2d, inputs, channels, *geometry, draw([True, False])))
        followers = [
            (nn.Identity,),
            *[(nn.BatchNorm2d, channels, 0.1)] * 2,
            (nn.GroupNorm, groups, channels, 0.1),
            (nn.InstanceNorm2d, channels, 0.1),
            (nn.AvgPool2d, 2, 1, 1),
            (nn.AdaptiveAvgPool2d, draw([1, 2])),
            (nn.ConvTranspose2d, channels, channels, draw([1, 2]), draw([1, 2])),
            (nn.Upsample, None, 2),
        ]
        layers += [draw(followers), draw([(nn.Identity,), (nn.SiLU,)])]
    return layers


@pytest.mark.parametrize("thread_count", [1, 2, 3])
def test_drawn_networks(thread_count):
    draw, checked = random.Random(thread_count).choice, 0
    while checked < 2 * settings().max_examples:
        sizes = [1, 2, 3, 5, 8, 17]
        x = torch.randn(draw([1, 1, 2, 3, 17]), draw([1, 2, 3, 8]), draw(sizes), draw(sizes))
        layers, is_training = _drawn_layers(draw, x.shape[1]), draw([True, True, False])
        models = [
            nn.Sequential(*(cls(*arguments) for cls, *arguments in layers)).train(is_training)
            for _ in range(draw([1, 2, 3, 5]))
        ]
        if len(layers) > 3 and draw([True, False, False]):
            for model in models:
                model[3] = models[0][3].requires_grad_(False)
        try:
            copy.deepcopy(models[0]).double()(x.double())
        except (RuntimeError, ValueError):  # The image has become too small for a layer.
            continue
        _assert_is_the_loop(models, x, thread_count)
        checked += 1


def test_a_shared_and_a_transposed_convolution_under_autocast():
    shared, x = nn.Conv2d(3, 3, 1), torch.randn(2, 2, 5, 5)
    models = [
        nn.Sequential(nn.Conv2d(2, 3, 3), shared, nn.ConvTranspose2d(3, 2, 2)) for _ in range(2)
    ]
    with torch.autocast("cpu"), vectorised():
        expected = torch.stack([model(x) for model in models])
        assert_close(Ensemble(models)(x), expected, atol=0.02, rtol=0.02)


def test_a_group_norm_keeps_its_digits_beside_a_large_mean():
    models = [nn.Sequential(nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4)) for _ in range(2)]
    for model in models:
        nn.init.constant_(model[0].bias, 300)
    x = torch.randn(3, 2, 60, 60)
    with vectorised():
        y = Ensemble(models)(x)
    expected = torch.stack([model.double()(x.double()) for model in models])
    assert_close(y, expected.float(), atol=1e-3, rtol=0)
