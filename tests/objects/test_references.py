"""Layers and tensors that a model reaches other than as its registered children."""

import asyncio
import collections
import copy
import dataclasses
import functools
import logging
import operator
import types
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import linstack
from linstack import BatchEnsemble, convert, unstack

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
Pair = collections.namedtuple("Pair", "layer other")


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    layer: nn.Module


def _call(layer, x):
    return layer(x)


# name: (what holds the layer, how to get a callable back out of it)
HOLDERS = {
    "list": (lambda h: [h], lambda held: held[0]),
    "tuple": (lambda h: (1, (h,)), lambda held: held[1][0]),
    "named tuple": (lambda h: Pair(h, 1), lambda held: held.layer),
    "dict": (lambda h: collections.OrderedDict(a=[h]), lambda held: held["a"][0]),
    "set": (lambda h: {h}, lambda held: next(iter(held))),
    "deque": (lambda h: collections.deque([h]), lambda held: held[0]),
    "object": (lambda h: types.SimpleNamespace(layer=h), lambda held: held.layer),
    "slots": (Slotted, lambda held: held.layer),
    "unregistered module": (lambda h: [nn.Sequential(h)], lambda held: held[0]),
    "method": (lambda h: h.forward, lambda held: held),
    "partial": (lambda h: functools.partial(_call, h), lambda held: held),
    "partial by keyword": (
        lambda h: functools.partial(lambda x, layer: layer(x), layer=h),
        lambda held: held,
    ),
    "closure": (lambda h: lambda x: h(x), lambda held: held),
    "default": (lambda h: lambda x, layer=h: layer(x), lambda held: held),
    "weak reference": (weakref.ref, lambda held: held()),
}


class Holding(nn.Module):
    def __init__(self, hold, take):
        super().__init__()
        self.h = nn.Linear(4, 8)
        self.held, self.take = hold(self.h), take

    def forward(self, x):
        return self.take(self.held)(x)


@pytest.mark.parametrize("name", HOLDERS)
@pytest.mark.parametrize("keep_weights", [True, False])
def test_a_second_reference_leads_to_the_converted_layer(name, keep_weights):
    model, fresh = (convert(Holding(*HOLDERS[name]), 2, keep_weights=keep_weights) for _ in "ab")
    x = torch.randn(6, 4)
    assert torch.equal(model(x), model.h(x))
    fresh.load_state_dict(model.state_dict())
    assert torch.equal(fresh(x), model(x))


@pytest.mark.parametrize("name", HOLDERS)
def test_and_in_a_copy_to_the_copys_own_layer(name):
    ensemble, x = BatchEnsemble(Holding(*HOLDERS[name]), 2, convert_layers=True), torch.randn(6, 4)
    expected = ensemble.eval()(x)
    assert_close(torch.cat([member(x) for member in unstack(ensemble)]), expected)
    for part in (linstack.select_members, linstack.member_view):
        assert_close(part(ensemble, [1])(x), expected[6:])


_GLOBAL = {}


class ThroughAGlobal(nn.Module):
    def __init__(self):
        super().__init__()
        self.h = _GLOBAL["layer"] = nn.Linear(4, 8)
        self.also = [self.h]

    def forward(self, x):
        return _GLOBAL["layer"](x)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (ThroughAGlobal, r"the global _GLOBAL\['layer'\] is the old h"),
        (lambda: Holding(weakref.proxy, lambda held: held), "held is the old h"),
        (lambda: Holding(lambda h: {h: 0.5}, None), "held is the old h"),
        (lambda: Holding(lambda h: [h.bias], None), r"held\[0\] is the old bias of h"),
        (lambda: Holding(lambda h: torch.optim.SGD(h.parameters()), None), "optimizer only after"),
    ],
)
def test_a_reference_that_cannot_be_replaced_is_refused(build, message):
    model = build()
    layer, lists = model.h, [value for value in vars(model).values() if isinstance(value, list)]
    before = [list(each) for each in lists]
    with pytest.raises(ValueError, match=message):
        convert(model, 2)
    assert model.h is layer
    assert all(
        a is b for pair in zip(lists, before, strict=True) for a, b in zip(*pair, strict=True)
    )
    model.other = nn.Linear(4, 8)
    assert type(convert(model, 2, exclude="h").other) is linstack.BatchLinear


