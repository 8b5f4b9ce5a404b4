"""Each private part of torch that linstack relies on still behaves as assumed."""

import warnings

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import prune
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from linstack import _torch_internals as internals


class _Idle(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


def _under(context):
    def run(function, x):
        with context():
            return function(x)

    return run


WATCHERS = {
    "eager": (lambda f, x: f(x), False),
    "default device": (_under(lambda: torch.device("cpu")), False),
    "compile": (lambda f, x: torch.compile(f, backend="eager", fullgraph=True)(x), True),
    "trace": (lambda f, x: torch.jit.trace(f, x, check_trace=False)(x), True),
    "vmap": (lambda f, x: torch.vmap(f)(x), True),
    "forward mode": (_under(forward_ad.dual_level), True),
    "dispatch mode": (_under(lambda: FlopCounterMode(display=False)), True),
    "function mode": (_under(_Idle), True),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", WATCHERS)
def test_is_watched(name):
    run, expected = WATCHERS[name]
    assert run(lambda x: x + int(internals.is_watched()), torch.zeros(1)).item() == expected


def test_tensors_that_a_kernel_cannot_read():
    x = torch.ones(2, 2)
    assert not internals.needs_plain_torch(x, nn.Parameter(x), None)
    assert internals.needs_plain_torch(x.to_sparse())
    assert internals.needs_plain_torch(torch.complex(x, x).conj().imag)
    assert internals.is_lazy_zero(torch._efficientzerotensor(2))
    assert not internals.is_lazy_zero(torch.zeros(2))


def test_any_autocast_enabled():
    assert not internals.any_autocast_enabled()
    with torch.autocast("cpu"):
        assert internals.any_autocast_enabled()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_untraced():
    has_two_rows = internals.untraced(lambda x: x.shape[0] == 2)
    with warnings.catch_warnings():
        warnings.simplefilter("error", torch.jit.TracerWarning)
        traced = torch.jit.trace(lambda x: x + 1 if has_two_rows(x) else x, torch.zeros(2))
    assert traced(torch.ones(2)).tolist() == [2, 2]


def test_bare_apply():
    class Negated(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: -x)
        backward = staticmethod(lambda ctx, dy: 3 * dy)

    x = torch.ones((), requires_grad=True)
    internals.bare_apply(Negated)(x).backward()
    assert x.grad == 3


def test_fast_attribute_access():
    linear = nn.Linear(2, 2, bias=False)
    assert internals.child(nn.Sequential(linear), "0") is linear
    assert internals.parameter(linear, "weight") is linear.weight
    assert internals.is_plain_linear(linear)
    prune.identity(linear, "weight")
    assert internals.parameter(linear, "weight") is linear.weight
    assert not internals.is_plain_linear(linear)


def test_finding_and_removing_hooks():
    module, hook = internals.NeverBypassed(), lambda *_: None
    assert internals.call_changers(module) == []
    module.register_forward_pre_hook(hook, with_kwargs=True)
    module.register_full_backward_hook(hook)
    assert internals.call_changers(module) == [hook, hook]
    internals.remove_hooks(module, lambda found: found is hook)
    assert sum(map(len, internals.hook_tables(module))) == 1  # the marker
