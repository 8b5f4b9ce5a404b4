"""Models from transformers. Run with `make test-pretrained`, which downloads two."""

import copy
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.testing import assert_close

import linstack
from tests.ensembles import assert_members_equal, vectorised, with_a_twin
from tests.support import ROOT, run_python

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
    "GPT2LMHeadModel": ({"n_embd": 16, "n_layer": 1, "n_head": 2, "vocab_size": 20}, TEXT),
    "LlamaForCausalLM": (SMALL | {"vocab_size": 20, "tie_word_embeddings": True}, TEXT),
    "T5ForConditionalGeneration": (
        {"d_model": 16, "d_ff": 32, "num_layers": 1, "vocab_size": 20},
        TEXT | {"decoder_input_ids": TEXT["input_ids"]},
    ),
    "ViTForImageClassification": (SMALL | {"image_size": 32}, IMAGES),
    "ResNetForImageClassification": ({"hidden_sizes": [8, 16], "depths": [1, 1]}, IMAGES),
}


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.parametrize("init", ["ones", 0.3])
@pytest.mark.parametrize("all_layers", [False, True])
@torch.no_grad()
def test_each_member_is_a_model_of_its_own(name, init, all_layers):
    (settings, inputs), cls = ARCHITECTURES[name], getattr(transformers, name)
    model = cls(cls.config_class(**settings)).eval()
    before = model(**inputs)
    ensemble = linstack.BatchEnsemble(
        linstack.convert(model, 3, init=init, all_layers=all_layers), 3
    ).eval()
    output = ensemble(**inputs)
    assert type(output) is type(before)
    for logits, plain in zip(output.logits.chunk(3), linstack.unstack(ensemble), strict=True):
        assert_close(logits, plain(**inputs).logits, atol=1e-4, rtol=1e-4)
        assert torch.allclose(logits, before.logits, atol=1e-4) == (init == "ones")


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("all_layers", [False, True])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_training_step_is_the_same_with_the_check_and_hears_nothing(name, all_layers):
    (settings, inputs), cls = ARCHITECTURES[name], getattr(transformers, name)
    model = linstack.convert(cls(cls.config_class(**settings)), 2, init=0.1, all_layers=all_layers)
    found = []
    for run in (linstack.BatchEnsemble(copy.deepcopy(model), 2), model):
        torch.manual_seed(1)
        run(**inputs).logits.square().mean().backward()
        found.append([[p.grad for p in run.parameters()], list(run.buffers()), torch.rand(())])
    assert_close(*found, rtol=0, atol=0)
    linstack.param_groups(model, weight_decay=0.1)
    linstack.unstack(model)


_PATCHES = {"image_size": 32, "embed_dim": 8, "depths": [2], "num_heads": [2], "window_size": 4}
_RELATIVE = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "pooler_hidden_size": 16}
_ENCODER = {"d_model": 16, "d_ff": 32, "num_layers": 2, "num_decoder_layers": 2, "vocab_size": 20}
_SPARSE = {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1, "num_experts": 3}
THAT_MOVE_THEIR_ROWS = {
    "Swinv2ForImageClassification": (_PATCHES, IMAGES),
    "DebertaV2ForSequenceClassification": (SMALL | _RELATIVE | {"vocab_size": 20}, TEXT),
    "XLNetLMHeadModel": ({"d_model": 16, "n_layer": 2, "n_head": 2, "vocab_size": 20}, TEXT),
    "SwitchTransformersForConditionalGeneration": (
        _ENCODER | _SPARSE,
        TEXT | {"decoder_input_ids": TEXT["input_ids"]},
    ),
}


@pytest.mark.parametrize("name", THAT_MOVE_THEIR_ROWS)
@pytest.mark.filterwarnings("ignore:.*stay shared", "ignore:.*stays shared")
def test_a_model_that_moves_its_rows_gives_each_members_own_result(name):
    (settings, inputs), cls = THAT_MOVE_THEIR_ROWS[name], getattr(transformers, name)
    model = linstack.BatchEnsemble(cls(cls.config_class(**settings)), 3, convert_layers=True)
    output = model.eval()(**inputs, output_hidden_states=True)
    each = [linstack.member_view(model.core_model, m)(**inputs) for m in range(3)]
    assert_close(output.logits, torch.cat([own.logits for own in each]), atol=1e-4, rtol=1e-4)
    logits = model.train()(**{key: torch.cat([x] * 4)[:7] for key, x in inputs.items()}).logits
    logits.sin().sum().backward()
    head = [layer for layer in model.modules() if hasattr(layer, "r_group")][-1]
    assert (len(logits), head.r_group.grad.any(1).tolist()) == (7, [True] * 3)


