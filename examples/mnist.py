"""Trains one MLP and two kinds of ensemble on 5,000 MNIST digits, and compares calibration."""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from digits import Digits, load_digits
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm import tqdm

import linstack

MEMBERS, BATCH, BINS = 4, 128, 15


class PlainBatchLinear(nn.Module):
    """What one would write in place of `linstack.BatchLinear`, from the same initial values."""

    def __init__(self, layer: linstack.BatchLinear) -> None:
        super().__init__()
        self.weight, self.r, self.s, self.bias = (
            layer.weight,
            layer.r_group,
            layer.s_group,
            layer.bias,
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x.view(MEMBERS, -1, x.shape[1]) * self.r[:, None]
        return (F.linear(x, self.weight) * self.s[:, None] + self.bias[:, None]).flatten(0, 1)


class PlainStacked(nn.Module):
    """Likewise for `linstack.StackedLinearLayer`."""

    def __init__(self, layer: linstack.StackedLinearLayer) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias

    def forward(self, x: Tensor) -> Tensor:
        x = x.transpose(0, 1).expand(MEMBERS, -1, -1)
        return torch.baddbmm(self.bias[:, None], x, self.weight.mT).transpose(0, 1)


class Classifier(nn.Module):
    def __init__(self, layer: Callable[[int, int], nn.Module]) -> None:
        super().__init__()
        self.mlp = nn.Sequential(
            layer(784, 128), nn.ReLU(), layer(128, 128), nn.ReLU(), layer(128, 10)
        )

    def forward(self, images: Tensor) -> Tensor:
        """Logits of shape (images, members, classes)."""
        return self.mlp(images[:, None])

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        logits = self(images)
        return F.cross_entropy(logits.flatten(0, 1), labels.repeat_interleave(logits.shape[1]))


class RankOneClassifier(Classifier):
    def forward(self, images: Tensor) -> Tensor:
        return self.mlp(images.repeat(MEMBERS, 1)).view(MEMBERS, -1, 10).transpose(0, 1)

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.mlp(images), labels)  # the members share out the batch


def rank_one(inputs: int, outputs: int) -> linstack.BatchLinear:
    return linstack.BatchLinear(inputs, outputs, MEMBERS, init="signs")


def stacked(inputs: int, outputs: int) -> linstack.StackedLinearLayer:
    return linstack.StackedLinearLayer(MEMBERS, inputs, outputs)


MODELS = {  # name: (model, L2 penalty)
    "single": (lambda: Classifier(nn.Linear), 0),
    "single, L2 5e-4": (lambda: Classifier(nn.Linear), 5e-4),
    "BatchEnsemble, linstack": (lambda: linstack.accelerate(RankOneClassifier(rank_one)), 0),
    "BatchEnsemble, plain torch": (
        lambda: RankOneClassifier(lambda *sizes: PlainBatchLinear(rank_one(*sizes))),
        0,
    ),
    "4 stacks, linstack": (lambda: linstack.accelerate(Classifier(stacked)), 0),
    "4 stacks, plain torch": (lambda: Classifier(lambda *sizes: PlainStacked(stacked(*sizes))), 0),
}


def train(model: Classifier, digits: Digits, l2: float, epochs: int, progress: tqdm) -> float:
    """Return the seconds that it took."""
    images, labels = digits
    # Adam's weight decay is the gradient of an L2 penalty; AdamW's is not.
    if l2:
        optimizer = torch.optim.Adam(model.parameters(), 2e-3, weight_decay=l2, fused=True)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), 2e-3, fused=True)
    start = time.perf_counter()
    for _ in range(epochs):
        for batch in torch.randperm(len(images)).split(BATCH):
            optimizer.zero_grad()
            model.loss(images[batch], labels[batch]).backward()
            optimizer.step()
        progress.update()
    return time.perf_counter() - start


@torch.no_grad()
def predict(model: Classifier, images: Tensor, temperature: float = 1) -> Tensor:
    return (model(images) / temperature).softmax(-1).mean(1)


def nll(probabilities: Tensor, labels: Tensor) -> float:
    return F.nll_loss(probabilities.log(), labels).item()


def best_temperature(model: Classifier, digits: Digits) -> float:
    candidates = torch.linspace(0.5, 4, 71).tolist()
    return min(candidates, key=lambda t: nll(predict(model, digits[0], t), digits[1]))


def reliability(probabilities: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The size, mean confidence and accuracy of each bin of confidence that is not empty."""
    confidence, guess = probabilities.max(1)
    bins = (confidence * BINS).long().clamp(max=BINS - 1)
    sizes = bins.bincount()
    sums = (bins.bincount(values) for values in (confidence, (guess == labels).float()))
    return sizes[sizes > 0], *((total / sizes)[sizes > 0] for total in sums)


def scores(probabilities: Tensor, labels: Tensor) -> list[float]:
    sizes, confidence, accuracy = reliability(probabilities, labels)
    ece = (sizes * (confidence - accuracy).abs()).sum() / len(labels)
    correct = (probabilities.argmax(1) == labels).float().mean()
    return [correct.item(), nll(probabilities, labels), ece.item()]


def save_plot(predictions: dict[str, list[Tensor]], labels: Tensor, path: Path) -> None:
    figure = Figure(figsize=(6, 6), layout="constrained")
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], ":", color="black", label="perfect calibration")
    for name, runs in predictions.items():
        if "plain torch" not in name:
            sizes, confidence, accuracy = reliability(torch.cat(runs), labels.repeat(len(runs)))
            axes.plot(confidence[sizes >= 15], accuracy[sizes >= 15], "o-", label=name)
    axes.set(xlabel="confidence", ylabel="accuracy", xlim=(0.3, 1), ylim=(0.1, 1))
    axes.set_title("Reliability on the test digits (bins of 15 or more)")
    axes.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=25)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--plot", type=Path, default="results/reliability.png")
    parser.add_argument("--backend", default="cpu")
    options = parser.parse_args()
    training, validation, (images, labels) = load_digits()

    predictions, costs = {}, {}
    total = len(MODELS) * options.seeds * options.epochs
    with linstack.use_backend(options.backend), tqdm(total=total, unit="epoch") as progress:
        for seed in range(options.seeds):
            for name, (build, l2) in MODELS.items():
                progress.set_description(name)
                torch.manual_seed(seed)
                model = build()
                seconds = train(model, training, l2, options.epochs, progress)
                temperatures = {name: 1.0}
                if name == "single":
                    temperatures["single, temperature scaled"] = best_temperature(model, validation)
                for row, temperature in temperatures.items():
                    predictions.setdefault(row, []).append(predict(model, images, temperature))
                    size = sum(p.numel() for p in model.parameters())
                    costs.setdefault(row, []).append([size, seconds])

    runs_on = linstack.backends().get(options.backend, "its choice")
    print(f"\nBackend: {options.backend} ({runs_on}). Means over {options.seeds} seeds.\n")
    print(f"{'model':28}{'accuracy':>9}{'NLL':>7}{'ECE':>7}{'parameters':>12}{'seconds':>9}")
    for name, runs in predictions.items():
        rows = [scores(run, labels) + cost for run, cost in zip(runs, costs[name], strict=True)]
        accuracy, loss, ece, size, seconds = map(statistics.mean, zip(*rows, strict=True))
        print(f"{name:28}{accuracy:9.1%}{loss:7.3f}{ece:7.3f}{size:12,}{seconds:9.2f}")
    save_plot(predictions, labels, options.plot)
    print(f"\nSaved {options.plot}")


if __name__ == "__main__":
    main()
