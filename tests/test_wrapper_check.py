"""`BatchEnsemble` tells of a model that mixes its members, and leaves no trace in any other."""

import collections
import copy
import dataclasses
import itertools
import random
import threading
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import linstack
from linstack import BatchEnsemble
from linstack._ensemble.perturbation import separating_sets

from .support import run_python

# The second is Dynamo's own, which it hides unless warnings are errors.
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:The .grad attribute")
modes = pytest.mark.parametrize("training", [True, False], ids=["training", "eval"])


class Net(nn.Module):
    """Two layers and a few odds and ends, used as the given function says."""

    def __init__(self, forward):
        super().__init__()
        self.a, self.b, self.norm = nn.Linear(3, 3), nn.Linear(3, 3), nn.BatchNorm1d(3)
        self.table, self.gate = nn.Parameter(torch.randn(24, 3)), nn.Parameter(torch.zeros(3))
        self.run = forward

    def forward(self, *args, **kwargs):
        return self.run(self, *args, **kwargs)


def _wrapped(forward, members=4, training=True, **options):
    return BatchEnsemble(Net(forward), members, convert_layers=True, **options).train(training)


def _siamese(m, x):
    u, v = m.a(torch.cat([x, x])).chunk(2)
    return u - v


CERTAIN = {
    "two inputs in one call": _siamese,
    "sequence first": lambda m, x: m.a(x.transpose(0, 1)),
    "sequence first, and back": lambda m, x: m.a(x.transpose(0, 1)).transpose(0, 1),
    "sequence first, flattened": lambda m, x: (
        m.a(x.transpose(0, 1).flatten(0, 1)).view(x.shape[1], -1, 3).transpose(0, 1)
    ),
    "a table of one row": lambda m, x: x + m.a(m.table[:1]),
    "a table of rows that divide": lambda m, x: x @ m.a(m.table[:12]).T,
    "a table under a loss": lambda m, x: (x + m.a(m.table[:1])).sum(),
    "an even table under a loss": lambda m, x: (x @ m.a(m.table[:12]).T).sum(),
    "sorted and unsorted": lambda m, x: m.a(x[(i := x[:, 0, 0].argsort())])[i.argsort()],
    "reversed and back": lambda m, x: m.a(x.flip(0)).flip(0),
    "behind a gate of zeros": lambda m, x: m.b(x) + m.gate * _siamese(m, x),
    "a table behind a gate of zeros": lambda m, x: x + m.gate * m.a(m.table[:12]).sum(0),
    "beside a chosen member": lambda m, x: _siamese(m, x) + m.b(m.table[:1], member=0),
    "beside a mask": lambda m, x: F.pad(x @ m.a(m.table[:12]).T, (0, 20), value=-1e9),
    "after dropout": lambda m, x: _siamese(m, F.dropout(x, 0.3)),
}


