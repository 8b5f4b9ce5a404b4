"""Lifelong learning as in the BatchEnsemble paper (Wen, Tran and Ba, 2020): a member for each task.

Each task shuffles the pixels of MNIST in its own way. The first trains the shared weights too, and
each later one only its member's r, s and bias.
"""

import argparse

import torch
from digits import load_digits
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm import tqdm

import linstack

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--tasks", type=int, default=5)
parser.add_argument("--epochs", type=int, default=20)
options = parser.parse_args()

torch.manual_seed(0)
(images, labels), _, (test_images, test_labels) = load_digits()
tasks = range(options.tasks)
shuffles = [torch.randperm(784) for _ in tasks]
progress = tqdm(total=2 * options.tasks * options.epochs, unit="epoch")


def mlp() -> nn.Module:
    hidden = nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(256, 10))


def learn(model: nn.Module, optimizer: torch.optim.Optimizer, task: int) -> None:
    for _ in range(options.epochs):
        for batch in torch.randperm(len(images)).split(128):
            optimizer.zero_grad()
            F.cross_entropy(model(images[batch][:, shuffles[task]]), labels[batch]).backward()
            optimizer.step()
        progress.update()


@torch.no_grad()
def test(model: nn.Module, task: int) -> Tensor:
    return model(test_images[:, shuffles[task]])


ensemble, just_learnt = linstack.convert(mlp(), options.tasks, init="ones"), []
views = [linstack.member_view(ensemble, task) for task in tasks]
groups = linstack.param_groups(ensemble, weight_decay=0.1, member_lr=0.03)
optimizer = torch.optim.AdamW(groups, 2e-3)
for task in tasks:
    with linstack.freeze(ensemble, optimizer, members=range(task)):
        learn(views[task], optimizer, task)
    just_learnt.append(test(views[task], task))
at_the_end = [test(views[task], task) for task in tasks]

single = mlp()
for task in tasks:
    learn(single, torch.optim.AdamW(single.parameters(), 2e-3, weight_decay=0.1), task)
progress.close()

print("\nAccuracy on each task, and the mean")
for name, logits in {
    "ensemble, just learnt": just_learnt,
    "ensemble, at the end": at_the_end,
    "fine-tuning, at the end": [test(single, task) for task in tasks],
}.items():
    scores = (torch.stack(logits).argmax(-1) == test_labels).float().mean(1)
    print(f"{name:24}", *(f"{score:6.1%}" for score in scores), f" | {scores.mean():.1%}")
change = (torch.stack(at_the_end) - torch.stack(just_learnt)).abs().max()
print(f"Largest change in any logit of an earlier task: {change}")
