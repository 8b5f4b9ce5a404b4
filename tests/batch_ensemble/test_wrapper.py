"""Each member of a `BatchEnsemble` gives what it gives alone, and the check leaves no trace."""

import collections
import copy
import dataclasses
import functools
import io
import itertools
import pickle
import queue
import random
import threading
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import linstack
from linstack import BatchEnsemble
from tests.support import run_python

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
    u, v = m.a(torch.cat([x, 2 * x])).chunk(2)
    return u - v


def _rows_of(member, rows, members):
    return [row for row in range(rows) if row // max(rows // members, 1) % members == member]


def _definition(model, x):
    """From plain models, so that no view is involved. A loss is the members' mean."""
    plain, count = linstack.unstack(model), model.num_estimators
    if not model.training:
        results = [member(x.clone()) for member in plain]
        return torch.cat(results) if results[0].dim() else torch.stack(results).mean()
    shares = [_rows_of(member, len(x), count) for member in range(count)]
    results = [member(x[rows]) for member, rows in zip(plain, shares, strict=True)]
    if not results[0].dim():
        return sum(y * len(rows) / len(x) for y, rows in zip(results, shares, strict=True))
    by_row = torch.cat(results).unflatten(0, (len(x), -1))
    return by_row[torch.tensor([*itertools.chain(*shares)]).argsort()].flatten(0, 1)


def _runs_in_turn(model, *args, **kwargs):
    reasons = [entry.reason or "" for entry in linstack.explain(model, *args, **kwargs)]
    return any("member by member" in reason for reason in reasons)


def _contrastive(m, x):
    logits = m.a(x).mean(1) @ m.b(x).mean(1).T
    return F.cross_entropy(logits, torch.arange(len(x)))


MIXING = {
    "two inputs in one call": _siamese,
    "sequence first, and back": lambda m, x: m.a(x.transpose(0, 1)).transpose(0, 1),
    "sequence first, flattened": lambda m, x: (
        m.a(x.transpose(0, 1).flatten(0, 1)).view(x.shape[1], -1, 3).transpose(0, 1)
    ),
    "a table of one row": lambda m, x: x + m.a(m.table[:1]),
    "a table of rows that divide": lambda m, x: x @ m.a(m.table[:12]).T,
    "a table under a loss": lambda m, x: (x + m.a(m.table[:1])).mean(),
    "sorted and unsorted": lambda m, x: m.a(x[(i := x[:, 0, 0].argsort())])[i.argsort()],
    "reversed and back": lambda m, x: m.a(x.flip(0)).flip(0),
    "behind a gate of zeros": lambda m, x: m.b(x) + m.gate * _siamese(m, x),
    "a mean behind a gate of zeros": lambda m, x: x + m.gate * m.a(x).mean(0),
    "beside a mask": lambda m, x: F.pad(x @ m.a(m.table[:12]).T, (0, 20), value=-1e9),
    "a mean over the batch": lambda m, x: m.b(m.a(x) - m.a(x).mean(0)),
    "reordered afterwards": lambda m, x: m.a(x).roll(1, 0),
    "two inputs under a loss": lambda m, x: _siamese(m, x.sin()).add(x).square().mean(),
    "a contrastive loss": _contrastive,
    "experts": lambda m, x: x.index_put((kept := x[:, 0, 0] > 0,), m.a(x[kept])),
    "a squeezed batch": lambda m, x: _siamese(m, x[:, 0]).add(x[:, 1]).sum(1).squeeze().view(-1),
}


@modes
@pytest.mark.parametrize("name", MIXING)
@pytest.mark.parametrize(("members", "rows"), [(2, 8), (4, 8), (4, 11)])
def test_a_model_that_mixes_its_rows_gives_each_members_own_result(name, members, rows, training):
    """At its first call the members are alike, and zeros hide the mixing."""
    model = _wrapped(MIXING[name], members, training, init="ones")
    nn.init.zeros_(model.core_model.a.weight)
    x = torch.randn(rows, 5, 3)
    assert_close(model(x), _definition(model, x))
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    assert_close(model(x), _definition(model, x), atol=1e-4, rtol=1e-4)
    assert _runs_in_turn(model, x)


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("name", ["two inputs in one call", "a contrastive loss"])
def test_the_gradients_are_each_members_own_also_under_a_checkpoint(name, reentrant):
    def forward(m, x):
        run = lambda x: MIXING[name](m, x).sin()  # noqa: E731
        return run(x) if reentrant is None else checkpoint(run, x, use_reentrant=reentrant)

    model, x = _wrapped(forward, 2), torch.randn(6, 2, 3, requires_grad=True)
    twin = copy.deepcopy(model.core_model)
    model(x).sum().backward()
    for member, block in enumerate(x.chunk(2)):
        y = linstack.member_view(twin, member)(block)
        (y.sum() if y.dim() else y / 2).backward()
    assert_close([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])


def _tokens_loss(m, x, labels, reduction="mean"):
    return F.cross_entropy(m.a(x).flatten(0, 1), labels.flatten(), reduction=reduction)


def test_a_mean_over_some_tokens_is_no_mixing():
    model, x = _wrapped(_tokens_loss), torch.randn(8, 5, 3)
    labels = torch.randint(3, (8, 5)).masked_fill(torch.rand(8, 5) < 0.5, -100)
    labels[:2] = -100
    assert_close(model(x, labels), model.core_model(x, labels))
    assert not _runs_in_turn(model, x, labels)


@pytest.mark.parametrize("mixes", [False, True])
def test_losses_that_are_sums_add_up_unless_they_are_combined(mixes):
    def forward(m, x):
        return (m.a(x.flip(0)) if mixes else m.a(x)).square().sum()

    model, x = _wrapped(forward, training=False), torch.randn(8, 3)
    each = torch.stack([member(x) for member in linstack.unstack(model)])
    assert_close(model(x), each.sum())
    assert_close(BatchEnsemble(model.core_model, 4, combine="mean").eval()(x), each.mean())
    assert_close(torch.export.export(model, (x,)).module()(x), each.sum())
    with pytest.raises(ValueError, match=r"a mean or a sum .* one ordinary call"):
        torch.export.export(copy.deepcopy(model), (x,))


class Memory:
    def __init__(self):
        self.keys = None


def _with_everything(m, x, state, memory, mixes):
    """The state has its batch in dim 1, as that of an LSTM has."""
    y = m.a(x.flip(0)).flip(0) if mixes else m.a(x)
    memory.keys = y if memory.keys is None else memory.keys + y
    m.features, m.calls = 2 * y, getattr(m, "calls", 0) + 1
    normal = torch.distributions.Normal(y, 1.0)
    return {"state": state + y, "rows": y[:, 0].tolist(), "normal": normal, "name": "net"}


def test_states_objects_and_attributes_come_out_the_same_either_way():
    found, x, state = [], torch.randn(11, 3), torch.randn(2, 11, 3)
    for mixes in (False, True):
        torch.manual_seed(0)
        model, memory = _wrapped(_with_everything), Memory()
        for _ in range(2):
            output = model(x, state, memory, mixes)
        assert output.pop("name") == "net"
        normal = output.pop("normal")
        found.append([output, normal.mean, normal.batch_shape, memory.keys])
        found[-1].append(model.core_model.features)
        assert model.core_model.calls == (8 if mixes else 2)
    assert_close(*found, atol=1e-5, rtol=1e-5)


def test_results_that_do_not_fit_together_raise():
    model = _wrapped(lambda m, x: m.a(x) @ m.b(x).T)
    assert model(torch.randn(8, 3)).shape == (8, 2)
    with pytest.raises(ValueError, match=r"do not fit together: \[\(4, 4\), \(3, 3\).*divide"):
        model(torch.randn(11, 3))


def test_beside_a_loss_they_stay_apart_so_that_the_last_batch_trains():
    model = _wrapped(lambda m, x: (_contrastive(m, x[:, None]), m.a(x) @ m.b(x).T))
    loss, logits = model(x := torch.randn(11, 3))
    assert [len(own) for own in logits] == [4, 3, 2, 2]
    model.core_model.run = _contrastive
    assert_close(loss, _definition(model, x[:, None]))


def test_a_weight_that_is_read_is_named_also_if_the_call_then_fails():
    model = _wrapped(lambda m, x: F.conv1d(x[..., None], m.a.weight[..., None], m.a.bias))
    with pytest.raises(ValueError, match=r"reads the weight of a \(BatchLinear\)"):
        model(torch.randn(8, 3))


def test_a_model_of_which_no_member_can_run_alone_raises():
    model, x = _wrapped(lambda m, x, edges: m.a(x)[edges[0]]), torch.randn(8, 3)
    with pytest.raises(ValueError, match=r"cannot run alone .*IndexError.*untiled"):
        model(x, torch.tensor([[7, 0, 3], [1, 2, 5]]))
    with pytest.raises(ValueError, match=r"expected a dense tensor .* \['str'\]"):
        model("a text")


def test_a_sequence_may_come_first_only_inside_the_model():
    class Turning(nn.Sequential):
        def forward(self, x):
            return super().forward(x.transpose(0, 1)).transpose(0, 1)

    layer, x = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0), torch.randn(8, 4, 4)
    model = BatchEnsemble(Turning(copy.deepcopy(layer)), 4, convert_layers=True)
    assert_close(model(x), _definition(model, x), atol=1e-5, rtol=1e-4)
    with pytest.raises(ValueError, match=r"passes its batch to 0.self_attn .*batch_first=False"):
        BatchEnsemble(nn.Sequential(layer), 4, convert_layers=True)(x)


