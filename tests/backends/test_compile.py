"""torch.compile keeps the kernels, their memory and their errors."""

import functools

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import linstack
from linstack.functional import stacked_linear
from tests.forms import FORMS, ON_THE_KERNEL, Form
from tests.support import peak_bytes, results, stacked_loop

# Inductor's own front end, without the seconds that its C++ compiler takes.
traced = functools.partial(torch.compile, fullgraph=True, backend="aot_eager_decomp_partition")
close = functools.partial(assert_close, atol=1e-4, rtol=1e-4)
_ALIKE = {"conv1d", "transposed", "one member", "sum", "rank-1 sequences"}  # to other forms
OPERATORS = ["stacks", "routed", "logsumexp", "routed logsumexp", "rank-1", "fused stack"]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    # A graph from the cache on disk would not run today's code.
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield


def _names(calls):
    names = [call.name for call in calls]
    calls.clear()
    return names


@pytest.mark.filterwarnings("ignore:var_mean")  # torch's layer norm, on no rows
@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_the_same_kernels_give_the_same_results(form, dynamic, kernel_calls):
    compiled = traced(form, dynamic=dynamic)
    for rows in (7, 12, 2, 1, 0) if dynamic and form.name != "batch norm" else (7,):
        inputs = form.inputs(rows)
        form(*inputs)  # The first call of a wrapper makes trials.
        kernel_calls.clear()
        eager, eager_calls = form.results(form, inputs), _names(kernel_calls)
        ours, our_calls = form.results(compiled, inputs), _names(kernel_calls)
        close(ours, eager)
        if rows:
            assert our_calls == eager_calls
            assert bool(our_calls) == (form.name in ON_THE_KERNEL)
            assert ours[0].stride() == eager[0].stride() or rows == 1


@pytest.mark.slow
def test_inductor_with_one_graph_for_every_batch(device, kernel_calls):
    forms = nn.ModuleList(Form(name) for name in FORMS if name not in _ALIKE).to(device)

    def outputs(inputs):
        return [form(*own).tanh() for form, own in zip(forms, inputs, strict=True)]

    compiled = torch.compile(outputs, fullgraph=True, dynamic=True)
    for rows, stance in ((7, "default"), (15, "fail_on_recompile"), (2, "fail_on_recompile")):
        inputs = [form.inputs(rows) for form in forms]
        wanted, found = [*(x for x, _ in inputs), *forms.parameters()], []
        outputs(inputs)  # The first call of a wrapper makes trials.
        kernel_calls.clear()
        with torch.compiler.set_stance(stance):
            for run in (compiled, outputs):
                ys = run(inputs)
                gradients = torch.autograd.grad([y.sin().sum() for y in ys], wanted)
                found.append(([*ys, *gradients], sorted(_names(kernel_calls))))
        close(found[0][0], found[1][0])
        assert found[0][1] == found[1][1]
        assert len(set(found[0][1])) == 8 or device != "cpu"


@pytest.mark.slow
@pytest.mark.parametrize("name", OPERATORS)
def test_a_forced_backend_holds_in_compiled_code(backend, name, kernel_calls, monkeypatch):
    launches = []
    if backend.is_posed:
        pytest.skip("Dynamo sees through the pose")
    if backend.name == "triton":
        from linstack._backends.triton.passes import Passes

        monkeypatch.setattr(Passes, "forward", lambda *a, f=Passes.forward: launches.append(f(*a)))
    form = Form(name).to(backend.device)
    compiled, inputs = traced(form), form.inputs()
    with linstack.use_backend("auto"):
        expected = form.results(compiled, inputs)
    kernel_calls.clear()
    close(form.results(compiled, inputs), expected)
    assert (bool(kernel_calls), bool(launches)) == (backend.name == "cpu", backend.name == "triton")


def test_a_forced_backend_that_cannot_run_raises():
    form = Form("stacks").double()
    with linstack.use_backend("cpu"), pytest.raises(RuntimeError, match=r"got torch\.float64"):
        traced(form)(*form.inputs())


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "linstack":
            self.calls.append((operator, [_detached(argument) for argument in args]))
        return operator(*args, **kwargs or {})


def _detached(value):
    if isinstance(value, list):
        return [*map(_detached, value)]
    return value.detach() if isinstance(value, torch.Tensor) else value


