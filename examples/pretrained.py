"""Fine-tunes a pretrained classifier as an ensemble, with transformers' Trainer.

It then opens the saved ensemble, and shows where the members disagree.
"""

import argparse
import itertools
import tempfile

import torch
from safetensors.torch import load_file
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    EvalPrediction,
    Trainer,
    TrainingArguments,
)

import linstack

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
# The model knows film reviews, and is to learn how a machine's state is reported.
MACHINES = "pump", "server", "engine", "printer", "boiler", "lift"
STATES = {"has no leak": 1, "never stalls": 1, "is free of faults": 1, "is running hot": 0}
STATES |= {"keeps beeping": 0, "is full of dust": 0}
SENTENCES = [
    "The crane has no leak.",
    "The crane is running hot.",
    "A warm, funny and beautifully acted film.",
    "It is not as bad as the first one.",
    "The train leaves at nine.",
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--members", type=int, default=4)
parser.add_argument("--epochs", type=int, default=3)
options = parser.parse_args()

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(NAME)
rows = [
    {**tokenizer(f"The {machine} {state}."), "label": STATES[state]}
    for machine, state in itertools.product(MACHINES, STATES)
]


def accuracy(prediction: EvalPrediction) -> dict[str, float]:
    return {"accuracy": (prediction.predictions.argmax(-1) == prediction.label_ids).mean()}


model = AutoModelForSequenceClassification.from_pretrained(NAME)
ensemble = linstack.BatchEnsemble(model, options.members, convert_layers=True, combine="mean")
with tempfile.TemporaryDirectory() as folder:
    trainer = Trainer(
        ensemble,
        TrainingArguments(folder, num_train_epochs=options.epochs, save_strategy="no"),
        train_dataset=rows[:24],
        eval_dataset=rows[24:],
        processing_class=tokenizer,
        compute_metrics=accuracy,
    )
    before = trainer.evaluate()
    trainer.train()
    after = trainer.evaluate()
    trainer.save_model()
    plain = AutoModelForSequenceClassification.from_pretrained(NAME)
    restored = linstack.load_ensemble(plain, load_file(f"{folder}/model.safetensors"))

for when, scores in (("Before", before), ("After", after)):
    print(
        f"{when} training: loss {scores['eval_loss']:.3f}, accuracy {scores['eval_accuracy']:.2f}"
    )

each = linstack.BatchEnsemble(restored, options.members, combine="stack").eval()
with torch.no_grad():
    logits = each(**tokenizer(SENTENCES, padding=True, return_tensors="pt")).logits
print("\nThe probability that a sentence is good news:\n\n mean  standard deviation")
for sentence, good in zip(SENTENCES, logits.softmax(-1)[..., 1], strict=True):
    print(f"{good.mean():.3f}  {good.std():.5f}  {sentence}")
