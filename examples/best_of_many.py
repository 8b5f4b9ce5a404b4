"""Trains many ordinary MLPs together, keeps the best few, and takes them out as plain models."""

import argparse

import torch
from digits import load_digits
from torch import nn
from torch.nn import functional as F
from tqdm import trange

import linstack

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--models", type=int, default=16)
parser.add_argument("--keep", type=int, default=3)
parser.add_argument("--epochs", type=int, default=15)
options = parser.parse_args()

torch.manual_seed(0)
(images, labels), (held_out, held_out_labels), (test_images, test_labels) = load_digits()
together = linstack.stack(
    nn.Sequential(
        nn.Linear(784, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, 10)
    )
    for _ in range(options.models)
)
optimizer = torch.optim.AdamW(linstack.param_groups(together, weight_decay=0.05), 3e-3)
for _ in trange(options.epochs, unit="epoch"):
    for batch in torch.randperm(len(images)).split(128):
        optimizer.zero_grad()
        logits = together(images[batch, None])  # (rows, models, classes)
        losses = F.cross_entropy(
            logits.mT, labels[batch, None].expand(-1, options.models), reduction="none"
        )
        losses.mean(0).sum().backward()  # summed, so that each model gets its own whole gradient
        linstack.clip_grad_norm_(together, 1.0)
        optimizer.step()

torch.set_grad_enabled(False)
scores = (together.eval()(held_out[:, None]).argmax(-1) == held_out_labels[:, None]).float().mean(0)
best = scores.topk(options.keep).indices
models = linstack.unstack(linstack.select_members(together, best))

print(f"\nEach kept model is a plain\n{models[0]}\n")
predictions = torch.stack([model(test_images).softmax(-1) for model in models])
for member, prediction in zip(best.tolist(), predictions, strict=True):
    accuracy = (prediction.argmax(-1) == test_labels).float().mean()
    print(f"model {member:2}: {scores[member]:.1%} in validation, {accuracy:.1%} on the test")
accuracy = (predictions.mean(0).argmax(-1) == test_labels).float().mean()
print(f"their average: {accuracy:.1%} on the test")
