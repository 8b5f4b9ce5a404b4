"""A dropout by itself gives torch's result and torch's next random numbers, to the last bit."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import linstack
from benchmarks.extensions import on_extension
from linstack import accelerate
from linstack._accelerate import torch_layers
from linstack._backends import cpu, masks
from linstack._op.masks import bytes_for
from tests.support import chains_behind, plans_behind, threads

LARGE = 1 << 17  # From this size on, the backward pass keeps only the bits.


def _outcome(module, x, skipped=0, seed=0):
    torch.manual_seed(seed)
    torch.rand(skipped)
    leaf = x.detach().requires_grad_()
    y = module(leaf.clone() if getattr(module, "inplace", False) else leaf)
    state = torch.get_rng_state()
    dy = torch.arange(y.numel()).view(y.shape).sin().to(y.dtype)
    return y, y.stride(), state, *torch.autograd.grad(y, leaf, dy)


def _assert_as_in_torch(x, p=0.3, inplace=False, **options):
    plain = nn.Dropout(p, inplace)
    ours = _outcome(accelerate(copy.deepcopy(plain)), x, **options)
    assert_close(ours, _outcome(plain, x, **options), rtol=0, atol=0, equal_nan=True)
    return ours[0]


@pytest.fixture
def _never_torchs_own(request, monkeypatch):
    """Torch's own draw would pass every comparison, so an accelerated dropout may not use it."""
    for name in {"cpu_tile", "cpu_backend"} & {*request.fixturenames}:
        request.getfixturevalue(name)
    assert masks.obstacle(cpu.EXTENSION) is None
    monkeypatch.delattr(masks, "packed")
    obstacle = torch_layers._obstacle_to_dropout
    monkeypatch.setattr(
        torch_layers, "_obstacle_to_dropout", lambda x: obstacle(x) and pytest.fail(obstacle(x))
    )


on_the_kernel = pytest.mark.usefixtures("_never_torchs_own")


def test_the_kernel_draws_for_this_torch(cpu_tile, monkeypatch):
    assert masks.obstacle(cpu.EXTENSION) is None
    monkeypatch.delattr(masks, "packed")
    (entry,) = linstack.explain(accelerate(nn.Dropout()), torch.ones(9))
    assert (entry.backend, entry.reason) == ("cpu", None)


@on_the_kernel
@given(
    st.integers(1, 3000) | st.sampled_from([312, 1248, 2496, 50_001, LARGE + 3]),
    st.integers(0, 1300) | st.sampled_from([623, 624, 625]),
    st.floats(0, 1, exclude_min=True, exclude_max=True),
    st.integers(1, 5),
)
def test_any_size_rate_and_position_of_the_generator(cpu_tile, count, skipped, p, thread_count):
    with threads(thread_count):
        _assert_as_in_torch(torch.randn(count), p, skipped=skipped, seed=count)


@on_the_kernel
@pytest.mark.parametrize("skipped", [0, 1])
def test_a_value_that_the_second_word_decides(cpu_tile, skipped):
    """A float64 from `rand` is made of the same bits as the number that a dropout compares."""
    torch.manual_seed(0)
    torch.rand(skipped)
    at, x = 1311, torch.ones(2000)
    number = torch.rand(at + 1, dtype=torch.float64)[at].item()
    for keep, stays in ((number, False), (number + 2**-53, True)):
        assert bool(_assert_as_in_torch(x, 1 - keep, skipped=skipped)[at]) == stays


LAYOUTS = {
    "contiguous": lambda x: x,
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "permuted": lambda x: x.permute(2, 0, 3, 1),
    "with gaps": lambda x: x[:, ::2, 1:],
    "at an offset": lambda x: x[1:],
    "expanded": lambda x: x[:, :1].expand_as(x),
    "one pixel": lambda x: x.view(len(x), 1, 1, -1).permute(0, 3, 1, 2),
    "one row": lambda x: x.view(-1, 1).T,
    "a scalar": lambda x: x.sum(),
}


@on_the_kernel
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("rows", [3, 1300])
def test_every_layout_and_dtype(cpu_backend, layout, dtype, rows):
    x = torch.randn(rows, 6, 5, 7, dtype=dtype)
    x[-1, :, -1, :3] = torch.tensor([torch.nan, torch.inf, -0.0])
    _assert_as_in_torch(layout(x))
    _assert_as_in_torch(layout(x), inplace=True)


