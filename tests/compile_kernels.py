"""Compiles the Triton kernels for a GPU that need not be there, and prints what came of it.

Usage: python -m tests.compile_kernels CAPABILITY
"""

import functools
import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

import linstack
from linstack._backends import gpu
from linstack.functional import batch_linear, stacked_linear

from .support import results


class AbsentGpu:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)


def calls(rows, dtype):
    """Between them, they take every branch that is settled at compile time."""

    def empty(*shape):
        return torch.empty(shape, dtype=dtype)

    index = torch.zeros(rows, 4, dtype=torch.long)
    x, bias = empty(rows, 4, 256), empty(4, 256)
    rank_one = empty(256, 256), empty(4, 256), empty(4, 256), bias
    return [
        (batch_linear, {}, (empty(rows, 256), *rank_one)),
        (stacked_linear, {"reduce": "logsumexp"}, (x, empty(4, 256, 256), bias)),
        (stacked_linear, {"stack_subset": index}, (x, empty(4, 256, 256), bias)),
        (batch_linear, {"member_dim": -2}, (x, *rank_one)),
        (stacked_linear, {"reduce": "logsumexp"}, (empty(rows, 4, 32), empty(100, 32))),
        (stacked_linear, {"reduce": "sum"}, (empty(rows, 4, 17), empty(4, 100, 17))),
    ]


def main():
    compiled = {}

    def compile_only(kernel, grid):
        def run(*arguments, **constants):
            binary = kernel.warmup(*arguments, grid=grid, **constants)
            compiled[binary.hash] = binary.name, binary.metadata.shared

        return run

    def train(rows, dtype, count=None):
        for function, options, operands in calls(rows, dtype)[:count]:
            function = functools.partial(function, **options)
            results(function, operands, torch.empty_like(function(*operands)))

    triton.runtime.driver.set_active(AbsentGpu())
    triton.JITFunction.__getitem__ = compile_only
    gpu.runs_on = lambda: "interpreter"  # so that it accepts CPU tensors
    with linstack.use_backend("triton"):
        train(64, torch.float32)
        train(64, torch.bfloat16)
        before = len(compiled)
        for rows in (2, 7, 100, 1000, 4096):
            train(rows, torch.bfloat16)
        recompiled = len(compiled) - before
        train(64, torch.float16, 2)
        torch.set_float32_matmul_precision("high")
        train(64, torch.float32, 2)
    print(json.dumps({"kernels": list(compiled.values()), "recompiled": recompiled}))


if __name__ == "__main__":
    main()
