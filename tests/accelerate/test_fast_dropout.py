"""The masks of `fast_dropout` repeat, and cannot be told from independent coin flips."""

import copy
import itertools
import math
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import linstack
from linstack import accelerate
from tests.accelerate.test_sequences import MODELS
from tests.fusing.test_chains import PRODUCTS, input_for, mlp
from tests.support import chains_behind, threads

# A sound generator puts fewer than one in a hundred million scores beyond this many deviations.
_BOUND = 6


def _dropouts_in_the_kernel(y):
    """Torch's own masks would pass for the kernel's in every statistic."""
    return sum(chain.count("seeded dropout") for chain in chains_behind(y))


def _masks(p, shape, layers=1):
    """A function that draws which values survive so many dropouts, behind a layer with members."""
    members, width = shape[-2:]
    ones = linstack.StackedLinearLayer(members, 1, width, bias=False)
    nn.init.ones_(ones.weight)
    model = nn.Sequential(ones, *(nn.Dropout(p) for _ in range(layers)))
    accelerate(model, fast_dropout=True)

    def draw():
        y = model(torch.ones(*shape[:-1], 1))
        assert _dropouts_in_the_kernel(y) == layers
        return y != 0

    return draw


def _standardised(kept, p):
    return (kept.double() - (1 - p)) / math.sqrt(p * (1 - p))


def _score(values, dims=None):
    """Sums over `dims` in standard deviations, if the values are uncorrelated and standardised."""
    total = values.sum(dims)
    return total / math.sqrt(values.numel() / total.numel())


def _assert_look_normal(scores):
    assert scores.abs().max() < _BOUND
    assert abs(_score((scores.square() - 1) / math.sqrt(2))) < _BOUND


@pytest.mark.parametrize("p", [0.01, 0.1, 0.5, 0.9])
def test_the_rate_is_right_for_every_row_member_and_feature(p):
    values = _standardised(_masks(p, (512, 32, 256))(), p)
    assert abs(_score(values)) < _BOUND
    for dims in itertools.combinations(range(3), 2):
        _assert_look_normal(_score(values, dims))


@pytest.mark.parametrize("p", [0.1, 0.5])
@pytest.mark.parametrize("dim", [0, 1, 2], ids=["rows", "members", "features"])
def test_no_two_slices_are_correlated(p, dim):
    slices = _standardised(_masks(p, (128, 64, 256))(), p).movedim(dim, 0).flatten(1)
    scores = slices @ slices.T / math.sqrt(slices.shape[1])
    _assert_look_normal(scores[tuple(torch.triu_indices(*scores.shape, 1))])


def test_runs_of_ten_values_are_uniform():
    kept = _masks(0.5, (400, 10, 1000))()
    for dim in range(3):
        words = (kept.movedim(dim, -1).reshape(-1, 10) * 2 ** torch.arange(10)).sum(1)
        expected = len(words) / 1024
        _assert_look_normal((words.bincount(minlength=1024) - expected) / math.sqrt(expected))


def test_calls_and_neighbouring_seeds_are_independent():
    draw, masks = _masks(0.5, (16, 4, 256)), []
    for seed in range(40):
        torch.manual_seed(seed)
        masks += [draw(), draw()]
    values = _standardised(torch.stack(masks).flatten(1), 0.5)
    scores = values @ values.T / math.sqrt(values.shape[1])
    _assert_look_normal(scores[tuple(torch.triu_indices(*scores.shape, 1))])