@pytest.mark.parametrize("in_turn", [False, True])
@torch.no_grad()
def test_a_cache_of_keys_goes_out_of_the_wrapper_and_back_in(in_turn):
    model = linstack.BatchEnsemble(_small("LlamaForCausalLM"), 3, convert_layers=True).eval()
    if in_turn:
        norm = model.core_model.model.norm
        norm.register_forward_hook(lambda _, __, y: y * y.shape[0])
    tokens = TEXT["input_ids"]
    cache = model(tokens[:, :2]).past_key_values
    found = model(tokens[:, 2:], past_key_values=cache, output_hidden_states=True)
    assert_close(found.logits, model(tokens).logits[:, 2:], atol=1e-4, rtol=1e-4)
    assert (cache.get_seq_length(), len(found.hidden_states)) == (3, 3)


def _small(name):
    cls = getattr(transformers, name)
    return cls(cls.config_class(**ARCHITECTURES[name][0])).eval()


def test_every_projection_of_gpt2_has_members():
    model = linstack.BatchEnsemble(_small("GPT2LMHeadModel"), 2, convert_layers=True).eval()
    first, second = model(**TEXT, output_hidden_states=True).hidden_states[-1].chunk(2)
    assert not torch.allclose(first, second, atol=1e-3)
    assert not any(type(module).__name__ == "Conv1D" for module in model.modules())


def test_a_converted_part_keeps_from_pretrained_off_the_whole(tmp_path):
    model = _small("LlamaForCausalLM")
    linstack.convert(model.model.layers, 2)
    model.save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="mismatch"):
        type(model).from_pretrained(tmp_path)