_GLOBAL = {}


def test_a_layer_that_no_view_can_reach_raises():
    model = _wrapped(lambda m, x: _GLOBAL["layer"](x))
    _GLOBAL["layer"] = model.core_model.a
    with pytest.raises(ValueError, match=r"reaches a \(BatchLinear\) through a global"):
        model(torch.randn(8, 3))


def test_a_layer_that_torchs_attention_only_reads_raises():
    attention = nn.MultiheadAttention(4, 2, batch_first=True)
    attention.out_proj = linstack.BatchLinear(4, 4, 2)
    with pytest.raises(ValueError, match="reads the weight of its out_proj"):
        BatchEnsemble(nn.Sequential(attention), 2)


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
    "squeezed": lambda m, x: m.b(m.a(x).mean(1, keepdim=True).squeeze()),
    "a path that may be dropped": lambda m, x: x + m.a(x) * (torch.rand(len(x), 1, 1) < 0.9),
    "attention": lambda m, x: F.scaled_dot_product_attention(m.a(x), m.b(x), x, dropout_p=0.1),
    "in place": _in_place,
    "a gradient inside": _with_a_gradient,
    "checkpoint": lambda m, x: m.b(checkpoint(m.a, x, use_reentrant=False)),
    "the weight's dtype": lambda m, x: m.a(x.to(m.b.weight.dtype)),
    "a sum": lambda m, x: m.a(x).square().sum(),
    "vmap": lambda m, x: torch.vmap(lambda row: row + m.gate)(m.a(x)),
    "a gradient by a parameter": lambda m, x: m.a(x) + torch.autograd.grad(m.gate.sum(), m.gate)[0],
    "a mask between": lambda m, x: m.b(m.a(x).index_put((kept := x > 0,), x[kept])),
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
def test_a_sound_model_runs_as_if_unchecked(
    monkeypatch, device, name, members, rows, length, training
):
    monkeypatch.setattr(threading, "active_count", lambda: 1)  # An earlier test may have left one.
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
        assert not _runs_in_turn(_wrapped(SOUND["dropout"]).to(dtype), x)
        assert _runs_in_turn(_wrapped(_siamese).to(dtype), x)


