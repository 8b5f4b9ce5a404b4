"""What the tests of `Ensemble` share."""

import contextlib
import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from linstack import Ensemble
from linstack._op.context import journal
from tests.support import tensors_in

X = torch.linspace(-2, 2, 24).view(6, 4).sin()
both_forms = pytest.mark.parametrize("stacked", [False, True], ids=["list", "stacked"])


def with_a_twin(models, stacked=False):
    """An ensemble of the models, and a list of their copies."""
    models = nn.ModuleList(models)
    twin = copy.deepcopy(models)
    return Ensemble(models, stacked=stacked), twin


def loop(models, *args):
    outputs = zip(*(tensors_in(model(*args)) for model in models), strict=True)
    return [torch.stack(same) for same in outputs]


def step(run, parameters, inputs, seed):
    """The outputs, the gradients of the inputs, and the inputs as the call has left them."""
    inputs = [x.clone().requires_grad_(x.is_floating_point()) for x in inputs]
    random.seed(seed)
    np.random.seed(seed)
    outputs = tensors_in(run(*inputs))
    for parameter in parameters:
        parameter.grad = None
    loss = sum((y * torch.arange(y.numel()).view(y.shape).sin()).sum() for y in outputs)
    if loss.requires_grad:
        loss.backward()
    return outputs, [x.grad for x in inputs], inputs


def assert_members_equal(members, models, **tolerance):
    """In parameters, buffers and gradients."""
    for member, model in zip(members, models, strict=True):
        own = member.state_dict(keep_vars=True)
        for name, expected in model.state_dict(keep_vars=True).items():
            assert_close(own[name].data, expected.data, **tolerance)
            if expected.grad is not None:
                assert_close(own[name].grad, expected.grad, **tolerance)
            elif own[name].grad is not None:
                assert not own[name].grad.any()


@contextlib.contextmanager
def ways():
    """Afterwards the list has "vectorised", or the reason for the loop, for each call."""
    found, journal.notes = [], []
    try:
        yield found
        for note in journal.notes:
            if note.backend == "vmap":
                found.append("vectorised")
            elif "member by member" in (note.reason or ""):
                found.append(note.reason)
    finally:
        journal.notes = None


@contextlib.contextmanager
def vectorised():
    with ways() as found:
        yield
    assert set(found) == {"vectorised"}, found


@contextlib.contextmanager
def looping(reason):
    with ways() as found:
        yield
    assert found
    assert all(reason in each for each in found), found