@modes
@pytest.mark.parametrize("name", CERTAIN)
@pytest.mark.parametrize(("members", "length"), [(2, 5), (4, 8)])
def test_a_model_that_mixes_members_is_refused_at_its_first_call(name, members, length, training):
    model = _wrapped(CERTAIN[name], members, training, init="ones")
    nn.init.zeros_(model.core_model.a.weight)
    x = torch.randn(8 if training else 8 // members, length, 3)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"would mix the members: a \(BatchLinear\).*exclude"):
            model(x)


def test_every_layer_at_fault_is_named_and_no_other():
    layers = {name: nn.Linear(3, 3) for name in ("first", "turned", "one", "many", "last")}

    class Model(nn.ModuleDict):
        def forward(self, x):
            x = self["turned"](self["first"](x).transpose(0, 1)).transpose(0, 1)
            x = x + self["one"](torch.ones(1, 3)) + self["many"](torch.ones(8, 3)).mean(0)
            return self["last"](x)

    with pytest.raises(ValueError, match="would mix") as error:
        BatchEnsemble(Model(layers), 4, convert_layers=True)(torch.randn(8, 4, 3))
    named = [name for name in layers if f"{name} (BatchLinear)" in str(error.value)]
    assert named == ["turned", "one", "many"]


MAY_BE_MEANT = {
    "a mean over the batch": lambda m, x: m.b(m.a(x) - m.a(x).mean(0)),
    "pairs of rows": lambda m, x: m.a(x) @ m.b(x).T,
    "reordered afterwards": lambda m, x: m.a(x).roll(1, 0),
    "reordered beforehand": lambda m, x: m.a(x.flip(0)),
    "two inputs, returned as one": lambda m, x: m.a(torch.cat([x, 2 * x])),
    "everyone's bias": lambda m, x: m.a(x) + m.a.bias.mean(0),
    "two inputs under a loss": lambda m, x: _siamese(m, x).square().mean(),
}


@modes
@pytest.mark.parametrize("name", MAY_BE_MEANT)
def test_rows_that_act_on_each_other_get_one_warning(name, training):
    model, x = _wrapped(MAY_BE_MEANT[name], 4, training), torch.randn(8, 3)
    with pytest.warns(UserWarning, match="Net lets rows .* mixes the members"):
        model(x)
    model(x)


def _in_place(m, x):
    return m.b(m.a(x.mul_(2)).relu_())


def _with_a_gradient(m, x):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return torch.autograd.grad(m.b(m.a(x).tanh()).sum(), x, create_graph=True)[0]


SOUND = {
    "plain": lambda m, x: m.b(m.a(x).relu()),
    "batch norm": lambda m, x: m.b(m.norm(m.a(x).flatten(0, -2)).view(x.shape)),
    "dropout": lambda m, x: m.b(F.dropout(m.a(x), 0.5, True)),
    "noise of Python and NumPy": lambda m, x: m.a(x) * random.random() + np.random.rand(),
    "a beta sample": lambda m, x: torch.distributions.Beta(m.a(x).exp(), m.b(x).exp()).rsample(),
    "a poisson sample": lambda m, x: m.b(torch.poisson(m.a(x).sigmoid() * 5)),
    "a distribution": lambda m, x: torch.distributions.Normal(m.a(x), F.softplus(m.b(x))),
    "tokens as rows": lambda m, x: m.b(m.a(x.flatten(0, 1))),
    "a loss beside": lambda m, x: {"loss": m.a(x).square().mean(), "y": m.b(x)},
    "only a loss": lambda m, x: m.b(m.a(x)).square().mean(),
    "output turned": lambda m, x: m.a(x).transpose(0, 1),
    "a table for each row": lambda m, x: x + m.a(m.table[:1].expand(len(x), 1, 3)),
    "mixup of the inputs": lambda m, x: m.a((x + x.flip(0)) / 2),
    "standardised inputs": lambda m, x: m.a(x - x.mean(0)),
    "a chosen member": lambda m, x: x + m.a(m.table[:1], member=0),
    "in place": _in_place,
    "a gradient inside": _with_a_gradient,
    "checkpoint": lambda m, x: m.b(checkpoint(m.a, x, use_reentrant=False)),
    "the weight's dtype": lambda m, x: m.a(x.to(m.b.weight.dtype)),
    "mixup under a loss": lambda m, x: m.a((x + x.flip(0)) / 2).sum(),
    "vmap": lambda m, x: torch.vmap(lambda row: row + m.gate)(m.a(x)),
    "a gradient by a parameter": lambda m, x: m.a(x) + torch.autograd.grad(m.gate.sum(), m.gate)[0],
    "classes": lambda m, x: m.a(x).argmax(-1),
}


def _seed():
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(1)


def _next_random_numbers():
    return torch.rand(()).item(), random.random(), np.random.rand()


@modes
@pytest.mark.parametrize("name", SOUND)
@pytest.mark.parametrize(("members", "rows", "length"), [(4, 8, 8), (3, 3, 5), (1, 2, 2)])
def test_a_sound_model_hears_nothing_and_runs_as_if_unchecked(
    device, name, members, rows, length, training
):
    model = _wrapped(SOUND[name], members, training).to(device)
    core, x = copy.deepcopy(model.core_model), torch.randn(rows, length, 3, device=device)
    found = []
    for run, inputs in ((model, x.clone()), (core, x.repeat(1 if training else members, 1, 1))):
        _seed()
        y = run(inputs)
        found.append([y.mean if isinstance(y, torch.distributions.Normal) else y])
        found[-1].append(_next_random_numbers())
    assert_close(*found, rtol=0, atol=0)
    assert_close(model.core_model.state_dict(), core.state_dict(), rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
@pytest.mark.parametrize("context", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_other_precisions_and_modes(dtype, context):
    x = torch.randn(8, 5, 3, dtype=dtype)
    with context():
        assert _wrapped(SOUND["batch norm"]).to(dtype)(x).shape == x.shape
        with pytest.raises(ValueError, match="would mix"):
            _wrapped(_siamese).to(dtype)(x)


class _Meter:
    def __init__(self):
        self.count, self.totals = 0, np.zeros(1)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.scale = nn.Linear(3, 3), nn.Parameter(torch.ones(3))
        self.register_buffer("steps", torch.zeros(()))
        self.register_buffer("last", torch.zeros(3))
        self.calls, self.history, self.meter = 0, [], _Meter()
        self.generators = torch.Generator(), np.random.default_rng(0), random.Random(0)

    def forward(self, x, cache):
        if not self.calls:
            self.scale.data.mul_(3)
        self.calls += 1
        self.meter.count += 1
        self.meter.totals += 1
        self.steps += 1
        self.last = self.last + 1
        self.history.append(self.calls)
        cache.seen.append(self.calls)
        ours, numpys, pythons = self.generators
        noise = torch.rand((), generator=ours) + numpys.random() + pythons.random()
        return self.layer(x) * self.scale + noise


class Cache:
    def __init__(self):
        self.seen, self.keys = [], torch.ones(2, requires_grad=True) * 2


def test_a_model_with_state_sees_one_call():
    model = BatchEnsemble(Stateful(), 2, convert_layers=True)
    core, twin = model.core_model, copy.deepcopy(model.core_model)
    x, cache, outputs = torch.randn(4, 3), Cache(), []
    core.layer.register_forward_hook(lambda _, __, y: outputs.append(y))
    assert_close(model(x, cache), twin(x, Cache()), rtol=0, atol=0)
    assert_close(core.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert (core.history, cache.seen, core.meter.count, core.meter.totals[0]) == ([1], [1], 1, 1)
    assert_close(outputs, [twin.layer(x)])


@pytest.mark.torchscript
def test_the_buffers_of_a_scripted_module():
    core = nn.Sequential(linstack.BatchLinear(3, 3, 2), torch.jit.script(nn.BatchNorm1d(3)))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the check cannot tell that this is batch norm
        BatchEnsemble(core, 2)(torch.randn(4, 3))
    assert core[1].num_batches_tracked == 1


def test_a_pending_backward_pass_survives_the_check_of_another_form():
    model, x = _wrapped(SOUND["batch norm"], training=False), torch.randn(8, 5, 3)
    y = model(x)
    model(x[:1])
    expected = torch.autograd.grad(model(x).sum(), model.core_model.a.weight)
    assert_close(torch.autograd.grad(y.sum(), model.core_model.a.weight), expected)


def test_inside_a_checkpoint():
    model, x = _wrapped(SOUND["dropout"]), torch.randn(8, 3, requires_grad=True)
    found = []
    for run in (lambda x: checkpoint(model, x, use_reentrant=False), model):
        _seed()
        found.append(torch.autograd.grad(run(x).square().sum(), x))
    assert_close(*found)


def test_a_lazy_module_is_initialised_by_the_real_call():
    def run(wrap):
        torch.manual_seed(0)
        model = nn.Sequential(linstack.BatchLinear(3, 4, 2), nn.LazyLinear(2))
        return wrap(model)(torch.ones(4, 3))

    assert_close(run(lambda model: BatchEnsemble(model, 2)), run(lambda model: model))


@pytest.mark.parametrize(("members", "most"), [(2, 4), (4, 6), (32, 9)])
def test_it_costs_a_few_passes_for_each_form(members, most):
    counter = itertools.count()

    def counted(m, x, mask=None):
        next(counter)
        return m.a(x)

    def passes(*args, **kwargs):
        before = next(counter)
        model(*args, **kwargs)
        return next(counter) - before - 1

    model, x = _wrapped(counted, members, untiled=["mask"]), torch.randn(4 * members, 3)
    forms = [lambda: passes(x), lambda: passes(x[:, None]), lambda: passes(x, mask=x)]
    for training, form in itertools.product([True, False], forms):
        model.train(training)
        assert 1 < form() <= most
        assert form() == 1
    assert passes(x.repeat(2, 1)) == 1


def test_a_new_form_is_checked_again():
    def forward(m, x, other=None, paired=False):
        mixes = paired or other is not None or x.dim() == 3 or not m.training
        return _siamese(m, x) if mixes else m.a(x)

    model, x = _wrapped(forward), torch.randn(8, 3)
    model(x)
    for call in (
        lambda: model(x, x),
        lambda: model(x, paired=True),
        lambda: model(x[:, None]),
        lambda: model.eval()(x),
    ):
        with pytest.raises(ValueError, match="would mix"):
            call()


@pytest.mark.parametrize("rows", [1, 3, 7])
def test_a_batch_that_does_not_divide(rows):
    x = torch.randn(rows, 4, 3)
    _wrapped(SOUND["plain"])(x)
    if rows > 1:
        with pytest.raises(ValueError, match="would mix"):
            _wrapped(_siamese)(x)
        with pytest.warns(UserWarning, match=f"as {rows} do not among 4.*drop_last"):
            _wrapped(SOUND["tokens as rows"])(x)


def test_in_training_a_single_row_before_the_batch_broadcasts():
    row, x = torch.randn(1, 3), torch.randn(8, 3)
    assert _wrapped(lambda m, row, x: m.a(x + row))(row, x).shape == x.shape


def test_a_faint_parameter_keeps_its_sign():
    model = _wrapped(lambda m, x: torch.distributions.Normal(m.a(x), m.gate).mean)
    nn.init.constant_(model.core_model.gate, 1e-3)
    assert model(torch.randn(8, 3)).shape == (8, 3)


def test_what_cannot_be_checked_is_said_once():
    x, lock = torch.randn(8, 3), threading.Lock()
    for forward, arguments, cause in (
        (lambda m, x, lock: m.a(x), (x, lock), "a trial pass"),
        (lambda m, x: m.a(x) * torch.nan, (x,), "an output of a trial pass is NaN"),
        (lambda m, x: m.a(x) + random.SystemRandom().random(), (x,), "two passes"),
    ):
        model = _wrapped(forward)
        with pytest.warns(UserWarning, match=f"could not check that Net .* because {cause}"):
            model(*arguments)
        model(*arguments)


def test_memory_that_something_else_manages_is_not_touched():
    model, x = _wrapped(SOUND["plain"]), torch.randn(8, 3)
    model.core_model.freed = torch.ones(1 << 20)
    model.core_model.freed.untyped_storage().resize_(0)
    model(x)
    model.core_model.gate.ds_id = 0  # as DeepSpeed marks what it shards
    with pytest.warns(UserWarning, match="could not check .* before sharding"):
        model.eval()(x)


def test_a_model_that_cannot_run_shows_its_own_error_and_is_checked_later():
    model = _wrapped(_siamese)
    with pytest.raises(RuntimeError, match=r"got \(16, 4\)"):
        model(torch.randn(8, 4))
    with pytest.raises(ValueError, match="would mix"):
        model(torch.randn(8, 3))


@pytest.mark.parametrize("count", range(1, 40))
def test_any_two_members_are_told_apart(count):
    sets = separating_sets(count)
    for a, b in itertools.permutations(range(count), 2):
        assert any(a in members and b not in members for members in sets)


def _compiled(function, **options):
    return torch.compile(function, **{"backend": "aot_eager", "fullgraph": True} | options)


def _inside(model):
    model.core_model.compile(backend="aot_eager", fullgraph=True)
    return model


COMPILERS = {
    "whole": _compiled,
    "with graph breaks": lambda model: _compiled(model, fullgraph=False),
    "dynamic": lambda model: _compiled(model, dynamic=True),
    "on a computed input": lambda model: _compiled(lambda x: model(x.sin()), dynamic=True),
    "by keyword": lambda model: _compiled(lambda x: model(x=x)),
    "in a checkpoint": lambda model: _compiled(lambda x: checkpoint(model, x, use_reentrant=False)),
    "only the model inside": _inside,
}


@pytest.mark.slow
@modes
@pytest.mark.parametrize("name", COMPILERS)
def test_under_the_compiler(name, training):
    torch.compiler.reset()
    x = torch.randn(8, 5, 3, requires_grad=True)
    with pytest.raises(ValueError, match="would mix the members"):
        COMPILERS[name](_wrapped(_siamese, training=training))(x)

    model = _wrapped(SOUND["plain" if "checkpoint" in name else "batch norm"], training=training)
    twin, compiled = copy.deepcopy(model), COMPILERS[name](model)
    inputs = x.sin() if "computed" in name else x
    assert_close(compiled(x), twin(inputs))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(compiled(x), twin(inputs))
    assert_close(model.state_dict(), twin.state_dict())


def test_a_compiled_model_gets_its_warning():
    torch.compiler.reset()
    with pytest.warns(UserWarning, match="mixes the members"):
        _compiled(_wrapped(MAY_BE_MEANT["pairs of rows"]))(torch.randn(8, 3))


@dataclasses.dataclass
class Batch:
    x: torch.Tensor


Pair = collections.namedtuple("Pair", "x name")


@pytest.mark.skipif(torch.__version__ < "2.12", reason="its Dynamo cannot copy a dataclass")
def test_compiled_arguments_in_containers():
    torch.compiler.reset()
    model, x = _wrapped(lambda m, batch: _siamese(m, batch.x)), torch.randn(8, 3)
    for call in (lambda: _compiled(model)(Batch(x)), _compiled(lambda: model(Pair(x + 1, "a")))):
        with pytest.raises(ValueError, match="would mix the members"):
            call()
    with pytest.warns(UserWarning, match="could not check .* Call it once before compiling"):
        _compiled(lambda: model(Batch(x + 1)))()


def test_the_check_does_not_load_the_compiler():
    script = """
import sys, torch, linstack
linstack.BatchEnsemble(linstack.BatchLinear(3, 3, 2), 2)(torch.randn(4, 3))
print("torch._dynamo" in sys.modules)
"""
    assert run_python("-c", script).strip() == "False"
