"""Each private part of torch that linstack relies on still behaves as assumed."""

import functools
import warnings

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import prune
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

import linstack
from linstack._torch import calls, hooks, modules, names
from tests.support import run_python


class _Idle(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


def _under(context):
    def run(function, x):
        with context():
            return function(x)

    return run


def _on_cpu():
    return torch.device("cpu")


def _compiler(function):
    torch.compiler.reset()
    return torch.compile(function, backend="eager", fullgraph=True)


def _compiled(function, x):
    return _compiler(function)(x)


def _exported(function, x, strict):
    class Model(nn.Module):
        def forward(self, x):
            return function(x)

    return torch.export.export(Model(), (x,), strict=strict).module()(x)


TRACERS = {
    "eager": (lambda f, x: f(x), False),
    "default device": (_under(_on_cpu), False),
    "compile alone": (_compiled, True),
    "compile alone, default device": (lambda f, x: _under(_on_cpu)(_compiler(f), x), True),
    "compile, function mode": (lambda f, x: _under(_Idle)(_compiler(f), x), True),
    "compile, vmap": (lambda f, x: _compiled(torch.vmap(f), x), True),
    "export": (functools.partial(_exported, strict=False), True),
    "strict export": (functools.partial(_exported, strict=True), True),
    "trace": (lambda f, x: torch.jit.trace(f, x, check_trace=False)(x), True),
    "vmap": (lambda f, x: torch.vmap(f)(x), True),
    "forward mode": (_under(forward_ad.dual_level), True),
    "dispatch mode": (_under(lambda: FlopCounterMode(display=False)), True),
    "function mode": (_under(_Idle), True),
}

tracers = pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.torchscript] * (n == "trace")) for n in TRACERS]
)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@tracers
def test_is_traced(name):
    run, expected = TRACERS[name]
    assert run(lambda x: x + int(calls.is_traced()), torch.zeros(1)).item() == expected


def test_tensors_that_a_kernel_cannot_read():
    x = torch.ones(2, 2)
    assert calls.mode_of(x, nn.Parameter(x), None) == "eager"
    assert calls.mode_of(x.to_sparse()) == "plain"
    assert calls.mode_of(torch.complex(x, x).conj().imag) == "plain"
    assert calls.is_lazy_zero(torch._efficientzerotensor(2))
    assert not calls.is_lazy_zero(torch.zeros(2))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@tracers
def test_is_compiled(name):
    found = TRACERS[name][0](lambda x: x + int(calls.mode_of(x) == "compiled"), torch.zeros(1))
    assert found.item() == name.startswith("compile alone")


@pytest.mark.parametrize("kind", ["cpu", "cuda", "mps", "xpu"])
def test_any_autocast_enabled(kind):
    tests = [calls._asks_each_device_about_autocast]
    tests += [calls.any_autocast_enabled] * (kind != "mps" or torch.backends.mps.is_built())
    assert not any(test() for test in tests)
    torch.set_autocast_enabled(kind, True)
    try:
        assert all(test() for test in tests)
    finally:
        torch.set_autocast_enabled(kind, False)


def test_unviewed(as_if_distributed):
    x = torch.randn(2, 3, requires_grad=True)
    view = (2 * x).T
    y = calls.unviewed(view)
    assert (y._is_view(), y.data_ptr(), y.stride()) == (False, view.data_ptr(), view.stride())
    assert torch.autograd.grad(y.mul_(3).sum(), x)[0].unique().tolist() == [6]


def test_a_tensor_that_outlived_its_transform():
    """`bare_apply` skips the step in which torch unwraps such a tensor."""
    escaped, layer, x = [], linstack.StackedLinearLayer(3, 4, 5), torch.randn(2, 3, 4)
    torch.func.grad(lambda x: escaped.append(x) or x.sum())(x)
    torch.testing.assert_close(layer(escaped[0]), layer(x))


