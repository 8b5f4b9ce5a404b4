"""The wrapper under transformers' `Trainer`. Run with `make test-pretrained`."""

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import Trainer, TrainingArguments

import linstack

pytestmark = pytest.mark.filterwarnings("ignore:.*pin_memory")
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 4, "vocab_size": 20}
SMALL |= {"intermediate_size": 32, "pad_token_id": 0}
DEBERTA = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "pooler_hidden_size": 16}
MODELS = {
    "BertForSequenceClassification": SMALL,
    "DebertaV2ForSequenceClassification": SMALL | DEBERTA,
    "BertForQuestionAnswering": SMALL,
    "LlamaForCausalLM": SMALL | {"tie_word_embeddings": True},
}
ROWS, MEMBERS = 21, 4


def _plain(name):
    cls = getattr(transformers, name)
    return cls(cls.config_class(**MODELS[name]))


def _rows(name, count=ROWS):
    rows = []
    for at, tokens in enumerate(torch.randint(1, 20, (count, 6))):
        labels = {"labels": tokens if "LM" in name else at % 2}
        labels = {"start_positions": 1, "end_positions": at % 6} if "Question" in name else labels
        rows.append(
            {"input_ids": tokens, "source": "a column that the model does not take", **labels}
        )
    return rows


def _trainer(name, folder, combine="mean", rows=None, **settings):
    model = linstack.BatchEnsemble(_plain(name), MEMBERS, convert_layers=True, combine=combine)
    rows = rows or _rows(name)
    return Trainer(
        model,
        TrainingArguments(folder, **settings),
        train_dataset=rows,
        eval_dataset=rows,
        compute_metrics=lambda found: {"rows": len(_first(found.predictions))},
    )


def _first(predictions):
    return predictions[0] if isinstance(predictions, tuple) else predictions


@pytest.mark.parametrize("combine", ["mean", "stack"])
@pytest.mark.parametrize("name", MODELS)
def test_train_evaluate_predict_save_and_load(tmp_path, name, combine):
    rows = _rows(name, 19)  # The last batch has fewer rows than there are members.
    trainer = _trainer(name, tmp_path, combine, rows)
    scales = next(m for m in trainer.model.modules() if hasattr(m, "r_group")).r_group
    before = scales.clone()
    trainer.train()
    assert (scales != before).any(1).all()

    trainer.save_model()
    restored = linstack.load_ensemble(_plain(name), load_file(tmp_path / "model.safetensors"))
    batch = transformers.default_data_collator(rows)
    with torch.no_grad():
        each = [member(**batch) for member in linstack.unstack(restored.eval())]
    logits = torch.stack([own[1] for own in each], 1)
    found = trainer.predict(rows)
    expected = logits if combine == "stack" else logits.mean(1)
    assert_close(torch.tensor(_first(found.predictions)), expected, atol=1e-4, rtol=1e-4)
    scores = trainer.evaluate()
    assert scores["eval_rows"] == len(rows)
    assert scores["eval_loss"] == pytest.approx(
        sum(own.loss.item() for own in each) / MEMBERS, rel=0.02
    )


@pytest.mark.parametrize("name", ["DebertaV2ForSequenceClassification", "LlamaForCausalLM"])
def test_checkpointing_and_resuming_change_nothing(tmp_path, name):
    flag = next(k for k in TrainingArguments.__dataclass_fields__ if k.endswith("_checkpointing"))
    found = []
    for settings, start in (({}, None), ({flag: True}, None), ({}, tmp_path / "checkpoint-3")):
        torch.manual_seed(0)
        trainer = _trainer(name, tmp_path, save_steps=3, learning_rate=0.01, **settings)
        trainer.train(resume_from_checkpoint=start and str(start))
        assert trainer.model.core_model.is_gradient_checkpointing == bool(settings)
        found.append(trainer.model.state_dict())
    assert_close(found[1:], found[:1] * 2, atol=1e-4, rtol=1e-4)


def test_without_combine_it_raises_before_any_prediction(tmp_path):
    with pytest.raises(ValueError, match=r'cut .* short: pass combine="mean"'):
        _trainer("BertForSequenceClassification", tmp_path, combine=None)