@pytest.mark.slow
def test_opcheck():
    """On the calls that real graphs make: Dynamo's, and then the ones that those turn into."""
    entries, recorder = [], _Recorder()

    class Recording(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if getattr(target, "namespace", None) == "linstack":
                entries.append((target, args))
            return super().call_function(target, args, kwargs)

    for name, backend in [(name, "cpu") for name in OPERATORS] + [("routed logsumexp", "aten")]:
        torch.compiler.reset()
        form = Form(name)
        with linstack.use_backend(backend):
            traced(form, backend=lambda graph, _: Recording(graph).run)(*form.inputs())
    for operator, args in entries:
        with recorder:
            if (y := operator(*args)).requires_grad:
                y.sum().backward()
        torch.library.opcheck(operator, tuple(map(_leaf, args)))
    for operator, args in recorder.calls:
        torch.library.opcheck(operator, tuple(args))
    torch.library.opcheck(draw := torch.ops.linstack.draw_mask.default, (torch.empty(0), 99, 0.5))
    checked = {draw.name(), *(operator.name() for operator, _ in entries + recorder.calls)}
    # `refuse` always raises, so it has no result to check.
    assert checked == {f"linstack::{name}" for name in torch.ops.linstack if name != "refuse"}
    assert len(checked) == 5


def _leaf(value):
    if isinstance(value, list):
        return [*map(_leaf, value)]
    is_tensor = isinstance(value, torch.Tensor)
    return value.detach().requires_grad_(value.requires_grad) if is_tensor else value


@pytest.mark.slow
@pytest.mark.parametrize("name", ["auto", "aten"])
@pytest.mark.parametrize("kind", ["logsumexp", "routed"])
def test_inductor_keeps_the_memory(name, kind):
    if kind == "routed":
        operands, dy = (
            (torch.randn(512, 2, 128), torch.randn(8, 128, 128)),
            torch.randn(512, 2, 128),
        )
        options, avoided = {"stack_subset": torch.randint(8, (512, 2))}, 4 * 1024 * 128 * 128
    else:
        operands, dy = (torch.randn(128, 128, 2), torch.randn(4000, 2)), torch.randn(128, 4000)
        options, avoided = {"reduce": kind}, 4 * 128 * 128 * 4000
    compiled = torch.compile(lambda x, weight: stacked_linear(x, weight, **options), fullgraph=True)
    with linstack.use_backend(name):
        found = results(compiled, operands, dy)
        assert peak_bytes(lambda: results(compiled, operands, dy), "cpu") < avoided / 4
    close(found, results(functools.partial(stacked_linear, **options), operands, dy), rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("skew", [0, 0.9])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_many_routed_rows_without_a_kernel(device, skew, dtype):
    index = torch.randint(5, (600, 2)).masked_fill(torch.rand(600, 2) < skew, 1).to(device)
    shapes = (600, 2, 90), (6, 100, 90), (6, 100), (600, 2, 100)
    *operands, dy = (torch.randn(shape, dtype=dtype, device=device) for shape in shapes)
    ours = traced(lambda *operands: stacked_linear(*operands, stack_subset=index))
    plain = functools.partial(stacked_loop, stack_subset=index)
    assert_close(results(ours, operands, dy), results(plain, operands, dy))


@pytest.mark.slow
@pytest.mark.parametrize("argument", ["stack_subset", "output_subset"])
def test_an_index_out_of_range_raises_under_inductor(argument):
    layer, x = linstack.StackedLinearLayer(5, 4, 5), torch.randn(2, 1, 4)
    compiled = torch.compile(lambda index: layer(x, **{argument: index}), fullgraph=True)
    index = torch.zeros(50_000, dtype=torch.long)  # enough for several threads
    compiled(index)
    for wrong in (5, -6):
        index[-1] = wrong
        with pytest.raises(IndexError, match=f"{argument} does not fit"):
            compiled(index)


@pytest.mark.parametrize("reduce", [None, "logsumexp"])
def test_sizes_that_a_mask_sets(reduce):
    first, second = linstack.StackedLinearLayer(3, 4, 4), linstack.StackedLinearLayer(3, 4, 5)

    def run(x, rows, outputs):
        return second(first(x[rows]), output_subset=outputs, reduce=reduce).sin().sum()

    compiled = traced(run)
    for rows, outputs in ((4, 3), (0, 3), (4, 1), (4, 0)):
        inputs = torch.randn(7, 3, 4), torch.arange(7) < rows, torch.arange(5) < outputs
        close(*(torch.autograd.grad(f(*inputs), first.weight) for f in (compiled, run)))


@pytest.mark.slow
@pytest.mark.parametrize("name", OPERATORS)
def test_what_surrounds_a_compiled_call(name, kernel_calls):
    form = Form(name)
    inputs = form.inputs()
    expected = form.results(form, inputs)

    checkpointed = traced(lambda *inputs: checkpoint(form, *inputs, use_reentrant=False))
    close(form.results(checkpointed, inputs), expected)
    compiled = traced(form)
    close(form.results(lambda *inputs: compiled(*inputs).add_(0), inputs), expected)
    kernel_calls.clear()
    with torch.inference_mode(), torch.device("cpu"):
        close(compiled(*inputs), expected[0])
    assert kernel_calls

    with torch.autocast("cpu"):
        found = [run(*inputs) for run in (compiled, form)]
    gradients = [torch.autograd.grad(y.sum(), list(form.parameters())) for y in found]
    assert_close((found[0], *gradients[0]), (found[1], *gradients[1]), atol=0.05, rtol=0.03)

    form.requires_grad_(False)
    close(torch.autograd.grad(compiled(*inputs).sin().sum(), inputs[0])[0], expected[1])


@pytest.mark.slow
@pytest.mark.parametrize("name", OPERATORS)
def test_double_backward_where_the_compiler_allows_it(name):
    form = Form(name)
    x, index = form.inputs()

    def penalty(run):
        (dx,) = torch.autograd.grad(run(x, index).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), list(form.parameters()))

    close(penalty(traced(form, backend="eager")), penalty(form))


def test_choosing_a_backend_inside_compiled_code(kernel_calls):
    form = Form("stacks")

    def run(*inputs):
        with linstack.use_backend("aten"):
            y = form(*inputs)
        return y + form(*inputs)

    inputs = form.inputs()
    y = torch.compile(run, backend="aot_eager")(*inputs)
    assert _names(kernel_calls) == ["forward"]
    close(y, 2 * form(*inputs))


@pytest.mark.slow
@pytest.mark.parametrize("compiled_autograd", [False, True])
@pytest.mark.parametrize("name", ["stacks", "routed logsumexp", "conv1d"])
def test_compiled_code_that_calls_backward_on_an_eager_result(name, compiled_autograd):
    linstack.StackedBatchNorm1d(2, 3)  # Its global hook runs while Dynamo builds its own modules.
    form = Form(name)
    inputs = form.inputs()
    y = form(*inputs)
    with torch._dynamo.config.patch(compiled_autograd=compiled_autograd):
        torch.compile(lambda: y.sin().sum().backward(), backend="aot_eager")()
    close([p.grad for p in form.parameters()], form.results(form, inputs)[2:])


@pytest.mark.slow
@pytest.mark.parametrize("reduce", [None, "sum"])
@pytest.mark.parametrize("stacks", [1, 2])
@pytest.mark.parametrize(
    "index", [np.array([2, 0]), slice(1, 3), range(2), torch.tensor([True, False, True])], ids=str
)
def test_forms_of_index(index, stacks, reduce):
    layer, x = linstack.StackedLinearLayer(3, 4, 5), torch.randn(6, stacks, 4)
    found = [run(x, stack_subset=index, reduce=reduce) for run in (traced(layer), layer)]
    close(*((y, *torch.autograd.grad(y.sin().sum(), layer.weight)) for y in found))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["stacks", "shared mean", "rank-1", "rank-1 sequences", "wrapper"])
def test_a_dynamic_batch_without_a_kernel(device, name):
    form = Form(name).to(device, torch.float64)
    compiled = traced(form, dynamic=True)
    for stance, batches in (("default", (9, 7, 3, 2)), ("fail_on_recompile", (3000, 3001))):
        with torch.compiler.set_stance(stance):
            for inputs in map(form.inputs, batches):
                assert_close(form.results(compiled, inputs), form.results(form, inputs))
