"""Models as people write them, with no thought of ensembles. Each row of `ZOO` builds some."""

import copy
import dataclasses
import functools
import itertools
import random
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.distributions import Normal
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import linstack
from tests.support import HAS_TORCHSCRIPT

ROWS = 6


class Critic(nn.Module):
    """In the style of CleanRL: activations are functions, and `dim=1` means the features."""

    def __init__(self, width=8):
        super().__init__()
        self.fc1, self.fc2, self.fc3 = nn.Linear(5, width), nn.Linear(width, 7), nn.Linear(7, 1)

    def forward(self, observation, action):
        x = torch.cat([observation, action], 1)
        x = F.relu(self.fc1(x))
        x = F.relu(self.fc2(x))
        return self.fc3(x)


class LinearWithANorm(nn.Linear):
    """In the style of TD-MPC2: a subclass of `nn.Linear`, and steps that work in place."""

    def __init__(self, inputs, outputs, p=0.0):
        super().__init__(inputs, outputs)
        self.norm, self.activation = nn.LayerNorm(outputs), nn.Mish(inplace=True)
        self.dropout = nn.Dropout(p, inplace=True)

    def forward(self, x):
        return self.activation(self.norm(self.dropout(super().forward(x))))


class Made(nn.Module):
    """A model whose `forward` is `function(self, *inputs)`. It has a layer `a` and a layer `b`."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function, self.a, self.b = function, nn.Linear(4, 4), nn.Linear(4, 4)
        for name, part in parts.items():
            if name.startswith("buffer"):
                self.register_buffer(name, part)
            else:
                setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def cnn():
    return nn.Sequential(
        *(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        *(nn.Conv2d(4, 6, 2, groups=2, padding="valid"), nn.AvgPool2d(1), nn.Flatten()),
        nn.Linear(24, 3),
    )


def transformer(p=0.0):
    layer = nn.TransformerEncoderLayer(8, 2, 16, p, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)
    return nn.Sequential(nn.Embedding(9, 8, padding_idx=0), encoder, nn.Linear(8, 9))


def with_statistics():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 2))


def _tied():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9, bias=False))
    model[1].weight = model[0].weight
    return model


def _held_twice():
    model = Made(lambda m, x: m.last(m.layers[0](x)))
    model.layers, model.last = [model.a], lambda x: model.b(x)
    return model


def _branches(m, x):
    h = m.a(x)
    return m.b(h) if h.sum() > 0 else -h


def _used_twice(m, x):
    h = m.a(x)
    g = F.relu(h)
    return m.b(g).relu_() + h, g


def _changes_modes(m, x):
    with torch.no_grad():
        target = m.b(m.a(x).tanh())
    with torch.autocast("cpu", enabled=False):
        h = m.a(x)
    with torch.no_grad():
        fixed = F.relu(h)
    return h * target + fixed


def _writes_later(m, x):
    h = x * m.a.bias
    y = m.b(h.detach())
    with torch.no_grad():
        z = m.b(h)
    h += 1
    return h + z, y.detach()


def _averages(m, x):
    h = m.a(x)
    m.buffer = 0.9 * m.buffer + 0.1 * h.detach().mean(0)
    m.buffer_2.mul_(0.5).add_(h.detach().std(0))
    return h * m.buffer_2 - m.buffer


def _counts(m, x):
    m.calls += 1
    return m.a(x) * m.calls


def _carries(m, x):
    h = m.a(x) if m.last is None else m.a(x + m.last)
    m.last = h.detach()
    return h


def _remembers(m, x):
    m.history.append(m.a(x).detach())
    return m.b(torch.stack(m.history).mean(0))


def _recurs(m, x):
    y, state = m.rnn(m.norm(x), m.state)
    m.state = tuple(part.detach() for part in state)
    return m.a(y)


def _limits_its_weight(m, x):
    m.a.weight.data = torch.renorm(m.a.weight.data, 2, 0, 0.3)
    return m.a(x)


def _clamps_its_weight(m, x):
    with torch.no_grad():
        m.a.weight.clamp_(-0.2, 0.2)
    return m.b(m.a(x))


def _halves_a_gradient(m, x):
    h = m.a(x)
    if h.requires_grad:
        h.register_hook(lambda gradient: gradient / 2)
    return m.b(h)


def _differentiates(m, x):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return torch.autograd.grad(m.b(m.a(x).tanh()).sum(), x, create_graph=True)[0]


def _catches(m, x):
    h = m.a(x)
    try:
        return h / h.max().item()
    except RuntimeError:
        return h


def _seeds_itself(m, x):
    with torch.random.fork_rng():
        torch.manual_seed(7)
        return m.a(x) + torch.randn(4)


def _builds_a_mask(m, x):
    mask = torch.ones(4)
    mask[1] = 0
    return m.a(x * mask.mul_(2))


def _writes_through_a_view(m, images):
    y = m.conv(images)
    y.view(len(y), -1).relu_()
    return y


def _in_arrays(m, x):
    m.notes["seen"][0] += 1
    m.notes["sum"] += m.a(x).detach().sum()
    return m.a(x) * m.notes["seen"][0] + m.notes["sum"].clone()


class _Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def _gated(x: torch.Tensor):
    return x * x.size(0)


@dataclasses.dataclass
class Prediction:
    mean: torch.Tensor
    extras: dict


def _hooked():
    model = Made(lambda m, x: m.b(m.a(x)))
    model.a.register_forward_hook(lambda module, args, y: y * model.b.bias)
    return model


def _with(change):
    model = Made(lambda m, x: m.b(m.a(x)))
    change(model.a)
    return model


class _Helper:
    def __init__(self, layer):
        self.layer, self.last = layer, 0

    def __call__(self, x):
        y = self.layer(x + self.last)
        self.last = y.detach()
        return y


def _with_a_helper():
    model = Made(lambda m, x: m.helper(x))
    model.helper = _Helper(model.a)
    return model


def _around(trunk):
    return lambda: nn.Sequential(trunk, nn.Linear(4, 2))


def _sums(m, x):
    return m.a(x) + m.buffer.add_(m.b(x).detach().mean(0))


def _tied_through_memory():
    model = Made(lambda m, x: m.b(m.a(x)))
    model.b.weight = nn.Parameter(model.a.weight.t())
    return model


def _one_after_another(build):
    return lambda: functools.partial(next, map(build, itertools.count()))


def _configured(k):
    config = SimpleNamespace(path=f"run-{k}", gain=2.0, sizes=[4, 4])
    return Made(lambda m, x: m.a(x) * m.config.gain * len(m.config.sizes), config=config)


def _of_width(k):
    return nn.Sequential(nn.Linear(4, 3 + k), nn.Linear(3 + k, 2))


def _with_one_count():
    count = itertools.count()
    return lambda: Made(lambda m, x: m.a(x) * min(next(m.count), 20), count=count)


def _counts_in_a_closure():
    calls = 0

    def count():
        nonlocal calls
        return (calls := calls + 1)

    return Made(lambda m, x: m.a(x) * m.count(), count=count)


def _draws_from_a_generator(m, x):
    return m.a(x) + torch.randn(4, generator=torch.Generator().manual_seed(3))


def _fills_a_scalar(m, x):
    return m.a(x) * torch.tensor(5.0).index_fill(0, torch.tensor([0]), m.b.bias[0].detach())


class Case(NamedTuple):
    builder: object  # It returns a function that builds one model.
    inputs: object = lambda: (torch.randn(ROWS, 4),)
    told: str | None = None  # Why it cannot be vectorised in training.

    def models(self, count=3):
        """Two equal lists. `deepcopy` would leave closures pointing at the first."""
        found = []
        for _ in range(2):
            torch.manual_seed(1)
            build = self.builder()
            found.append([build() for _ in range(count)])
        return found


def _of(build, *rest, **options):
    return Case(lambda: build, *rest, **options)


def _made(function, told=None, **parts):
    return _of(lambda: Made(function, **copy.deepcopy(parts)), told=told)


def _tokens():
    return (torch.randint(9, (ROWS, 5)),)


def _images():
    return (torch.randn(ROWS, 1, 8, 8),)


def _attends(m, x):
    padding = torch.tensor([[False, False, True]]).expand(2, -1)
    memory = x.view(3, 2, 4)
    return m.attention(m.a(x).view(3, 2, 4), memory, memory, key_padding_mask=padding)


ZOO = {
    "critic": _of(Critic, lambda: (torch.randn(ROWS, 3), torch.randn(ROWS, 2))),
    "subclass": _of(lambda: nn.Sequential(LinearWithANorm(4, 8), nn.Linear(8, 2))),
    "one row": _of(lambda: nn.Sequential(LinearWithANorm(4, 8)), lambda: (torch.randn(4),)),
    "no rows": _of(lambda: LinearWithANorm(4, 8), lambda: (torch.randn(0, 4),)),
    "cnn": _of(cnn, _images),
    "transformer": _of(transformer, _tokens),
    "cross attention": _of(
        lambda: Made(_attends, attention=nn.MultiheadAttention(4, 2, add_bias_kv=True))
    ),
    "tied": _of(_tied, _tokens),
    "matrix": _of(lambda: Made(lambda m, x: x @ m.w, w=nn.Parameter(torch.randn(4, 4)))),
    "own constant": _of(lambda: Made(lambda m, x: m.a(x @ m.w), w=torch.randn(4, 4))),
    "held twice": _of(_held_twice),
    "used twice": _made(_used_twice),
    "modes": _made(_changes_modes),
    "later write": _made(_writes_later),
    "computed weight": _made(lambda m, x: F.linear(x, m.b(m.a(x)))),
    "structures": _made(lambda m, x: (Prediction(m.a(x), {"x": x, "none": None}), [m.a.bias, 3])),
    "buffers": _made(
        _averages, "its own attributes", buffer=torch.zeros(4), buffer_2=torch.ones(4)
    ),
    "counter": _made(_counts, "its own attributes", calls=0),
    "carried tensor": _made(_carries, "its own attributes", last=None),
    "last column": _made(lambda m, x: m.a(x).select_scatter(m.b(x)[:, 0], 1, -1), "select_scatter"),
    "own mask": _made(_builds_a_mask),
    "clamped weight": _made(_clamps_its_weight, "writes to weight of Linear"),
    "weight norm": _of(lambda: _with(parametrizations.weight_norm)),
    "pruned": _of(
        lambda: _with(lambda layer: prune.l1_unstructured(layer, "weight", 0.5)), told="a hook"
    ),
    "shared trunk": Case(lambda: _around(nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True)))),
    "shared statistics": Case(lambda: _around(nn.BatchNorm1d(4)), told="shared by them"),
    "shared counter": Case(lambda: _around(Made(_counts, calls=0)), told="shared module"),
    "lstm": _of(
        lambda: Made(_recurs, rnn=nn.LSTM(4, 4), norm=nn.BatchNorm1d(4), state=None),
        told="its own attributes",
    ),
    "branch": _made(_branches, "(branches on the values|different calls)"),
    "caught error": _made(_catches, "different calls"),
    "cumulative average": _of(
        lambda: nn.BatchNorm1d(4, momentum=None), told="reads them into Python"
    ),
    "spectral norm": _of(lambda: _with(parametrizations.spectral_norm), told="vmap cannot run"),
    "list": _made(_remembers, "its own attributes", history=[]),
    "arrays": _made(
        _in_arrays, "its own attributes", notes={"seen": np.zeros(1), "sum": torch.zeros(())}
    ),
    "limited weight": _made(_limits_its_weight, "(vmap cannot run|writes to weight)"),
    "gradient hook": _made(_halves_a_gradient, "register_hook"),
    "own gradient": _made(_differentiates, "requires_grad_"),
    "transform": _made(lambda m, x: torch.vmap(m.a)(x), "torch.func"),
    "function": _made(lambda m, x: _Reverse.apply(m.a(x)), "vmap cannot run"),
    "checkpoint": _made(
        lambda m, x: checkpoint(m.b, m.a(x), use_reentrant=False), "(checkpointing|_Noop)"
    ),
    "reentrant": _made(lambda m, x: checkpoint(m.b, m.a(x), use_reentrant=True), "vmap cannot"),
    "written input": _made(lambda m, x: m.a(x.detach().mul_(2).clone()), "changes an argument"),
    "written view": _of(
        lambda: Made(_writes_through_a_view, conv=nn.Conv2d(1, 2, 3)), _images, "through a view"
    ),
    "python's random": _made(lambda m, x: m.a(x) * random.random(), "another generator"),
    "numpy's random": _made(lambda m, x: m.a(x) * np.random.rand(), "another generator"),
    "own generator": _made(
        lambda m, x: m.a(x) * m.generator.random(),
        "generator of Made",
        generator=np.random.default_rng(0),
    ),
    "idle generator": _made(lambda m, x: m.a(x), generator=np.random.default_rng(0)),
    "own objects": _of(
        lambda: Made(lambda m, x: m.a(x) * m.parts["scale"], parts={"scale": torch.randn(4)}),
    ),
    "helper": _of(_with_a_helper, told="its own attributes"),
    "own seed": _made(_seeds_itself, "seeds"),
    "actor": _made(lambda m, x: Normal(m.a(x), m.b(x).exp() * 1e-7).rsample()),
    "group norm": _of(lambda: nn.Sequential(nn.Conv2d(1, 4, 3), nn.GroupNorm(2, 4)), _images),
    "accelerated": _of(
        lambda: linstack.accelerate(nn.Sequential(nn.Linear(4, 40), nn.ReLU(), nn.Linear(40, 9)))
    ),
    "rank one": _of(lambda: linstack.BatchLinear(4, 5, num_estimators=2)),
    "running sum": _made(_sums, buffer=torch.zeros(4)),
    "transposed tie": _of(_tied_through_memory),
    "other rates": Case(_one_after_another(lambda k: Made(lambda m, x: m.a(x), lr=k / 10))),
    "other origins": Case(_one_after_another(_configured)),
    "other leaks": Case(_one_after_another(lambda k: nn.LeakyReLU(k / 9)), told="different calls"),
    "other widths": Case(_one_after_another(_of_width), told="different calls"),
    "other layers": Case(_one_after_another(lambda k: [nn.ReLU, nn.Tanh][k % 2]()), told="differ"),
    "own count": _of(
        lambda: Made(lambda m, x: m.a(x) * next(m.count), count=itertools.count()),
        told="count of Made",
    ),
    "shared count": Case(_with_one_count, told="shared by them"),
    "closure": _of(_counts_in_a_closure, told="its own attributes"),
    "torch's generator": _made(_draws_from_a_generator, "another generator"),
    # Newer versions of torch have mended this rule.
    "own bound": _made(lambda m, x: (x * 1).clamp(x - 1, m.b.bias), "vmap cannot|vectorised"),
    "filled scalar": _made(_fills_a_scalar, "vmap"),
    "bags": _of(lambda: nn.EmbeddingBag(9, 4), _tokens, told="vmap"),
    "hook": _of(_hooked, told="a hook"),
}
if HAS_TORCHSCRIPT:
    ZOO["script"] = _made(lambda m, x: torch.jit.script(_gated)(m.a(x)), "vmap cannot run")
# `stacked=True` refuses these.
CANNOT_BE_STACKED = "transposed tie", "other widths"