def test_the_numbers_that_another_thread_draws_do_not_repeat():
    drawn = queue.SimpleQueue()

    def forward(m, x):
        pool.submit(lambda: drawn.put(np.random.rand())).result()
        return m.a(x)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        _wrapped(forward)(torch.randn(8, 3))
    numbers = [drawn.get() for _ in range(drawn.qsize())]
    assert len(set(numbers)) == len(numbers) > 1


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
    BatchEnsemble(core, 2)(torch.randn(4, 3))
    assert core[1].num_batches_tracked == 2  # It is not known as batch norm, so each runs it.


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


@pytest.mark.parametrize(("members", "most"), [(2, 4), (4, 6), (32, 34)])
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
        assert form() == most
        assert form() == 1
    assert passes(x.repeat(2, 1)) == most


def test_a_new_form_is_checked_again():
    def forward(m, x, other=None, paired=False):
        mixes = paired or other is not None or x.dim() == 3 or not m.training
        return _siamese(m, x) if mixes else m.a(x)

    model, x = _wrapped(forward), torch.randn(8, 3)
    assert not _runs_in_turn(model, x)
    assert _runs_in_turn(model, x, x)
    assert _runs_in_turn(model, x, paired=True)
    assert _runs_in_turn(model, x[:, None])
    assert _runs_in_turn(model.eval(), x)


