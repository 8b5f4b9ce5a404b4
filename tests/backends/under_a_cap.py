"""Runs each op with less and less of a shortage of memory, and prints what became of each try."""

import ctypes
import functools
import resource
from pathlib import Path

import torch

import linstack
from linstack.functional import batch_linear, stacked_linear
from tests.support import results

_M_MMAP_THRESHOLD, _M_ARENA_MAX = -3, -8
# Without these, malloc would serve a large request from what it has reserved already.
ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 16)
ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)

randn, index = torch.randn, torch.randint(4, (20000, 4))
stacked = randn(20000, 4, 4), randn(4, 16, 4), randn(4, 16)
rank_one = randn(2000, 300), randn(300, 300), randn(4, 300), randn(4, 300)
CALLS = {
    "stacks": (stacked_linear, stacked, randn(20000, 4, 16)),
    "routed": (functools.partial(stacked_linear, stack_subset=index), stacked, randn(20000, 4, 16)),
    "logsumexp": (functools.partial(stacked_linear, reduce="logsumexp"), stacked, randn(20000, 16)),
    "rank-1": (batch_linear, rank_one, randn(2000, 300)),
}


def outcome(call, spare):
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used + spare, limits[1]))
    try:
        return results(*call)
    except (MemoryError, RuntimeError) as error:
        if "allocate" not in str(error):
            raise
        return type(error).__name__
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


torch.set_num_threads(3)
for name, call in CALLS.items():
    with linstack.use_backend("aten"):  # which starts torch's threads, but takes none of our memory
        expected = results(*call)
    for spare in range(1 << 18, 16 << 20, 1 << 18):
        with linstack.use_backend("cpu"):
            found = outcome(call, spare)
        if not isinstance(found, str):
            pairs = zip(found, expected, strict=True)
            assert all((got - want).norm() < 1e-4 * want.norm() for got, want in pairs)
            found = "right"
        print(name, found)
