"""Seeded random models and inputs, of the kinds that people hand to `accelerate`."""

import itertools
import math
import random
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

_ACTIVATIONS = [nn.ReLU] * 4 + [nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Mish, nn.Tanh]
_ACTIVATIONS += [nn.Sigmoid, nn.Softplus]  # No run takes these.
_MOST_WORK, _MOST_VALUES = 1 << 30, 1 << 22


class Draw(NamedTuple):
    model: nn.Module
    x: Tensor
    text: str
    # "weights" is the usual step. "penalty" differentiates the input's gradient again, and "input"
    # takes only that gradient, as an attack or a saliency map does.
    trains: str = "weights"


def _size(rng: random.Random, least: int, most: float) -> int:
    """Every order of magnitude is as likely, and half of the sizes are powers of two."""
    exponent = rng.uniform(math.log2(least), math.log2(max(most, least)))
    return max(least, round(2 ** (math.floor(exponent) if rng.random() < 0.5 else exponent)))


def _rows(rng: random.Random, widths: list[int], least: int = 1) -> int:
    work = sum(a * b for a, b in itertools.pairwise(widths))
    return _size(rng, least, min(_MOST_WORK / work, _MOST_VALUES / sum(widths)))


def _between(rng: random.Random, norms: list[type | None]) -> Callable[[int], list[nn.Module]]:
    activation, norm = rng.choice(_ACTIVATIONS), rng.choice(norms)
    p, in_place = rng.choice([0, 0, 0.01, 0.1, 0.5]), rng.random() < 0.3 and activation is nn.ReLU

    def layers(width: int) -> list[nn.Module]:
        found = [norm(width)] if norm else []
        found.append(nn.ReLU(inplace=True) if in_place else activation())
        return found + [nn.Dropout(p)] * (p > 0)

    return layers


def _names(modules: list[nn.Module]) -> str:
    return ", ".join(type(module).__name__ for module in modules)


def _mlp(rng: random.Random, depth: int | None = None) -> Draw:
    width, depth = _size(rng, 2, 2048), depth or rng.choice([1, 1, 2, 2, 3, 4, 6])
    widths = [_size(rng, 1, 1024), *[width] * depth, rng.choice([1, 1, 2, 10, width])]
    between = _between(rng, [None, None, nn.LayerNorm, nn.BatchNorm1d])
    blocks = [[nn.Linear(i, o), *between(o)] for i, o in itertools.pairwise(widths[:-1])]
    is_nested, has_head = rng.random() < 0.3, rng.random() < 0.8
    layers = [nn.Sequential(*b) for b in blocks] if is_nested else [*itertools.chain(*blocks)]
    model = nn.Sequential(*layers, *[nn.Linear(*widths[-2:])] * has_head)
    rows = _rows(rng, widths, least=1 + isinstance(blocks[0][1], nn.BatchNorm1d))
    text = f"{widths[0]} to {depth} x ({_names(blocks[0])}) of {width}"
    return Draw(model, torch.randn(rows, widths[0]), text + f" to {widths[-1]}" * has_head)


def _deep(rng: random.Random) -> Draw:
    return _mlp(rng, depth=_size(rng, 8, 64))


def _with_penalty(rng: random.Random) -> Draw:
    return _mlp(rng)._replace(trains="penalty")


def _for_the_input(rng: random.Random) -> Draw:
    return _mlp(rng)._replace(trains="input")


def _partly_frozen(rng: random.Random) -> Draw:
    draw = _mlp(rng, depth=rng.randint(2, 4))
    linears = [module for module in draw.model.modules() if isinstance(module, nn.Linear)]
    for linear in rng.sample(linears, len(linears) - 1):
        linear.requires_grad_(False)
    return draw._replace(text=f"{draw.text}, one layer not frozen")