def test_a_new_layer_ends_what_was_learned():
    model, x = _wrapped(lambda m, x: m.a(m.b(x))), torch.randn(8, 3)
    model(x)
    model.core_model.b = nn.Softmax(0)
    assert_close(model(x), _definition(model, x))


def test_a_new_setting_is_checked_but_a_schedule_or_a_counter_is_not_for_long():
    passes = itertools.count()

    def forward(m, x):
        next(passes)
        m.calls += 1
        return m.a(x) + m.share * m.b(x).mean(0)

    model, x = _wrapped(forward), torch.randn(8, 3)
    core, counts = model.core_model, []
    core.calls = 0
    for core.share in (0.0, 0.0, 0.5, 0.0, *torch.rand(6).tolist()):
        before = next(passes)
        y = model(x)
        counts.append(next(passes) - before - 1)
        assert_close(y, _definition(model, x))
    assert (counts[:4], counts[-3:]) == ([6, 1, 9, 1], [4] * 3)


@dataclasses.dataclass
class _Config:
    is_centred: bool


@pytest.mark.parametrize("kind", [_Config, types.SimpleNamespace, dict])
def test_a_changed_config_is_checked(kind):
    def forward(m, x):
        is_centred = m.config["is_centred"] if kind is dict else m.config.is_centred
        return m.b(m.a(x) - m.a(x).mean(0)) if is_centred else m.b(m.a(x))

    model, x = _wrapped(forward), torch.randn(8, 3)
    config = model.core_model.config = kind(is_centred=False)
    assert not _runs_in_turn(model, x)
    (config if kind is dict else vars(config))["is_centred"] = True
    assert_close(model(x), _definition(model, x))


def test_a_later_hook_is_checked():
    model, x = _wrapped(lambda m, x: m.b(m.a(x))), torch.randn(8, 3)
    assert not _runs_in_turn(model, x)
    with model.core_model.a.register_forward_hook(lambda _, __, y: y - y.mean(0)):
        views = [linstack.member_view(model.core_model, member) for member in range(4)]
        assert_close(
            model(x), torch.cat([view(rows) for view, rows in zip(views, x.chunk(4), strict=True)])
        )
    assert not _runs_in_turn(model, x)


def test_a_cache_that_grows_is_not_checked_for_long():
    passes = itertools.count()
    model, x = _wrapped(lambda m, x: (next(passes), m.a(x))[1]), torch.randn(8, 3)
    cache = model.core_model.cache = {}
    for step in range(8):
        cache[step], before = step, next(passes)
        model(x)
    assert next(passes) - before - 1 == 1


def test_a_model_that_runs_only_member_by_member():
    def forward(m, x):
        y = m.a(x) + torch.ones(6, 3)[: len(x)]
        return y.T, y.sum()

    model, x = _wrapped(forward, training=False), torch.randn(3, 3)
    turned, sums = zip(*(member(x) for member in linstack.unstack(model)), strict=True)
    assert_close(model(x), (torch.cat(turned, 1), sum(sums)))


def _in_chunks(m, x):
    return torch.cat([m.a(chunk) for chunk in x.flatten(0, 1).split(64)])


@pytest.mark.parametrize("shape", [(128, 1, 3), (8, 32, 3), (7, 4, 3)])
def test_other_sizes_are_checked(shape):
    model, x = _wrapped(_in_chunks), torch.randn(shape)
    assert not _runs_in_turn(model, torch.randn(8, 4, 3))
    assert_close(model(x), _definition(model, x))


@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode])
def test_a_router_that_is_even_by_luck_vouches_for_nothing(context):
    def forward(m, x):
        (rows,) = torch.where(x[:, 0] > 0)
        return x.index_add(0, rows, m.a(x[rows].sin()))

    model, x = _wrapped(forward, 2), torch.randn(8, 3).abs()
    with context():
        model(x)
        x[:2] *= -1
        assert_close(model(x), _definition(model, x))


def test_a_warm_up_on_equal_rows_vouches_for_nothing():
    model, x = _wrapped(lambda m, x: m.a(x.flip(0))), torch.randn(8, 3)
    model(torch.zeros(8, 3))
    assert_close(model(x), _definition(model, x))


