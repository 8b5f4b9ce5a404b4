"""Times other packages' own `train()` and `fit()`, with and without `auto_accelerate`.

Each run has a fresh process, and the two variants take turns. The data is synthetic.
"""

import argparse
import contextlib
import functools
import io
import logging
import multiprocessing
import statistics
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import numpy as np
import torch

import linstack

from . import machine

# It takes the number of epochs, builds and trains a model, and returns what gives its score.
Fit = Callable[[int], Callable[[], float]]


def _drvi(is_drvi_py: bool, **options: int) -> Fit:
    import drvi
    import scvi

    kind = drvi.model.DRVI if is_drvi_py else scvi.external.DRVI
    scvi.settings.seed = 0
    cells = scvi.data.synthetic_iid(batch_size=711, n_genes=2000)  # An epoch then has ten steps.
    kind.setup_anndata(cells, batch_key="batch")

    def fit(epochs: int) -> Callable[[], float]:
        scvi.settings.seed = 0
        model = kind(cells, **options)
        model.train(epochs, accelerator="cpu", enable_progress_bar=False)
        return lambda: float(model.history["train_loss"].iloc[-1, 0])

    return fit


def _pytabkit() -> Fit:
    from pytabkit import TabM_D_Regressor
    from sklearn.datasets import make_friedman1

    x, y = make_friedman1(6000, 20, noise=1, random_state=0)

    def fit(epochs: int) -> Callable[[], float]:
        model = TabM_D_Regressor(n_epochs=epochs, device="cpu", random_state=0)
        model.fit(x[:4000], y[:4000])
        return lambda: float(np.sqrt(np.mean((model.predict(x[4000:]) - y[4000:]) ** 2)))

    return fit


class Job(NamedTuple):
    prepare: Callable[[], Fit]
    epochs: int
    score: str
    goal: float | None


JOBS = {
    "drvi": Job(functools.partial(_drvi, False), 10, "loss", 3),
    "drvi-128-splits": Job(functools.partial(_drvi, False, n_latent=128), 4, "loss", None),
    "drvi-py": Job(functools.partial(_drvi, True), 10, "loss", None),
    "pytabkit": Job(_pytabkit, 8, "held-out RMSE", 2),
}


def _run(name: str, is_accelerated: bool, epochs: int) -> tuple[float, float]:
    job = JOBS[name]
    warnings.filterwarnings("ignore", "(?!linstack)")
    logging.disable(logging.INFO)
    with contextlib.redirect_stdout(io.StringIO()):
        fit = job.prepare()
        if is_accelerated:
            linstack.auto_accelerate()
        fit(1)  # A process's first steps load much of torch.
        start = time.perf_counter()
        score = fit(epochs)
        return time.perf_counter() - start, score()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks fits", description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"any of {', '.join(JOBS)}; by default, all")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--epochs", type=int, help="in place of each job's own")
    options = parser.parse_args()
    if unknown := set(options.jobs) - set(JOBS):
        parser.error(f"expected jobs among {list(JOBS)}, got {sorted(unknown)}")
    print(*machine.describe(torch.device("cpu"), torch.float32), sep="\n\n", end="\n\n")
    print("| Job | Epochs | Seconds, ours / plain | Times faster | Target | Score, ours / plain |")
    print("|---|---|---|---|---|---|")
    for name in options.jobs or JOBS:
        job, runs = JOBS[name], []
        epochs = options.epochs or job.epochs
        for is_accelerated in (True, False) * options.turns:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                runs.append(pool.submit(_run, name, is_accelerated, epochs).result())
        ours, plain = (statistics.median(s for s, _ in runs[first::2]) for first in (0, 1))
        target = "" if job.goal is None else f"{job.goal}" + " MISSED" * (plain / ours < job.goal)
        print(
            f"| {name} | {epochs} | {ours:.1f} / {plain:.1f} | {plain / ours:.2f} | {target} "
            f"| {job.score} {runs[0][1]:.3f} / {runs[1][1]:.3f} |",
            flush=True,
        )