# Twelve need a second chain, which takes only the contiguous result of a single member.
@pytest.mark.parametrize(("layers", "members"), [(2, 16), (3, 16), (8, 16), (12, 1)])
def test_layers_are_independent(layers, members):
    kept = _masks(0.2, (4096 // members, members, 256), layers)()
    assert abs(_score(_standardised(kept, 1 - 0.8**layers))) < _BOUND


def test_survivors_are_scaled_as_in_torch():
    x = torch.randn(50, 33, requires_grad=True)
    y = accelerate(nn.Sequential(nn.Dropout(0.3)), fast_dropout=True)(x)
    assert _dropouts_in_the_kernel(y) == 1
    assert 0.2 < (y == 0).float().mean() < 0.4
    assert_close(y[y != 0], x[y != 0] / 0.7)


def test_masks_depend_on_the_seed_alone(cpu_tile):
    draw = _masks(0.3, (301, 5, 77))
    masks = []
    for count, seed in ((1, 0), (2, 0), (7, 0), (2, 1)):
        with threads(count):
            torch.manual_seed(seed)
            masks.append(draw())
    assert [torch.equal(masks[0], mask) for mask in masks[1:]] == [True, True, False]


def _step(model, x, **options):
    torch.manual_seed(1)
    y = model(x)
    return y, *torch.autograd.grad(y.sin().sum(), x, **options)


def _fast(kind="stacked", widths=(5, 37, 20, 2)):
    model = mlp(kind, 3, widths, ["dropout", "norm", "tanh"])
    return accelerate(model, fast_dropout=True), input_for(kind, 70, 3, 5).requires_grad_()


@pytest.mark.parametrize("kind", PRODUCTS)
@pytest.mark.parametrize("count", [1, 3])
def test_both_passes_draw_the_masks_of_the_definition(cpu_tile, kind, count):
    """A gradient that is to be differentiated comes from the chain's definition in plain torch."""
    model, x = _fast(kind)
    with threads(count):
        ours, defined = _step(model, x), _step(model, x, create_graph=True)
    assert "seeded dropout" in chains_behind(ours[0])[0]
    assert_close(ours, defined, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_repeats_the_masks(use_reentrant):
    model, x = _fast()
    expected = _step(model, x)
    torch.manual_seed(1)
    y = checkpoint(model, x, use_reentrant=use_reentrant)
    torch.rand(5)
    y.sin().sum().backward()
    assert_close((y, x.grad), expected, atol=0, rtol=0)


def _idle(*_):
    return None


SPLITS = {
    **{f"hook on {at}": lambda m, at=at: m[at].register_forward_hook(_idle) for at in range(5)},
    "global hook": lambda m: nn.modules.module.register_module_forward_hook(_idle),
    "flop counter": lambda m: FlopCounterMode(display=False),
}


@pytest.mark.parametrize("split", SPLITS.values(), ids=SPLITS)
@pytest.mark.parametrize("kind", PRODUCTS)
def test_the_masks_are_the_same_wherever_a_run_is_split(kind, split):
    model, x = _fast(kind)
    expected = _step(model, x)
    assert _dropouts_in_the_kernel(expected[0])
    torch.manual_seed(1)
    y = checkpoint(model, x, use_reentrant=True)
    with split(model):
        y.sin().sum().backward()
        torch.manual_seed(1)
        assert_close(model(x), y, atol=1e-4, rtol=1e-4)
    assert_close((y, x.grad), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["tabm", "wrapper", "sequences", "one row"])
def test_the_masks_of_other_containers_under_a_mode(name):
    build, x_shape = MODELS[name]
    model, x = accelerate(build(), fast_dropout=True), torch.randn(x_shape, requires_grad=True)
    expected = _step(model, x)
    assert _dropouts_in_the_kernel(expected[0])
    with _Idle():
        assert_close(_step(model, x), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.usefixtures("at_any_cost")
def test_the_masks_of_an_ensemble_under_a_mode():
    model = linstack.Ensemble([MODELS["plain"][0]() for _ in range(3)])
    x = torch.randn(9, 4, requires_grad=True)
    expected = _step(model, x)
    assert _dropouts_in_the_kernel(expected[0])
    with _Idle():
        assert_close(_step(model, x), expected, atol=1e-4, rtol=1e-4)


class _Idle(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


def test_a_dropout_alone_works_in_place_and_keeps_the_layout():
    model = accelerate(nn.Sequential(nn.Dropout(inplace=True)), fast_dropout=True)
    x = torch.ones(4, 5, 6).transpose(0, 1)
    torch.manual_seed(1)
    assert model(x) is x
    model[0].inplace = False
    for ones in (torch.ones(5, 4, 6), torch.ones_like(x)):
        torch.manual_seed(1)
        assert_close(model(ones), x)
        assert model(ones).stride() == ones.stride()


def test_fast_models_can_be_stacked_and_come_apart_as_plain_ones():
    models = [nn.Sequential(nn.Linear(4, 5), nn.Dropout()) for _ in range(2)]
    stacked = linstack.stack([accelerate(model, fast_dropout=True) for model in models])
    assert _dropouts_in_the_kernel(stacked(torch.ones(3, 1, 4))) == 1
    assert type(linstack.unstack(stacked)[0][1]) is nn.Dropout
    assert b"linstack._" not in pickle.dumps(stacked)
    assert (linstack.Ensemble(models)(torch.ones(30, 4)) == 0).any()


def test_without_gradients_and_in_copies_the_masks_are_the_same():
    model, x = _fast()
    expected = _step(model, x)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_close(_step(twin, x), expected, atol=0, rtol=0)
    torch.manual_seed(1)
    with torch.inference_mode():
        assert_close(model(x), expected[0])


def test_the_last_call_of_accelerate_decides():
    model, x = _fast()
    with linstack.use_backend("aten"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with_torchs_masks = _step(model, x)
    assert not torch.allclose(_step(model, x)[0], with_torchs_masks[0], atol=0.01)
    assert_close(_step(accelerate(model), x), with_torchs_masks, atol=1e-4, rtol=1e-4)
    with pytest.raises(TypeError, match="got 'yes'"):
        accelerate(model, fast_dropout="yes")


@pytest.mark.slow
@pytest.mark.parametrize("fast_dropout", [False, True])
@pytest.mark.parametrize("backend_name", ["aot_eager", "inductor"])
def test_compiled_each_call_has_new_masks_and_backward_uses_them(fast_dropout, backend_name):
    torch.compiler.reset()
    model = nn.Sequential(nn.Dropout(0.5), nn.LeakyReLU(1), nn.Dropout(0.5))
    accelerate(model, fast_dropout=fast_dropout)
    compiled = torch.compile(lambda x: (model(x), model(x)), fullgraph=True, backend=backend_name)
    x = torch.ones(64, 256, requires_grad=True)
    ys = [*compiled(x), *compiled(x)]
    for y in ys:
        assert abs(_score(_standardised(y != 0, 0.75))) < _BOUND
    assert not any(torch.equal(*pair) for pair in itertools.combinations(ys, 2))
    assert_close(torch.autograd.grad(ys[1].sum(), x)[0], ys[1])


def test_narrow_rows_get_torchs_masks():
    plain, x = nn.Sequential(nn.Linear(5, 3), nn.Dropout()), torch.ones(99, 5, requires_grad=True)
    assert_close(_step(accelerate(copy.deepcopy(plain), fast_dropout=True), x), _step(plain, x))
