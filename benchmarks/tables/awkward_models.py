"""Models on which vectorising loses, or on which finding that out could cost much."""

import torch
from torch import Tensor, nn

FEATURES = 16
_WORDS = {f"word {k}": k for k in range(100_000)}


class WritesToABuffer(nn.Linear):
    def __init__(self, width: int) -> None:
        super().__init__(FEATURES, width)
        self.memory = nn.Buffer(torch.zeros(50_000, width))

    def forward(self, x: Tensor) -> Tensor:
        y = super().forward(x)
        self.memory[: len(y)] = y.detach()
        return y


class SharesWords(nn.Linear):
    def __init__(self, width: int) -> None:
        super().__init__(FEATURES, width)
        self.words = _WORDS

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) * self.words["word 1"]


class Bags(nn.EmbeddingBag):
    def __init__(self, width: int) -> None:
        super().__init__(5000, width)

    def forward(self, x: Tensor, *_: object) -> Tensor:
        return super().forward((x.float() * 4999).long()) * x[:, :1]


class Recurrent(nn.GRU):
    def __init__(self, width: int) -> None:
        super().__init__(FEATURES // 4, width, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.unflatten(1, (4, -1)))[0]


class Counts(nn.Linear):
    def __init__(self, width: int) -> None:
        super().__init__(FEATURES, width)
        self.calls = 0

    def forward(self, x: Tensor) -> Tensor:
        self.calls += 1
        return super().forward(x)


def wide(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(FEATURES, width), nn.ReLU(), nn.Linear(width, width))


# Each with its rows, members and width.
AWKWARD = {
    "buffer": (WritesToABuffer, (32, 10, 64)),
    "words": (SharesWords, (32, 10, 64)),
    "bags": (Bags, (32, 10, 64)),
    "grus": (Recurrent, (32, 100, 16)),
    "counter": (Counts, (32, 10, 64)),
    "wide": (wide, (4, 10, 1024)),
    "tiny": (lambda width: nn.Linear(FEATURES, width), (1, 2, 1)),
}
