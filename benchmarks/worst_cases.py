"""Times a bare `accelerate` on seeded random models, and reports the worst ratios."""

import argparse
import copy
import statistics
import warnings
from pathlib import Path

import torch
from torch import nn
from tqdm import tqdm

import linstack

from . import machine, report, timing
from .candidate import OURS, Candidate
from .random_models import Draw, awkward, draw

_MODES = {"inference": "forward", "training": "train"}
# Among hundreds of brief timings the worst are noise. So those below this are timed again for ten
# times as long, and the second figure stands, whether it is better or worse.
_DOUBTFUL = 0.95


def _candidate(model: nn.Module, drawn: Draw, mode: str) -> Candidate:
    model.train(mode == "training")
    x, trains = drawn.x, drawn.trains
    if mode == "inference":
        return Candidate(model, x, [])
    if trains == "input":
        x = x.detach().requires_grad_()
        return Candidate(
            model, x, [], train=lambda: torch.autograd.grad(model(x).square().mean(), x)
        )

    def loss(x: torch.Tensor) -> torch.Tensor:
        if trains == "weights":
            return model(x).square().mean()
        y = model(x := x.detach().requires_grad_())
        (slopes,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return y.square().mean() + slopes.square().mean()

    optimizer = torch.optim.Adam(model.parameters(), 1e-6, fused=True)
    return Candidate(loss, x, [], optimizer=optimizer)


def check(text: str, ours: nn.Module, plain: nn.Module, x: torch.Tensor) -> None:
    """The same seeded run: the result, and the numbers that torch draws next."""
    found = []
    for model in (ours, plain, copy.deepcopy(plain).double()):
        torch.manual_seed(0)
        found.append((model(x.to(next(model.parameters(), x).dtype)).detach(), torch.rand(3)))
    errors = [(y - found[2][0]).norm() for y, _ in found[:2]]
    if errors[0] > 10 * errors[1] + 1e-4 * found[2][0].norm() or not found[0][1].equal(found[1][1]):
        raise AssertionError(f"{text} is wrong: an error of {errors[0]}, not {errors[1]}")


def ratios(drawn: Draw, seconds: float) -> tuple[str, dict[str, float]]:
    found = {}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "linstack found nothing")
        models = {OURS: linstack.accelerate(copy.deepcopy(drawn.model)), "plain": drawn.model}
    check(drawn.text, *models.values(), drawn.x)
    for mode, timed_as in _MODES.items():
        candidates = {name: _candidate(model, drawn, mode) for name, model in models.items()}
        for budget, turns in ((seconds, 5), (10 * seconds, 25)):
            times = timing.median_seconds(candidates, timed_as, budget, turns, burst=0.002)
            found[mode] = times["plain"] / times[OURS]
            if found[mode] >= _DOUBTFUL:
                break
    gradient = "" if drawn.trains == "weights" else f"; gradient: {drawn.trains}"
    return f"{drawn.text}, on {tuple(drawn.x.shape)}{gradient}", found


def _report(results: dict[str, dict[str, float]], count: int) -> str:
    summary, parts = [], []
    for mode in _MODES:
        ranked = sorted((found[mode], text) for text, found in results.items())
        values = [ratio for ratio, _ in ranked]
        shares = [values[int(share * (len(values) - 1))] for share in (0, 0.05, 0.5, 1)]
        summary.append([mode, *(f"{v:.2f}" for v in (*shares, statistics.geometric_mean(values)))])
        worst = [[f"{ratio:.2f}", text] for ratio, text in ranked[:count]]
        parts.append(report.markdown([mode, "model, by its seed"], worst))
    header = ["plain over ours", "worst", "5th percentile", "median", "best", "geometric mean"]
    return "\n\n".join([report.markdown(header, summary), *parts])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks random", description=__doc__)
    add = parser.add_argument
    add("seeds", nargs="*", type=int, help="of single models, in place of a range")
    add("--models", type=int, default=300)
    add("--first", type=int, default=0, help="the first seed")
    add("--seconds", type=float, default=0.04, help="for each model, candidate and mode")
    add("--worst", type=int, default=10, help="how many to list")
    add("--intel-paths", action="store_true", help="as for the tables")
    add("--output", type=Path, help="by default in results/")
    options = parser.parse_args()
    machine.rerun_if_asked(options.intel_paths)
    seeds = options.seeds or range(options.first, options.first + options.models)
    results = dict(
        ratios(draw(seed), options.seconds) for seed in tqdm(seeds, leave=False, disable=None)
    )
    heading = machine.describe(torch.device("cpu"), torch.float32)
    text = "\n\n".join([*heading, f"{len(results)} models", _report(results, options.worst)])
    if not options.seeds:
        chosen = (ratios(drawn, 10 * options.seconds) for drawn in awkward())
        lines = [[name, *(f"{ratio:.2f}" for ratio in found.values())] for name, found in chosen]
        text += "\n\n" + report.markdown(["chosen to be awkward", *_MODES], lines)
    output = options.output or Path(
        "results", "random" + "-intel-paths" * options.intel_paths + ".md"
    )
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(text + "\n")
    print(f"{text}\n\nSaved {output}")
