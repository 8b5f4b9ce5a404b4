"""Classes of a user's own, which the pickles in tests/stored/ name. Never rename them."""

import torch
from torch import nn


class NormalisedCritic(nn.Module):
    """It has a vector, a scalar, a constant, and a buffer that is zero until it is fitted."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 6), nn.Linear(6, 1)
        self.gain, self.offset = nn.Parameter(torch.rand(1, 6)), nn.Parameter(torch.rand(()))
        self.register_buffer("columns", torch.tensor([3, 1, 2, 0]))
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, x):
        hidden = self.first((x - self.mean)[..., self.columns]) * self.gain
        return self.second(hidden.tanh()) + self.offset


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 2))

    def forward(self, x, mask=None):
        return self.layers(x if mask is None else x * mask)


class WritesToItsInput(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.head = nn.Linear(4, 4), nn.Linear(4, 2)

    def forward(self, x):
        x += self.gate.bias.tanh()
        return self.head(x)


class OnATrunk(nn.Module):
    """It shares a module and a buffer with others, and has a constant and an object of its own."""

    def __init__(self, trunk, columns, keeps_an_object):
        super().__init__()
        self.trunk, self.norm, self.head = trunk, nn.BatchNorm1d(6), nn.Linear(6, 2)
        self.register_buffer("columns", columns)
        self.scale, self.offsets = torch.rand(6), [torch.rand(2)] if keeps_an_object else [0.5]

    def forward(self, x):
        return self.head(self.norm(self.trunk(x[:, self.columns])) * self.scale) + self.offsets[0]


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.norm, self.value = nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 1)

    def forward(self, x):
        return self.value(self.norm(self.hidden(x)).relu())


class Dueling(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.value, self.advantage = nn.Linear(4, 6), nn.Linear(6, 1), nn.Linear(6, 3)

    def forward(self, x):
        hidden = self.trunk(x).tanh()
        advantage = self.advantage(hidden)
        return self.value(hidden) + advantage - advantage.mean(-1, keepdim=True)


class Translator(nn.Module):
    """Its head shares the embedding's weight, and its bias with this module, as BERT's does."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(9, 8), nn.Linear(8, 9)
        self.transformer = nn.Transformer(8, 2, 1, 1, 16, 0.0, batch_first=True)
        self.head.weight, self.bias = self.table.weight, self.head.bias

    def forward(self, tokens):
        embedded = self.table(tokens)
        return self.head(self.transformer(embedded, embedded))


def train_once(model, optimizer, x):
    """The step that follows each stored optimizer's last."""
    optimizer.zero_grad()
    model.train()(x).float().sin().sum().backward()
    optimizer.step()
    model.eval()
