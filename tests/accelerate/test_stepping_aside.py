"""Where `accelerate` leaves the work to torch, and what it remembers between calls."""

import copy
import itertools
import signal
from unittest import mock

import numpy as np
import pytest
import tabm
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import linstack
from benchmarks import random_models, worst_cases
from linstack import accelerate
from linstack._accelerate import readers
from tests.support import chains_behind, ran_on_a_kernel


def _mlp(*widths, after=nn.ReLU):
    pairs = itertools.pairwise(widths)
    return nn.Sequential(*[m for i, o in pairs for m in (nn.Linear(i, o), after())][:-1])


CASES = {
    "a critic": (lambda: _mlp(23, 256, 256, 1), (256, 23), True),
    "few layers on few rows": (lambda: _mlp(8, 16, 1), (4, 8), False),
    "narrow rows": (lambda: _mlp(2, 2, 2), (100_000, 2), False),
    "rows of one value": (lambda: nn.Sequential(nn.ReLU(), nn.Tanh()), (100_000, 1), False),
    "a costly activation": (lambda: nn.Sequential(nn.ReLU(), nn.Mish()), (1000, 128), True),
    "members": (lambda: linstack.stack([_mlp(8, 16, 1), _mlp(8, 16, 1)]), (1, 2, 8), True),
}


@pytest.mark.by_cost
@pytest.mark.parametrize(("build", "shape", "is_fused"), CASES.values(), ids=CASES)
def test_it_fuses_where_that_pays_and_explain_agrees(build, shape, is_fused):
    plain, x = build(), torch.randn(shape, requires_grad=True)
    model = accelerate(copy.deepcopy(plain))
    assert bool(chains_behind(model(x))) == is_fused
    assert_close(model(x), plain(x), atol=1e-5, rtol=1e-4)
    for entry in linstack.explain(model, x):
        assert entry.backend == "cpu" if is_fused else "as fast at this size" in entry.reason
    with linstack.use_backend("cpu"):
        assert chains_behind(model(x))


@pytest.mark.by_cost
@pytest.mark.parametrize("seed", range(60))
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:linstack found nothing")
def test_random_models_keep_their_seeded_run(seed):
    model, x, text, _ = random_models.draw(seed)
    worst_cases.check(text, accelerate(copy.deepcopy(model)), model, x)


@pytest.mark.by_cost
def test_a_hook_runs_where_nothing_is_fused():
    model, seen = accelerate(_mlp(4, 4, 4).append(nn.Sigmoid())), []
    for module in model:
        module.register_forward_hook(lambda module, *_: seen.append(module))
    model(torch.ones(1, 4))
    assert seen == list(model)


def test_a_hook_may_change_a_later_layer():
    def replace(*_):
        model[2].weight = nn.Parameter(torch.zeros(4, 4))

    model, x = accelerate(_mlp(4, 4, 4, 4)), torch.randn(3, 4)
    model(x)
    model[1].register_forward_hook(replace)
    assert_close(model(x), model[3:](model[2].bias.expand(3, 4)))


@pytest.mark.parametrize("depth", [20, 40])
def test_a_repeated_call_reads_no_module(depth):
    model, x = accelerate(_mlp(*[4] * depth)), torch.ones(1, 4)
    model(x)
    with mock.patch.object(readers, "read", side_effect=AssertionError):
        assert len(chains_behind(copy.deepcopy(model)(x))) == depth // 20


@pytest.mark.parametrize("kind", [float, np.float32, np.array, torch.tensor])
def test_a_setting_of_any_type_holds_from_the_next_call_on(kind):
    model, x = accelerate(_mlp(4, 4, 4, after=nn.LeakyReLU)), torch.randn(9, 4)
    for slope in (0.5, 2.0):
        model[1].negative_slope = kind(slope)
        assert_close(model(x), model[2](nn.functional.leaky_relu(model[0](x), slope)))


def test_tied_weights_and_then_untied_ones():
    model, x = accelerate(_mlp(4, 4, 4)), torch.randn(9, 4)
    own = model[2].weight
    for weight in (model[0].weight, own, model[0].weight):
        model[2].weight = weight
        assert_close(model(x), model[2](model[0](x).relu()))