# Torch's own code needs some of these names, so most are hidden only while linstack is imported.
_ON_AN_UNKNOWN_TORCH = """
import ctypes, operator, warnings, torch
from torch.utils.flop_counter import FlopCounterMode
from unittest import mock
{change}
hidden = []
for path, _, name in (f"torch.{{name}}".rpartition(".") for name in {names!r}):
    owner = operator.attrgetter(path)(mock.Mock(torch=torch))
    hidden.append((owner, name, getattr(owner, name)))
    delattr(owner, name)
with warnings.catch_warnings(record=True) as said:
    warnings.simplefilter("always", UserWarning)
    import linstack
    for place in hidden:
        setattr(*place)
    from tests.forms import FORMS, Form
    from tests.support import chains_behind
    for form in map(Form, FORMS):
        inputs = form.inputs()
        found = form.results(form, inputs)
        with linstack.use_backend("reference"):
            for pair in zip(found, form.results(form, inputs), strict=True):
                assert torch.allclose(*pair, atol=1e-4, rtol=1e-4)
    nn, x = torch.nn, torch.randn(3, 4)
    block = lambda: (nn.Linear(4, 4), nn.Tanh())
    models = [nn.Sequential(*block(), *block(), *block()) for _ in range(2)]
    models *= 20
    expected = torch.stack([model(x) for model in models])
    ys = linstack.Ensemble(models)(x), linstack.accelerate(models[0])(x)
    torch.testing.assert_close(ys, (expected, expected[0]))
    with FlopCounterMode(display=False) as counter:
        models[0](x)
    assert counter.get_total_flops()
works = {{"kernel": "cpu" in linstack.backends()}}
works |= dict(zip(["ensemble", "run"], map(chains_behind, ys)))
print(" ".join(filter(works.get, works)), *(warning.message for warning in said), sep="\\n")
"""
_WITH_A_STAND_IN = [
    "_C._dynamo.eval_frame.set_code_exec_strategy",
    "_C._get_tracing_state",
    "_C._is_any_autocast_enabled",
    "_C._will_engine_execute_node",
    "cpu.get_capabilities",
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("names", "change", "works", "reason"),
    [
        (_WITH_A_STAND_IN, "", "kernel ensemble run", None),
        (["_C._swap_tensor_impl"], "", "kernel run", None),
        (["_C._functorch._add_batch_dim"], "", "kernel run", "has no torch._C._functorch._add"),
        (["nn.modules.module._global_backward_hooks"], "", "kernel", None),
        (["_C._len_torch_dispatch_stack"], "", "", "has no torch._C._len_torch_dispatch_stack"),
        ([], "ctypes.CDLL = lambda path: object()", "", "does not lend its threads"),
        (["Tensor.__dlpack_c_exchange_api__"], "", "", "does not lend its threads or its tensors"),
    ],
    ids=["stand-ins", "placeholders", "vmap", "hooks", "modes", "thread pool", "dlpack"],
)
def test_a_missing_name_costs_only_its_feature(names, change, works, reason):
    script = _ON_AN_UNKNOWN_TORCH.format(names=names, change=change)
    found, *said = run_python("-c", script).splitlines()
    assert found == works
    assert bool(said) == bool(reason)
    assert all(f"torch {torch.__version__} {reason}" in text for text in said)


def test_this_torch_has_every_private_name():
    assert (names.NO_KERNELS, names.NO_VMAP, names.NO_PLACEHOLDERS) == (None, None, None)
    assert all(isinstance(table, dict) for table in hooks._GLOBAL_HOOKS)


@pytest.mark.torchscript
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_untraced():
    has_two_rows = calls.hidden_from_jit_trace(lambda x: x.shape[0] == 2)
    with warnings.catch_warnings():
        warnings.simplefilter("error", torch.jit.TracerWarning)
        traced = torch.jit.trace(lambda x: x + 1 if has_two_rows(x) else x, torch.zeros(2))
    assert traced(torch.ones(2)).tolist() == [2, 2]


def test_bare_apply():
    class Negated(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: -x)
        backward = staticmethod(lambda ctx, dy: 3 * dy)

    x = torch.ones((), requires_grad=True)
    calls.bare_apply(Negated)(x).backward()
    assert x.grad == 3


def test_fast_attribute_access():
    linear = nn.Linear(2, 2, bias=False)
    assert modules.attributes(nn.Sequential(linear), "0", "training") == [linear, True]
    assert modules.attributes(linear, "weight")[0] is linear.weight
    assert hooks.bare_weight(linear, nn.Linear) is linear.weight
    assert hooks.bare_weight(linear, nn.Conv1d) is None
    assert hooks.bare_weight(nn.Linear(2, 2), nn.Linear) is None
    prune.identity(linear, "weight")
    assert modules.attributes(linear, "weight")[0] is linear.weight
    assert hooks.bare_weight(linear, nn.Linear) is None


def test_finding_and_removing_hooks():
    module, hook = hooks.NeverBypassed(), lambda *_: None
    assert hooks.call_changers(module) == []
    module.register_forward_pre_hook(hook, with_kwargs=True)
    module.register_full_backward_hook(hook)
    assert hooks.call_changers(module) == [hook, hook]
    hooks.remove_hooks(module, lambda found: found is hook)
    assert sum(map(len, hooks.hook_tables(module))) == 1  # the marker
