"""Tunes the rate and the decay of an MLP on MNIST digits. All the settings train in one run.

A member stops once its validation loss has not improved for a few epochs, and the run gets cheaper.
"""

import argparse
import copy
import itertools
import math
import time
from pathlib import Path

import torch
from digits import load_digits
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm import tqdm

import linstack

BATCH = 32
Setting = tuple[float, float]  # A rate and a decay.


def shrunk(images: Tensor) -> Tensor:
    return F.avg_pool2d(images.view(-1, 1, 28, 28), 4).flatten(1)


def mlp() -> nn.Module:
    return nn.Sequential(
        nn.Linear(49, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)
    )


def loss_of(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(model(images), labels)


class Record:
    """The best epoch of one setting so far."""

    def __init__(self, model: nn.Module) -> None:
        self.loss, self.epoch, self.epochs_trained = math.inf, 0, 0
        self.state = copy.deepcopy(model.state_dict())

    def note(self, model: nn.Module, loss: float) -> None:
        self.epochs_trained += 1
        if loss < self.loss:
            self.loss, self.epoch = loss, self.epochs_trained
            self.state = copy.deepcopy(model.state_dict())


def sweep(settings: list[Setting], epochs: int, patience: int) -> list[Record]:
    models = linstack.Ensemble([mlp() for _ in settings], stacked=True)
    rates, decays = zip(*settings, strict=True)
    optimizer = linstack.optim.AdamW(models, lr=rates, weight_decay=decays)
    running = records = [Record(model) for model in models]
    for _ in (progress := tqdm(range(epochs), unit="epoch")):
        orders = torch.rand(len(models), len(images)).argsort(1)  # Each member has its own.
        for rows in orders.split(BATCH, 1):
            optimizer.zero_grad()
            models.map(loss_of, images[rows], labels[rows], in_dims=0).sum().backward()
            optimizer.step()
        with torch.no_grad():
            losses = models.map(loss_of, *validation).tolist()
        for record, model, loss in zip(running, models, losses, strict=True):
            record.note(model, loss)
        staying = [at for at, r in enumerate(running) if r.epochs_trained - r.epoch < patience]
        progress.set_postfix(running=len(staying), best=min(record.loss for record in records))
        if not staying:
            break
        if len(staying) < len(running):
            linstack.keep_members_(models, optimizer, staying)
            running = [running[at] for at in staying]
    return records


def seconds_alone(setting: Setting, epochs: int) -> float:
    """The same training of one model in plain torch."""
    model, start = mlp(), time.perf_counter()
    optimizer = torch.optim.AdamW(model.parameters(), setting[0], weight_decay=setting[1])
    for _ in range(epochs):
        for rows in torch.randperm(len(images)).split(BATCH):
            optimizer.zero_grad()
            loss_of(model, images[rows], labels[rows]).backward()
            optimizer.step()
        with torch.no_grad():
            loss_of(model, *validation)
    return time.perf_counter() - start


def plot(records: list[Record], rates: list[float], decays: list[float], path: Path) -> None:
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    panels = {
        "Best validation loss": [min(record.loss, 1) for record in records],
        "Epochs until it stopped": [record.epochs_trained for record in records],
    }
    for axes, (title, values) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        grid = torch.tensor(values).view(len(rates), len(decays)).T
        figure.colorbar(axes.imshow(grid, origin="lower", aspect="auto", norm="log"))
        axes.set(title=title, xlabel="rate", ylabel="weight decay")
        axes.set_xticks(range(len(rates)), [f"{rate:.2g}" for rate in rates], rotation=90)
        axes.set_yticks(range(len(decays)), [f"{decay:.2g}" for decay in decays])
    figure.savefig(path)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rates", type=float, nargs="+", default=torch.logspace(-3.5, -1, 16).tolist())
parser.add_argument("--decays", type=float, nargs="+", default=torch.logspace(-3, 0.5, 8).tolist())
parser.add_argument("--epochs", type=int, default=40)
parser.add_argument("--patience", type=int, default=4)
parser.add_argument("--plot", type=Path, default=Path("sweep.png"))
options = parser.parse_args()
if min(options.epochs, options.patience) < 1:
    parser.error(
        f"expected epochs and patience from 1 up, got {options.epochs}, {options.patience}"
    )

torch.manual_seed(0)
(images, labels), validation, test = ((shrunk(x), y) for x, y in load_digits())
settings = list(itertools.product(options.rates, options.decays))
start = time.perf_counter()
records = sweep(settings, options.epochs, options.patience)
seconds = time.perf_counter() - start

(rate, decay), best = min(zip(settings, records, strict=True), key=lambda pair: pair[1].loss)
model = mlp()
model.load_state_dict(best.state)
accuracy = (model(test[0]).argmax(1) == test[1]).float().mean()
print(f"The best has rate {rate:.2g} and decay {decay:.2g}, after {best.epoch} epochs.")
print(f"It gets {accuracy:.1%} of the test right.")

total = sum(record.epochs_trained for record in records)
sample = min(total, 20)
looped = seconds_alone((rate, decay), sample) * total / sample
print(f"{len(settings)} settings and {total} epochs took {seconds:.1f} s.")
print(f"A loop would take {looped:.1f} s, to judge by {sample} of those epochs.")
plot(records, options.rates, options.decays, options.plot)
print(f"Saved {options.plot}")
