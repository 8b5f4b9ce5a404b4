"""Lets a repeated call on a CPU skip the reading of its modules, which can outlast running them.

    module_key(classes, types of tensors, modules, x) -> (key, tensors, count) | None

This function of the extension looks at x, and at the `count` leading modules that can be part of a
run. The key has their classes, the names and plain values of their attributes, the keys of their
hooks, and the shapes and dtypes of their tensors. So modules with the same key read alike, and
nothing that is remembered can go stale. `tensors` ends with None. There is no key if a reader might
use a value that the key cannot hold, such as an array.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, is_grad_enabled, nn

from .._backends import cpu
from .._backends.run import Call, run
from .._fusing import chains
from .._op import second_order
from .._op.description import Tensors
from .._op.memo import bounded
from .._torch.calls import any_autocast_enabled, autocast_on, mode_of
from .readers import CLASSES_BY_ID, read_run

_PLAIN_TYPES = Tensor, nn.Parameter


class _Way(NamedTuple):
    """How some leading modules run."""

    length: int
    # The positions of those that do anything, or None if the one module could not be read.
    busy: list[int] | None = None
    call: Call | None = None
    tensors_of: Any = None  # It picks the call's tensors from those that come with the key.


# It takes the key, whether gradients are on, and the dtype of autocast. The list is empty until
# such a call has been described.
_memo_under: Callable[[bytes, bool, object], list[_Way | None]] = bounded(lambda *key: [])


def run_first(modules: list[nn.Module], x: Any) -> tuple[int, Any] | None:
    """A number of leading modules and their result, or None if they must be read at each call.

    No backend is forced, and nothing follows the calls of modules.
    """
    extension: Any = cpu.EXTENSION
    if type(x) is not Tensor or not x.is_cpu or type(extension) is str or mode_of(x) != "eager":
        return None
    if (found := extension.module_key(CLASSES_BY_ID, _PLAIN_TYPES, modules, x)) is None:
        return None
    (key, held, count), has_gradients = found, is_grad_enabled()
    memo = _memo_under(key, has_gradients, any_autocast_enabled() and autocast_on(x.device))
    if not memo:
        memo.append(_way_of(modules[:count], x, held, has_gradients))
    if memo[0] is None:
        return None
    length, busy, call, tensors_of = memo[0]
    if busy is None:
        return 1, modules[0](x)
    if call is not None and not has_gradients:
        return length, run(call, x, tensors_of(held))
    if call is not None and not second_order.is_expected(modules[0], x):
        y = chains.run_eagerly(call, x, tensors_of(held))
        return length, second_order.follow(y, modules[0])
    for position in busy:  # They have no hooks.
        x = modules[position].forward(x)
    return length, x


def _way_of(modules: list[nn.Module], x: Tensor, held: Tensors, has_gradients: bool) -> _Way | None:
    """None if the modules must be read at each call."""
    layers, tensors = read_run(modules)
    if not layers:
        return _Way(1)
    if chains.obstacle(x):
        return None
    length, call = len(layers), None
    if tensors:
        length, call = chains.describe_first("eager", x, tensors, layers, has_gradients)
    busy = [position for position in range(length) if layers[position]]
    if call is None:
        return _Way(length, busy)
    positions = {id(tensor): position for position, tensor in enumerate(held)}
    places = [positions.get(id(tensor)) for tensor in tensors[: len(call.op.steps)]]
    if None in places:  # A reader has computed a tensor.
        return None
    pick = operator.itemgetter(*places)
    return _Way(length, busy, call, pick if len(places) > 1 else lambda held: (pick(held),))
