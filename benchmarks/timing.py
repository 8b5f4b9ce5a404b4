"""Checks each candidate's result, then times the candidates in turn."""

import gc
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor

from .candidate import Candidate, Case

MODES = ("forward", "train")
_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 3e-2}


def check(name: str, candidate: Candidate, case: Case) -> None:
    """Compare the output and the input's gradient with float64."""
    if candidate.is_floor:
        return
    x, exact_x = candidate.x.detach().requires_grad_(), candidate.x.double().requires_grad_()
    torch.manual_seed(0)  # a whole model draws noise
    with candidate.context():
        y = (candidate.without_noise or candidate.call)(x)
    torch.manual_seed(0)
    exact = case.expected(exact_x)
    dy = torch.randn_like(y)
    gradients = torch.autograd.grad(y, x, dy) + torch.autograd.grad(exact, exact_x, dy.double())
    for got, want in ((y, exact), gradients):
        difference = got - want
        if candidate.without_noise and got.dim():
            # Among millions of ReLUs, rounding flips a few. That changes their rows' gradients.
            worst_rows = difference.flatten(1).norm(dim=1).topk(len(got) // 32).indices
            difference[worst_rows] = 0
        error = difference.norm() / want.norm()
        if got.shape != want.shape or not error < (case.tolerance or _TOLERANCE[x.dtype]):
            raise AssertionError(f"{name} is wrong: relative error {error:.1e}")


def step(candidate: Candidate, mode: str) -> Callable[[], object]:
    """One forward pass, or one forward and backward pass with every gradient."""
    call = candidate.call
    if mode == "forward":
        return lambda: call(candidate.x)
    if candidate.train:
        return candidate.train
    if optimizer := candidate.optimizer:
        return lambda: (optimizer.zero_grad(), call(candidate.x).backward(), optimizer.step())
    x = candidate.x.detach().requires_grad_()
    wanted = [x, *candidate.parameters]
    # In the output's own layout, as an activation after the layer would send it back.
    with candidate.context():
        dy: Tensor = torch.randn_like(call(x))
    return lambda: torch.autograd.grad(call(x), wanted, dy, allow_unused=True)


def _seconds(function: Callable[[], object], repeats: int, on_gpu: bool) -> float:
    if on_gpu:
        begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda.synchronize()
        begin.record()
    start = time.perf_counter()
    for _ in range(repeats):
        function()
    if not on_gpu:
        return (time.perf_counter() - start) / repeats
    end.record()
    end.synchronize()
    return begin.elapsed_time(end) / 1e3 / repeats


def median_seconds(
    candidates: dict[str, Candidate],
    mode: str,
    budget: float,
    least_turns: int,
    burst: float = 0.004,
) -> dict[str, float]:
    """The median time of a step. `budget` is the seconds to spend on each candidate."""
    steps = {name: step(candidate, mode) for name, candidate in candidates.items()}

    def turn(name: str, repeats: int) -> float:
        candidate = candidates[name]
        with candidate.context(), torch.set_grad_enabled(mode == "train"):
            return _seconds(steps[name], repeats, candidate.x.is_cuda)

    for name in steps:
        turn(name, 1)
    repeats = {name: max(1, round(burst / turn(name, 2))) for name in steps}
    samples: dict[str, list[float]] = {name: [] for name in steps}
    order = list(steps)
    deadline = time.perf_counter() + budget * len(steps)
    gc.disable()
    try:
        while len(samples[order[0]]) < least_turns or time.perf_counter() < deadline:
            # Shuffled, so that no candidate always inherits the same one's caches and heap.
            for position in torch.randperm(len(order)).tolist():
                name = order[position]
                samples[name].append(turn(name, repeats[name]))
    finally:
        gc.enable()
    return {name: statistics.median(times) for name, times in samples.items()}