@pytest.mark.slow
@pytest.mark.parametrize("forward", [SOUND["plain"], _siamese], ids=["together", "in turn"])
@pytest.mark.parametrize("way", ["eager", "reentrant", "checkpoint", "compiled"])
def test_a_small_batch_trains_the_members_in_rotation(forward, way):
    torch.compiler.reset()
    model, x = _wrapped(forward, 5), torch.randn(2, 3, requires_grad=True)
    run = {
        "eager": model,
        "reentrant": lambda x: checkpoint(model, x, use_reentrant=True),
        "checkpoint": lambda x: checkpoint(model, x, use_reentrant=False),
        "compiled": _compiled(model),
    }[way]
    for members in ([0, 1], [2, 3], [4, 0], [1, 2]):
        twin = copy.deepcopy(model.core_model)
        twin.zero_grad()
        model.zero_grad()
        y = run(x)
        views = [linstack.member_view(twin, member) for member in members]
        expected = torch.cat([view(row) for view, row in zip(views, x.split(1), strict=True)])
        assert_close(y, expected)
        y.sin().sum().backward()
        expected.sin().sum().backward()
        assert_close(model.core_model.a.r_group.grad, twin.a.r_group.grad)


def _with_a_loss(run, m, x):
    y = run(m, x)
    return {"y": y, "turned": y.transpose(0, 1), "loss": y.square().mean()}


def _plain(m, x):
    return m.a(x)


@pytest.mark.slow
@pytest.mark.parametrize("run", [_plain, _siamese])
@pytest.mark.parametrize("combine", ["stack", "mean"])
def test_combine(combine, run):
    model = _wrapped(functools.partial(_with_a_loss, run), training=False, combine=combine)
    x = torch.randn(5, 20, 3)
    each = [member(x) for member in linstack.unstack(model)]
    expected = {"y": torch.stack([own["y"] for own in each], 1)}
    expected["turned"] = expected["y"].permute(2, 0, 1, 3)
    if combine == "mean":
        expected = {"y": expected["y"].mean(1), "turned": expected["turned"].mean(2)}
    expected["loss"] = torch.stack([own["loss"] for own in each]).mean()
    torch.compiler.reset()
    for same in (model, pickle.loads(pickle.dumps(model)), copy.deepcopy(model), _compiled(model)):
        assert_close(same(x), expected)
    assert_close(torch.export.export(model, (x,)).module()(x), expected)
    assert model.train()(x)["y"].shape == x.shape
    torch.save(model, file := io.BytesIO())
    assert b"linstack._" not in file.getvalue()


def test_what_cannot_be_combined_raises():
    with pytest.raises(ValueError, match=r"combine to be .* got 'sum'"):
        _wrapped(_siamese, combine="sum")
    for name, message in (("classes", "mean of a torch.int64"), ("a distribution", "a Normal")):
        with pytest.raises(ValueError, match=message):
            _wrapped(SOUND[name], training=False, combine="mean")(torch.randn(5, 3))
    with pytest.raises(ValueError, match="cannot combine a list"):
        _wrapped(lambda m, x: list(m.a(x)), training=False, combine="mean")(torch.randn(5, 3))


def test_a_first_tensor_that_may_not_be_the_batch_is_not_shared_out():
    class Curve(nn.Sequential):
        def forward(self, times, x):
            return self[0](x) * times

    core, inputs = linstack.convert(Curve(nn.Linear(3, 1)), 4), (torch.rand(12), torch.rand(8, 3))
    with pytest.raises(ValueError, match=r"the 12 rows of the first.*untiled"):
        BatchEnsemble(core, 4)(*inputs)
    assert_close(BatchEnsemble(core, 4, untiled="times")(*inputs), core(*inputs))


def _traced(model, x):
    return torch.jit.trace(model, x)


def _exported(strict):
    def export(model, x):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*side effects")  # Those of `functional_call`.
            return torch.export.export(model, (x,), strict=strict).module()

    return export


def _as_a_function(model, x):
    return lambda x: torch.func.vjp(model, x)[0]


@pytest.mark.slow
@modes
@pytest.mark.parametrize(
    "transform",
    [
        _exported(False),
        _exported(True),
        _as_a_function,
        pytest.param(_traced, marks=pytest.mark.torchscript),
    ],
)
def test_where_it_cannot_check_it_runs_member_by_member(transform, training):
    model, x = _wrapped(MIXING["reversed and back"], training=training), torch.randn(11, 3)
    assert_close(transform(model, x)(x + 1), _definition(model, x + 1))


