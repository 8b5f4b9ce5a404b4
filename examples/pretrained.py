"""Turns a pretrained sentiment classifier into an ensemble, and shows where members disagree."""

import argparse
import copy

import torch
from tqdm import tqdm
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import linstack

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SENTENCES = [
    "A warm, funny and beautifully acted film.",
    "Two hours of my life that I will never get back.",
    "It is not as bad as the first one.",
    "The plot is a mess, but the music almost saves it.",
    "The train leaves at nine.",
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--members", type=int, default=8)
members = parser.parse_args().members

torch.manual_seed(0)
torch.set_grad_enabled(False)
tokenizer = AutoTokenizer.from_pretrained(NAME)
original = AutoModelForSequenceClassification.from_pretrained(NAME).eval()
tokens = tokenizer(SENTENCES, padding=True, return_tensors="pt")

logits = {}
for init in tqdm(["ones", "auto"], unit="ensemble"):
    model = linstack.convert(copy.deepcopy(original), members, init=init)
    ensemble = linstack.BatchEnsemble(model, members).eval()
    logits[init] = ensemble(**tokens).logits.view(members, len(SENTENCES), -1)

gap = (logits["ones"] - original(**tokens).logits).abs().max()
print(f'\nWith init="ones", the largest difference from the original logits is {gap:.1e}')
print("\nBy default, the probability that a sentence is positive:\n\n mean  standard deviation")
for sentence, positive in zip(SENTENCES, logits["auto"].softmax(-1)[..., 1].T, strict=True):
    print(f"{positive.mean():.3f}  {positive.std():.5f}  {sentence}")
