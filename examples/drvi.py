"""Fits scvi-tools' DRVI to 700 blood cells from one seed, plain and accelerated.

The cells are scanpy's `pbmc68k_reduced`, from Zheng et al. (2017) and 10x Genomics.
"""

import argparse
import multiprocessing
import resource
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

import linstack


class Fit(NamedTuple):
    losses: list[float]
    seconds: float
    added_mib: float


def load_cells() -> Any:
    import scanpy

    cells = scanpy.datasets.pbmc68k_reduced()
    totals = cells.obs["n_counts"].to_numpy()[:, None]
    counts = np.round(np.expm1(cells.raw.X.toarray()) * totals / 1e4).astype(np.float32)
    return scanpy.AnnData(counts, obs=cells.obs)


def peak_mib() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (1 << (20 if sys.platform == "darwin" else 10))


def fit(accelerated: bool, epochs: int) -> Fit:
    import scvi

    warnings.filterwarnings("ignore", module="lightning")
    scvi.settings.seed = 0
    cells = load_cells()
    scvi.external.DRVI.setup_anndata(cells)
    model = scvi.external.DRVI(cells)
    if accelerated:
        linstack.accelerate(model)  # the only change
    before, start = peak_mib(), time.perf_counter()
    model.train(epochs, accelerator="cpu")
    seconds = time.perf_counter() - start
    return Fit(
        model.history["train_loss"].to_numpy(float)[:, 0].tolist(), seconds, peak_mib() - before
    )


def save_plot(fits: dict[str, Fit], path: Path) -> None:
    figure = Figure(figsize=(10, 3.5), layout="constrained")
    losses, seconds, memory = figure.subplots(1, 3, width_ratios=[2, 1, 1])
    for (name, result), style in zip(fits.items(), ("-", "--"), strict=True):
        losses.plot(result.losses, style, label=name)
        seconds.bar(name, result.seconds)
        memory.bar(name, result.added_mib)
    losses.set(xlabel="epoch", ylabel="training loss")
    losses.legend()
    seconds.set(ylabel="seconds")
    memory.set(ylabel="MiB added to the peak")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--plot", type=Path, default="results/drvi.png")
    options = parser.parse_args()

    fits = {}
    for name in ("plain", "accelerated"):
        # A process for each, so that each has its own peak.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            fits[name] = pool.submit(fit, name == "accelerated", options.epochs).result()

    print(f"\nCPU kernel: {linstack.backends().get('cpu', 'none')}")
    print(f"{'':12}{'final loss':>12}{'seconds':>9}{'MiB added to the peak':>23}")
    for name, (losses, seconds, mib) in fits.items():
        print(f"{name:12}{losses[-1]:12.3f}{seconds:9.1f}{mib:23.0f}")
    save_plot(fits, options.plot)
    print(f"Saved {options.plot}")


if __name__ == "__main__":
    main()