@pytest.mark.parametrize(("count", "p"), [(0, 0.5), (5, 0.0), (5, 1.0), (5, 0), (5, 1)])
def test_where_nothing_is_drawn(count, p):
    _assert_as_in_torch(torch.ones(count), p)


@pytest.mark.parametrize("is_training", [True, False])
def test_a_bad_rate_gets_torchs_error(is_training):
    module = accelerate(nn.Dropout()).train(is_training)
    module.p = 1.5
    with pytest.raises(ValueError, match=r"got 1\.5"):
        module(torch.ones(3))


def test_a_large_one_keeps_a_bit_for_each_value(cpu_tile):
    saved, x = [], torch.randn(LARGE // 8, 8, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = accelerate(nn.Dropout())(x)
    assert len(plans_behind(y)) == 1
    assert [tensor.nbytes for tensor in saved] == [bytes_for(LARGE)]


def test_second_order_and_an_input_that_changes_afterwards():
    x, found = torch.randn(LARGE // 8, 8, requires_grad=True), []
    for module in (accelerate(nn.Dropout()), nn.Dropout()):
        torch.manual_seed(0)
        h = x.clone().T
        h += module(h).relu_()
        (slope,) = torch.autograd.grad(h.sin().sum(), x, create_graph=True)
        found.append((slope, *torch.autograd.grad(slope.square().sum(), x)))
    assert_close(*found)


@on_the_kernel
def test_other_threads_that_draw_get_other_numbers():
    """Were one draw lost or repeated, the generator would end in another state."""
    module, x, is_done = accelerate(nn.Dropout()), torch.ones(3000), threading.Event()

    def meanwhile():
        count = 0
        while not is_done.is_set():
            count += torch.rand(3).numel()
        return count

    def drop():
        return sum(2 * module(x).numel() for _ in range(400))

    torch.manual_seed(0)
    with ThreadPoolExecutor(4) as pool:
        others = [pool.submit(meanwhile) for _ in range(2)]
        try:
            words = sum(each.result() for each in [pool.submit(drop) for _ in range(2)])
        finally:
            is_done.set()
        words += sum(each.result() for each in others)
    found = torch.get_rng_state()
    torch.manual_seed(0)
    torch.rand(words)
    assert torch.equal(found, torch.get_rng_state())


@on_the_kernel
def test_a_waiting_normal_number_stays():
    found = []
    for module in (accelerate(nn.Dropout()), nn.Dropout()):
        torch.manual_seed(0)
        found.append((torch.randn(1), module(torch.ones(700)), torch.randn(1)))
    assert_close(*found, rtol=0, atol=0)


@pytest.mark.parametrize("change", ["layout", "numbers"])
def test_a_torch_that_differs_draws_by_itself(change):
    real, other = cpu.EXTENSION, copy.copy(cpu.EXTENSION)
    if change == "layout":
        other.check_generator = lambda address, seed: real.check_generator(address, seed + 1)
        del other.draw_mask
    else:
        other.draw_mask = lambda address, p, *rest: real.draw_mask(address, p / 2, *rest)
    plain, x = nn.Sequential(nn.Linear(9, 9), nn.Dropout()), torch.randn(7, 9)
    with on_extension(other):
        _assert_as_in_torch(x)
        ours = _outcome(accelerate(copy.deepcopy(plain)), x)
        (entry,) = linstack.explain(accelerate(nn.Dropout()), x)
    assert chains_behind(ours[0])
    assert_close(ours, _outcome(plain, x))
    assert "in another way" in entry.reason


@pytest.mark.parametrize(
    ("p", "count", "size", "words"),
    [(0.5, 64, 8, r"shape \(12\), got \(8\)"), (1.0, 8, 5, "got 1"), (0.5, -8, 3, "1 to 2")],
)
def test_the_kernel_raises_for_a_mask_that_does_not_fit(p, count, size, words):
    state, mask = torch.get_rng_state(), torch.zeros(size, dtype=torch.uint8)
    with pytest.raises(RuntimeError, match=words):
        cpu.EXTENSION.draw_mask(torch.default_generator._cdata, p, count, mask)
    assert torch.equal(state, torch.get_rng_state())
