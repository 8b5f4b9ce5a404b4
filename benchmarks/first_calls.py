"""What the check of `BatchEnsemble` costs on DistilBERT, in calls of the model alone."""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from transformers import DistilBertConfig, DistilBertForSequenceClassification

import linstack

MEMBERS = 4
# Whether it trains, the sequences, and their length.
SHAPES = (True, 32, 64), (True, 8, 32), (False, 8, 64), (False, 1, 8)


def seconds(function: Callable[..., object], *args: object) -> float:
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def main() -> None:
    argparse.ArgumentParser("python -m benchmarks first-calls", description=__doc__).parse_args()
    model = linstack.convert(DistilBertForSequenceClassification(DistilBertConfig()), MEMBERS)
    print(
        "| Mode | Sequences | Tokens | ms alone | First call | Later calls |\n" + "|---" * 6 + "|"
    )
    for training, rows, length in SHAPES:
        tokens, rounds = torch.randint(1000, (rows, length)), []
        whole = tokens if training else tokens.repeat(MEMBERS, 1)
        with torch.set_grad_enabled(training):
            for _ in range(5):
                wrapper = linstack.BatchEnsemble(model, MEMBERS).train(training)
                calls = (wrapper, tokens), (model, whole), (wrapper, tokens)
                rounds.append([seconds(*call) for call in calls])
        first, alone, later = map(statistics.median, zip(*rounds, strict=True))
        figures = f"{1000 * alone:.0f} | {first / alone:.1f} | {later / alone:.2f}"
        print(f"| {'train' if training else 'eval'} | {rows} | {length} | {figures} |")
