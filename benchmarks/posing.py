"""Lets other tensors pose as those of a GPU, so that its paths can run where there is none."""

import contextlib
from collections.abc import Iterator
from unittest import mock

import torch

from linstack._backends import cards, gpu
from linstack._backends.cards import Card

from .extensions import planned_anew

H100 = Card(80 << 30, (9, 0))


@contextlib.contextmanager
def posing_as(card: Card) -> Iterator[None]:
    """Make linstack take every device for this card. On a CPU the values are real."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(cards, "described", return_value=card))
        stack.enter_context(mock.patch.object(gpu, "failures", []))
        stack.enter_context(mock.patch.object(torch.Tensor, "is_cpu", property(lambda t: False)))
        stack.enter_context(planned_anew())
        yield
