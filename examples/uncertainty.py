"""Trains a deep ensemble of small CNNs, and measures how unsure it is of digits and of noise."""

import argparse

import torch
from digits import load_digits
from torch import nn
from torch.nn import functional as F
from tqdm import trange

import linstack

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--members", type=int, default=5)
parser.add_argument("--epochs", type=int, default=6)
options = parser.parse_args()

torch.manual_seed(0)
(images, labels), _, (test_images, test_labels) = load_digits()
ensemble = linstack.Ensemble(
    nn.Sequential(
        *(nn.Unflatten(1, (1, 28, 28)), nn.Conv2d(1, 8, 5), nn.ReLU(), nn.MaxPool2d(3)),
        *(nn.Flatten(), nn.Linear(512, 64), nn.ReLU(), nn.Linear(64, 10)),
    )
    for _ in range(options.members)
)
optimizer = torch.optim.Adam(ensemble.parameters(), 5e-3)
for _ in trange(options.epochs, unit="epoch"):
    # Each member sees the digits in an order of its own.
    orders = torch.stack([torch.randperm(len(images)) for _ in range(options.members)])
    for rows in orders.split(64, dim=1):
        losses = ensemble.map(
            lambda model, x, y: F.cross_entropy(model(x), y), images[rows], labels[rows], in_dims=0
        )
        optimizer.zero_grad()
        losses.sum().backward()
        optimizer.step()

torch.set_grad_enabled(False)
print("\n                 accuracy  entropy  mutual information")
for name, x in (("digits", test_images), ("shuffled pixels", test_images[:, torch.randperm(784)])):
    each = ensemble.eval()(x).softmax(-1)  # (members, rows, classes)
    mean = each.mean(0)
    entropy = torch.special.entr(mean).sum(-1)
    mutual_information = entropy - torch.special.entr(each).sum(-1).mean(0)
    accuracy = (mean.argmax(-1) == test_labels).float().mean()
    print(f"{name:16} {accuracy:8.1%} {entropy.mean():8.3f} {mutual_information.mean():8.3f}")
