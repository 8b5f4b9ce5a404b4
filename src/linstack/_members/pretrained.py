"""Keeps transformers' saving and tying right for converted models, without importing it."""

from typing import Any

from torch import nn

from .._layers.members import like
from .._layers.rank_one import RankOneLayer


def is_a_pretrained_model(module: nn.Module) -> bool:
    return any(cls.__name__ == "PreTrainedModel" for cls in type(module).__mro__)


def block_plain_loading(model: nn.Module) -> None:
    """Make `from_pretrained` refuse the checkpoints of this model, or of one that it is part of."""
    classes: set[type] = {type(module) for module in model.modules()}
    if any(map(_may_be_loaded_by_a_hub, classes)):
        for layer in model.modules():
            if isinstance(layer, RankOneLayer):
                layer.blocks_plain_loading = True


def _may_be_loaded_by_a_hub(cls: type) -> bool:
    return hasattr(cls, "save_pretrained") or cls.__module__.startswith("transformers.")


def drop_broken_ties(model: Any) -> None:
    """For a member whose head includes r and s, and so is no longer the embedding's weight.

    transformers would tie the two again, as in `resize_token_embeddings`. One setting claims all
    the ties of a model, and without it a checkpoint needs every tensor. So the others end too.
    """
    if not (is_a_pretrained_model(model) and getattr(model.config, "tie_word_embeddings", False)):
        return
    head = getattr(model.get_output_embeddings(), "weight", None)
    if head is None or head is model.get_input_embeddings().weight:
        return
    seen = set()
    for module in model.modules():
        if is_a_pretrained_model(module):
            module.config.tie_word_embeddings, module.all_tied_weights_keys = False, {}
        for name, tensor in list(module.named_parameters(recurse=False)):
            if tensor in seen:
                setattr(module, name, like(tensor, tensor.detach().clone()))
            seen.add(tensor)
