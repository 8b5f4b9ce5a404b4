"""Models from transformers. Run with `make test-pretrained`, which downloads DistilBERT."""

import copy
import re

import pytest
import torch
import transformers
from torch.testing import assert_close

import linstack

from .support import run_python

TEXT = {
    "input_ids": torch.tensor([[5, 6, 7], [8, 9, 0]]),
    "attention_mask": torch.tensor([[1, 1, 1], [1, 1, 0]]),
}
IMAGES = {"pixel_values": torch.linspace(-9, 9, 2 * 3 * 32 * 32).sin().view(2, 3, 32, 32)}
SMALL = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 32,
}
ARCHITECTURES = {
    "BertForMaskedLM": (SMALL | {"vocab_size": 20}, TEXT),
    "GPT2LMHeadModel": ({"n_embd": 16, "n_layer": 1, "n_head": 2}, TEXT),
    "T5ForConditionalGeneration": (
        {"d_model": 16, "d_ff": 32, "num_layers": 1, "vocab_size": 20},
        TEXT | {"decoder_input_ids": TEXT["input_ids"]},
    ),
    "ViTForImageClassification": (SMALL | {"image_size": 32}, IMAGES),
    "ResNetForImageClassification": ({"hidden_sizes": [8, 16], "depths": [1, 1]}, IMAGES),
}


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.parametrize("init", ["ones", 0.3])
@torch.no_grad()
def test_each_member_is_a_model_of_its_own(name, init):
    (settings, inputs), cls = ARCHITECTURES[name], getattr(transformers, name)
    model = cls(cls.config_class(**settings)).eval()
    before = model(**inputs)
    ensemble = linstack.BatchEnsemble(model, 3, convert_layers=True, init=init).eval()
    output = ensemble(**inputs)
    assert type(output) is type(before)
    for logits, plain in zip(output.logits.chunk(3), linstack.unstack(ensemble), strict=True):
        assert_close(logits, plain(**inputs).logits, atol=1e-4, rtol=1e-4)
        assert torch.allclose(logits, before.logits, atol=1e-4) == (init == "ones")


@pytest.mark.filterwarnings("error::UserWarning", "ignore:.*is the old bias")
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_training_step_is_the_same_with_the_check_and_hears_nothing(name):
    (settings, inputs), cls = ARCHITECTURES[name], getattr(transformers, name)
    model = linstack.convert(cls(cls.config_class(**settings)), 2, init=0.1)
    found = []
    for run in (linstack.BatchEnsemble(copy.deepcopy(model), 2), model):
        torch.manual_seed(1)
        run(**inputs).logits.square().mean().backward()
        found.append([[p.grad for p in run.parameters()], list(run.buffers()), torch.rand(())])
    assert_close(*found, rtol=0, atol=0)
    linstack.param_groups(model, weight_decay=0.1)
    linstack.unstack(model)


def test_the_tied_bias_of_a_masked_language_model_is_reported():
    config = transformers.BertConfig(**ARCHITECTURES["BertForMaskedLM"][0])
    with pytest.warns(UserWarning, match=r"cls\.predictions\.bias is the old bias of .*decoder"):
        linstack.convert(transformers.BertForMaskedLM(config), 2)


def test_the_example():
    output = run_python("examples/pretrained.py", "--members", 3)
    assert float(re.search(r"logits is (\S+)", output)[1]) < 1e-4
    spreads = [float(spread) for spread in re.findall(r"^\d\.\d+  (\S+)", output, re.MULTILINE)]
    assert len(spreads) == 5
    assert max(spreads) > 0