class _Residual(nn.Module):
    def __init__(self, blocks: list[list[nn.Module]], in_sequences: bool) -> None:
        super().__init__()
        holders = [[nn.Sequential(*block)] if in_sequences else block for block in blocks]
        self.blocks = nn.ModuleList(map(nn.ModuleList, holders))

    def forward(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            h = x
            for layer in block:
                h = layer(h)
            x = x + h
        return x


def _residual(rng: random.Random) -> Draw:
    width, depth, in_sequences = _size(rng, 4, 1024), rng.randint(1, 4), rng.random() < 0.5
    hidden, between = width * rng.choice([1, 2, 4]), _between(rng, [None, nn.LayerNorm])
    blocks = [
        [nn.Linear(width, hidden), *between(hidden), nn.Linear(hidden, width)] for _ in range(depth)
    ]
    rows = _rows(rng, [width, hidden] * depth + [width])
    batch = min(rows, _size(rng, 1, 32))
    text = f"{depth} residual ({_names(blocks[0])}) of {hidden}" + ", called one by one" * (
        not in_sequences
    )
    return Draw(_Residual(blocks, in_sequences), torch.randn(batch, rows // batch, width), text)


def _without_products(rng: random.Random) -> Draw:
    trailing = rng.choice(
        [[1], [4], [_size(rng, 1, 4096)], [_size(rng, 1, 2048), 1, 1], [16, 7, 7]]
    )
    kinds = [*_ACTIVATIONS, nn.Dropout, nn.Dropout, lambda: nn.LayerNorm(trailing[-1])]
    layers = [rng.choice(kinds)() for _ in range(rng.randint(2, 3))]
    x = torch.randn(_size(rng, 1, _MOST_VALUES / math.prod(trailing) / 4), *trailing)
    return Draw(nn.Sequential(*layers), x, _names(layers), trains="input")


def _convolutional(rng: random.Random) -> Draw:
    channels, side, hidden = _size(rng, 4, 64), _size(rng, 2, 32), _size(rng, 8, 512)
    between = _between(rng, [None, nn.BatchNorm2d])
    body = [nn.Conv2d(3, channels, 3, padding=1), *between(channels), nn.AdaptiveAvgPool2d(2)]
    head = [nn.Linear(4 * channels, hidden), *_between(rng, [None])(hidden), nn.Linear(hidden, 10)]
    layout = rng.choice([torch.contiguous_format, torch.channels_last])
    x = torch.randn(_size(rng, 1, 64), 3, side, side).contiguous(memory_format=layout)
    text = f"{_names(body)} of {channels}, and a head of {hidden}"
    return Draw(nn.Sequential(*body, nn.Flatten(), *head), x, text)


def _transformer(rng: random.Random) -> Draw:
    width = 16 * _size(rng, 1, 48)
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
    rows = _rows(rng, [width, 4 * width, 2 * width])
    tokens = min(rows, _size(rng, 1, 128))
    return Draw(
        layer, torch.randn(rows // tokens, tokens, width), f"a transformer layer of {width}"
    )


def _tabm(rng: random.Random) -> Draw:
    from rtdl_num_embeddings import PiecewiseLinearEmbeddings, compute_bins
    from tabm import TabM

    arch_type = rng.choice(["tabm", "tabm-mini", "tabm-packed"])
    features, members, width = _size(rng, 1, 256), _size(rng, 2, 32), _size(rng, 16, 512)
    options = {"k": members, "d_block": width, "dropout": rng.choice([0.0, 0.1])}
    if has_bins := rng.random() < 0.3:
        bins = compute_bins(torch.randn(200, features), 48)
        options["num_embeddings"] = PiecewiseLinearEmbeddings(
            bins, 16, activation=False, version="B"
        )
    model = TabM.make(n_num_features=features, d_out=1, arch_type=arch_type, **options)
    rows = max(_rows(rng, [features * (64 if has_bins else 1), width, width, width]) // members, 1)
    text = (
        f"{arch_type} with {members} members of {width}, p={options['dropout']}"
        + ", bins" * has_bins
    )
    return Draw(model, torch.randn(rows, features), text)


def _blocks(widths: list[int], *between: Callable[[int], nn.Module]) -> nn.Sequential:
    pairs = itertools.pairwise(widths[:-1])
    hidden = [[nn.Linear(i, o), *(layer(o) for layer in between)] for i, o in pairs]
    return nn.Sequential(*itertools.chain(*hidden), nn.Linear(*widths[-2:]))


def awkward() -> Iterator[Draw]:
    """Chosen to be hard for a fused run."""

    def relu(width: int) -> nn.Module:
        return nn.ReLU()

    deep = _blocks([1024] * 66, nn.LayerNorm, relu)
    yield Draw(deep, torch.randn(1, 1024), "64 x (Linear, LayerNorm, ReLU) of 1024")
    for shape in ((500_000, 1), (125_000, 4)):
        yield Draw(nn.Sequential(nn.ReLU(), nn.Tanh()), torch.randn(shape), "ReLU, Tanh", "input")
    pair = nn.Sequential(nn.ReLU(), nn.Dropout())
    yield Draw(pair, torch.randn(256, 2048, 1, 1), "ReLU, Dropout", "input")
    critic = _blocks([64, 256, 256, 1], relu)
    yield Draw(critic, torch.randn(256, 64), "MLP 64-256-256-1", "penalty")
    yield Draw(_blocks([2, 2, 2], relu), torch.randn(500_000, 2), "MLP 2-2-2")
    yield Draw(_blocks([8, 16, 1], relu), torch.randn(1, 8), "MLP 8-16-1")


_KINDS = [_mlp] * 7 + [_residual] * 3 + [_without_products, _tabm] * 2
_KINDS += [_deep, _with_penalty, _for_the_input, _partly_frozen, _convolutional, _transformer]


def draw(seed: int) -> Draw:
    torch.manual_seed(seed)
    drawn = _KINDS[seed % len(_KINDS)](random.Random(seed))
    return drawn._replace(text=f"{seed}: {drawn.text}")