_WORDS = SMALL | {"vocab_size": 20}
_BART = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "vocab_size": 20}
WITH_TIED_HEADS = {
    **{name: ARCHITECTURES[name] for name in list(ARCHITECTURES)[:4]},
    "RobertaForMaskedLM": (_WORDS, TEXT),
    "AlbertForMaskedLM": (_WORDS | {"embedding_size": 8}, TEXT),
    "BartForConditionalGeneration": (_BART, TEXT),
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", WITH_TIED_HEADS)
def test_a_tied_head_leaves_no_dead_parameter_and_no_false_tie(tmp_path, name):
    (settings, inputs), cls = WITH_TIED_HEADS[name], getattr(transformers, name)
    model = linstack.convert(cls(cls.config_class(**settings)).eval(), 2, init=0.3)
    model(**inputs).logits.sum().backward()
    assert [key for key, p in model.named_parameters() if p.grad is None] == []

    member, expected = linstack.unstack(model)[1], linstack.member_view(model, 1)(**inputs).logits
    member.save_pretrained(tmp_path)
    # T5's configuration claims the tie again whenever it is loaded.
    for each in [member] if name.startswith("T5") else [member, cls.from_pretrained(tmp_path)]:
        each.resize_token_embeddings(24, mean_resizing=False)
        assert_close(each(**inputs).logits[..., :20], expected, atol=1e-4, rtol=1e-4)
    assert model.config.tie_word_embeddings


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_model_that_is_built_from_its_config_is_fresh(name):
    (settings, _), cls = ARCHITECTURES[name], getattr(transformers, name)
    model = linstack.convert(cls(cls.config_class(**settings, initializer_range=0.5)), 2)
    assert {layer.init for layer in model.modules() if hasattr(layer, "r_group")} == {"normal"}


@torch.no_grad()
def test_a_pretrained_language_model_keeps_its_loss():
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    text = "The train leaves the station at nine, and it arrives in the city an hour later."
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    before = model(tokens, labels=tokens).loss.item()
    linstack.convert(model, 3)
    after = [linstack.member_view(model, m)(tokens, labels=tokens).loss.item() for m in range(3)]
    assert after == pytest.approx([before] * 3, rel=0.02)
    assert len(set(after)) == 3


@torch.no_grad()
def test_a_pretrained_classifier_keeps_its_answers():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    words = ["wonderful", "dreadful", "a delight", "a waste of time", "moving", "boring"]
    sentences = [f"The {thing} was {word}." for thing in ("film", "meal") for word in words]
    tokens = transformers.AutoTokenizer.from_pretrained(name)(
        sentences, padding=True, return_tensors="pt"
    )
    logits = linstack.BatchEnsemble(model, 4, convert_layers=True).eval()(**tokens).logits
    assert logits.argmax(1).tolist() == [1, 0] * 24


@pytest.mark.parametrize("all_layers", [False, True])
@pytest.mark.parametrize("name", ARCHITECTURES)
@torch.no_grad()
def test_save_pretrained_and_load_ensemble(tmp_path, name, all_layers):
    def keys_in(folder):
        return load_file(tmp_path / folder / "model.safetensors").keys()

    model, inputs = _small(name), ARCHITECTURES[name][1]
    model.save_pretrained(tmp_path / "plain")
    model = type(model).from_pretrained(tmp_path / "plain")
    linstack.convert(model, 2, init=0.3, all_layers=all_layers).save_pretrained(tmp_path / "all")
    with pytest.raises(RuntimeError, match="mismatch"):
        type(model).from_pretrained(tmp_path / "all")
    model.load_state_dict(model.state_dict())
    fresh = type(model)(model.config_class.from_pretrained(tmp_path / "all")).eval()
    linstack.load_ensemble(fresh, load_file(tmp_path / "all" / "model.safetensors"))
    assert_close(fresh.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert_close(fresh(**inputs).logits, model(**inputs).logits)
    assert len([*fresh.parameters()]) == len([*model.parameters()])

    member = linstack.unstack(model)[1]
    member.save_pretrained(tmp_path / "member")
    assert keys_in("plain") <= keys_in("member")
    loaded = type(model).from_pretrained(tmp_path / "member")
    assert_close(loaded(**inputs).logits, member(**inputs).logits)


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "T5ForConditionalGeneration"])
def test_a_view_generates_what_its_member_does(name, beams):
    model = linstack.convert(_small(name), 3, init=1.0)
    options = {"num_beams": beams, "max_new_tokens": 6, "decoder_start_token_id": 0}
    options |= TEXT | {"return_dict_in_generate": True, "output_logits": True, "pad_token_id": 0}
    for member, plain in enumerate(linstack.unstack(model)):
        found, expected = (
            m.generate(**options) for m in (linstack.member_view(model, member), plain)
        )
        assert_close(found.sequences, expected.sequences)
        assert_close(found.logits, expected.logits, atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.usefixtures("at_any_cost")
def test_an_ensemble_of_whole_models_is_vectorised(name):
    models, inputs = [_small(name) for _ in range(2)], ARCHITECTURES[name][1]
    for position, model in enumerate(models):
        model.name_or_path = model.config.name_or_path = f"run-{position}"
    ensemble, models = with_a_twin(models)
    with vectorised():
        output, expected = ensemble(**inputs), [model(**inputs) for model in models]
    assert type(output) is type(expected[0])
    logits = torch.stack([each.logits for each in expected])
    assert_close(output.logits, logits, atol=1e-4, rtol=1e-4)
    (output.logits.sin().sum() + logits.sin().sum()).backward()
    assert_members_equal(ensemble, models, atol=1e-3, rtol=1e-3)


def test_a_stored_conv1d_with_members():
    stored = torch.load(
        ROOT / "tests" / "stored" / "transformers" / "conv1d-0.1.pt", weights_only=False
    )
    plain = linstack.unstack(stored["module"])[0]
    for model in (stored["module"], linstack.load_ensemble(plain, stored["state_dict"])):
        assert_close(model(stored["x"]), stored["y"])


@pytest.mark.parametrize("way", ["state_dict", "saved_pretrained", "convert"])
def test_stored_checkpoints_resume(way):
    for stored in torch.load(ROOT / "tests" / "stored" / "transformers" / "checkpoints-0.2.pt"):
        cls = getattr(transformers, stored["name"])
        model = cls(cls.config_class(**stored["settings"]))
        if way == "convert":
            linstack.convert(model, 3).load_state_dict(stored["state_dict"])
        else:
            linstack.load_ensemble(model, stored[way])
        optimizer = torch.optim.AdamW(model.parameters())
        optimizer.load_state_dict(stored["optimizer_state"])
        logits = model(stored["x"]).logits
        assert_close(logits, stored["y"])
        logits.sin().sum().backward()
        optimizer.step()
        found, expected = model.state_dict(), stored["next_state_dict"]
        assert_close({key: found[key] for key in expected}, expected, atol=1e-4, rtol=1e-4)


def test_the_example():
    output = run_python("examples/pretrained.py", "--members", 3, "--epochs", 2)
    before, after = map(float, re.findall(r"training: loss (\S+),", output))
    assert after < before
    spreads = [float(spread) for spread in re.findall(r"^\d\.\d+  (\S+)", output, re.MULTILINE)]
    assert len(spreads) == 5
    assert max(spreads) > 0