def _logger_that_leads_to(value):
    logger, handler = logging.Logger("of a notebook"), logging.NullHandler()
    handler.shell = value
    logger.addHandler(handler)
    return logger


@pytest.mark.parametrize("way_out", [_logger_that_leads_to, lambda v: {"__builtins__": {}, "v": v}])
def test_the_rest_of_the_program_is_no_part_of_the_model(way_out):
    model = Direct()
    outside = [layer := model.enc, torch.optim.Adam(model.parameters())]
    model.way_out = way_out(outside)
    assert type(convert(model, 2).enc) is linstack.BatchLinear
    assert outside[0] is layer


def test_a_model_may_hold_a_running_task():
    async def converted():
        return convert(Holding(lambda h: [h, asyncio.current_task()], None), 2)

    assert type(asyncio.run(converted()).held[0]) is linstack.BatchLinear


def test_a_long_chain_of_objects_and_a_cycle():
    def chain(layer):
        link = [layer]
        for _ in range(5000):
            link = [link]
        link.append(link)
        return link

    link = convert(Holding(chain, None), 2).held
    while isinstance(link, list):
        link = link[0]
    assert type(link) is linstack.BatchLinear


def _decode(h, layer):
    return F.linear(h, layer.weight.t())


class Direct(nn.Module):
    def __init__(self):
        super().__init__()
        self.enc = nn.Linear(4, 3)

    def forward(self, x):
        return F.linear(self.enc(x).tanh(), self.enc.weight.t())


class InALoop(Direct):
    def forward(self, x):
        return sum(F.linear(layer(x), layer.weight.t()) for layer in self.children())


class InAFunction(Direct):
    def forward(self, x):
        return _decode(self.enc(x), self.enc)


class Decoder(nn.Module):
    def forward(self, h, encoder):
        return h @ encoder.weight


class InAnotherModule(Direct):
    def __init__(self):
        super().__init__()
        self.decoder = Decoder()

    def forward(self, x):
        return self.decoder(self.enc(x), self.enc)


class SeenOnlyAsItRuns(Direct):
    def forward(self, x):
        return self.enc(x) @ operator.attrgetter("weight")(self.enc)


@pytest.mark.parametrize("cls", [Direct, InALoop, InAFunction, InAnotherModule, SeenOnlyAsItRuns])
def test_unstack_refuses_a_weight_that_is_used_outside_its_layer(cls):
    model = BatchEnsemble(cls(), 2, convert_layers=True).eval()
    if cls is SeenOnlyAsItRuns:
        model(torch.randn(3, 4))
    for whole in (model, copy.deepcopy(model.core_model)):
        with pytest.raises(ValueError, match=r"weight of .*enc \(BatchLinear\) outside the layer"):
            unstack(whole)


class InABranchNotTaken(Direct):
    def forward(self, x, exact=False):
        return F.linear(x, self.enc.weight) if exact else self.enc(x)


def test_what_the_wrapper_saw_counts_for_more_than_the_code():
    model, x = BatchEnsemble(InABranchNotTaken(), 2, convert_layers=True).eval(), torch.ones(3, 4)
    assert_close(model(x), torch.cat([member(x) for member in unstack(model)]))


class SoundlyTied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(5, 4), nn.Linear(4, 5)
        self.head.weight = self.embedding.weight

    def forward(self, ids):
        hidden = self.embedding(ids) * self.embedding.weight.std()
        if isinstance(self.head.weight, torch.Tensor):
            hidden = hidden.to(self.head.weight.dtype)
        return self.head(hidden)


def test_a_tie_and_a_look_at_the_dtype_are_no_such_use():
    model, ids = BatchEnsemble(SoundlyTied(), 2, convert_layers=True).eval(), torch.arange(3)
    expected = model(ids)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_close(torch.cat([member(ids) for member in unstack(model)]), expected)