def test_in_training_a_single_row_before_the_batch_broadcasts():
    row, x = torch.randn(1, 3), torch.randn(8, 3)
    assert _wrapped(lambda m, row, x: m.a(x + row))(row, x).shape == x.shape


def test_a_faint_parameter_keeps_its_sign():
    model = _wrapped(lambda m, x: torch.distributions.Normal(m.a(x), m.gate).mean)
    nn.init.constant_(model.core_model.gate, 1e-3)
    assert model(torch.randn(8, 3)).shape == (8, 3)


def test_arguments_need_not_be_copyable():
    assert not _runs_in_turn(
        _wrapped(lambda m, x, lock: m.a(x)), torch.randn(8, 3), threading.Lock()
    )


def test_memory_that_something_else_manages_is_not_touched():
    model, x = _wrapped(SOUND["plain"]), torch.randn(8, 3)
    model.core_model.freed = torch.ones(1 << 20)
    model.core_model.freed.untyped_storage().resize_(0)
    model(x)
    model.core_model.gate.ds_id = 0  # as DeepSpeed marks what it shards
    model(x[:4])
    with pytest.raises(ValueError, match="its sharding exchanges the memory"):
        model.eval()(x)


def test_a_model_that_cannot_run_shows_its_own_error_and_is_checked_later():
    model = _wrapped(_siamese)
    with pytest.raises(RuntimeError, match=r"got \(\d+, 4\)"):
        model(torch.randn(8, 4))
    assert _runs_in_turn(model, torch.randn(8, 3))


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
    model = _wrapped(_siamese, training=training)
    inputs = x.sin() if "computed" in name else x
    if "checkpoint" not in name or torch.__version__ >= "2.12":  # 2.11 refuses `functional_call`.
        assert_close(COMPILERS[name](model)(x), _definition(model, inputs))

    model = _wrapped(SOUND["plain" if "checkpoint" in name else "batch norm"], training=training)
    twin, compiled = copy.deepcopy(model), COMPILERS[name](model)
    assert_close(compiled(x), twin(inputs))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(compiled(x), twin(inputs))
    assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_compiled_model_is_checked_again_at_other_sizes(fullgraph):
    torch.compiler.reset()
    model = _wrapped(SOUND["tokens as rows"])
    compiled = _compiled(model, dynamic=True, fullgraph=fullgraph)
    for x in (torch.randn(8, 5, 3), torch.randn(11, 5, 3)):
        assert_close(compiled(x), _definition(model, x))


def test_a_compiled_model_that_has_no_right_result_raises():
    torch.compiler.reset()
    model = _wrapped(lambda m, x: sum(F.linear(x, layer.weight) for layer in [m.a, m.b]))
    with pytest.raises(ValueError, match=r"reads the weight of a \(BatchLinear\)"):
        _compiled(model)(torch.randn(8, 3))


@dataclasses.dataclass
class Batch:
    x: torch.Tensor


Pair = collections.namedtuple("Pair", "x name")


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.12", reason="its Dynamo cannot copy a dataclass")
def test_compiled_arguments_in_containers():
    torch.compiler.reset()
    model, x = _wrapped(lambda m, batch: _siamese(m, batch.x)), torch.randn(8, 3)
    expected = model(Batch(x + 1))
    assert_close(_compiled(model)(Batch(x + 1)), expected)
    assert_close(_compiled(lambda: model(Pair(x + 1, "a")))(), expected)
    assert_close(_compiled(lambda: model(Batch(x + 1)))(), expected)


@pytest.mark.slow
def test_the_check_does_not_load_the_compiler():
    script = """
import sys, torch, linstack
linstack.BatchEnsemble(linstack.BatchLinear(3, 3, 2), 2)(torch.randn(4, 3))
print("torch._dynamo" in sys.modules)
"""
    assert run_python("-c", script).strip() == "False"


@modes
def test_a_view_of_a_wrapper_is_checked_too(training):
    model, x = _wrapped(_siamese, training=training), torch.randn(6, 3)
    assert_close(linstack.member_view(model, [3, 1])(x), linstack.select_members(model, [3, 1])(x))


def test_parameters_that_have_become_attributes_as_under_data_parallel():
    model, x = _wrapped(_siamese), torch.randn(8, 3)
    expected, layer = _definition(model, x), model.core_model.a
    for name in ("r_group", "s_group", "bias"):
        tensor = getattr(layer, name).clone()
        delattr(layer, name)
        setattr(layer, name, tensor)
    assert_close(model(x), expected)