def test_a_parameter_whose_data_is_replaced():
    model, x = accelerate(_mlp(4, 4, 4)), torch.randn(9, 4)
    model(x)
    model[2].weight.data, model[2].bias.data = torch.randn(7, 4), torch.randn(7)
    assert_close(model(x), model[2](model[0](x).relu()))
    model[2].double()
    with pytest.raises(RuntimeError, match="same dtype"):
        model(x)


def _with_penalty(model, x, run=lambda model, x: model(x)):
    y = run(model, x := x.detach().requires_grad_())
    (slopes,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    loss = y.square().sum() + slopes.square().sum()
    return y, *torch.autograd.grad(loss, list(model.parameters()))


@pytest.mark.parametrize(
    "build",
    [
        lambda: _mlp(4, 9, 1, after=nn.Tanh),
        lambda: tabm.TabM.make(n_num_features=4, d_out=1, d_block=8, k=2, dropout=0.0),
    ],
)
def test_after_a_gradient_penalty_it_leaves_such_calls_to_torch(build):
    plain, x = build(), torch.randn(5, 4)
    model, twin = (accelerate(copy.deepcopy(plain)) for _ in range(2))
    steps = [_with_penalty(model, x) for _ in range(3)]
    assert_close(steps, [_with_penalty(plain, x)] * 3, atol=1e-5, rtol=1e-4)
    assert [ran_on_a_kernel(step[0]) for step in steps[::2]] == [True, False]
    assert chains_behind(model(x))
    leaf = x.clone().requires_grad_()
    assert chains_behind(twin(leaf))
    assert any("differentiated again" in str(e.reason) for e in linstack.explain(model, leaf))


def test_a_checkpoint_repeats_its_first_pass_after_a_penalty():
    plain, x = _mlp(4, 9, 1, after=nn.Tanh), torch.randn(5, 4, requires_grad=True)
    model = accelerate(copy.deepcopy(plain))
    y = checkpoint(model, x, use_reentrant=False)
    _with_penalty(model, x)
    assert_close(*(torch.autograd.grad(each.sum(), x) for each in (y, plain(x))))


@pytest.mark.parametrize("wanted", [[], [0], [3], [1, 2], [0, 1, 2, 3]], ids=str)
def test_only_the_gradients_that_are_asked_for(kernel_calls, wanted):
    plain, x = _mlp(4, 9, 2), torch.randn(5, 4, requires_grad=True)
    found = []
    for model in (accelerate(copy.deepcopy(plain)), plain):
        parameters = list(model.parameters())
        found.append(torch.autograd.grad(model(x).sum(), [x, *(parameters[at] for at in wanted)]))
    assert_close(*found)
    computed = [gradient for gradient in kernel_calls[-1].last_argument if gradient is not None]
    assert len(computed) == (4 if 3 in wanted else len(wanted))


@pytest.mark.slow
def test_a_signal_ends_a_long_run():
    """The kernel writes y as it goes, so rows that it has not reached show that it stopped."""
    model, x = accelerate(_mlp(*[256] * 24)), torch.ones(1, 256).expand(1_000_000, 256)
    results = []

    def interrupt(number, frame):
        results.append(frame.f_locals["y"])
        raise KeyboardInterrupt

    previous = signal.signal(signal.SIGALRM, interrupt)
    try:
        with torch.no_grad():
            expected = model(x[:1])
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            with pytest.raises(KeyboardInterrupt):
                model(x)
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert_close(results[0][:1], expected)
    assert not results[0][-1].any()


@pytest.mark.by_cost
@pytest.mark.parametrize("leading", [(), (3,)])
def test_another_number_of_rows_is_not_read_again(leading):
    plain = nn.Sequential(*_mlp(5, 20, 20, 20, 2, after=nn.Dropout))
    model, fused = accelerate(copy.deepcopy(plain)), []
    model(torch.ones(*leading, 1, 5))
    for rows in (2, 37, 50_000, 3):
        x, found = torch.randn(*leading, rows, 5, requires_grad=True), []
        for each in (model, plain):
            torch.manual_seed(0)
            with mock.patch.object(readers, "read", side_effect=AssertionError):
                y = each(x)
            found.append((y, *torch.autograd.grad(y.mean(), [x, *each.parameters()])))
        assert_close(*found, atol=1e-4, rtol=1e-4)
        fused.append(bool(chains_behind(found[0][0])))
    assert fused == [True, True, False, True]
