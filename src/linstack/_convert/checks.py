"""What `convert` tells the user about a model that it may not serve as they expect."""

import collections
import types
import warnings
from typing import Any

from torch import Tensor, nn

from .._layers.members import HasMembers
from .._objects import references
from .._objects.bytecode import methods_of_forward
from .places import Choice, Modules, Places, conversion_of

_MUCH = 0.25
# A parameter of the model's own that is no larger than this is taken for a token or a small table.
_LARGEST_TOKEN = 256


def warn_of_missed_weight(modules: Modules, choice: Choice, places: Places) -> None:
    """Of the matrices that get no members, among those that the user did not leave out."""
    owners: dict[Tensor, list[tuple[str, nn.Module]]] = collections.defaultdict(list)
    for path, module in modules.items():
        if conversion_of(module) and not choice.reaches(module):
            continue
        for name, parameter in module.named_parameters(recurse=False):
            if _is_a_matrix(module, name, parameter):
                owners[parameter].append((path, module))
    embeddings = {m.weight for m in modules.values() if isinstance(m, nn.Embedding)}
    total, missed = 0, collections.Counter[nn.Module]()
    for matrix, held in owners.items():
        if matrix not in embeddings and choice.wants(path for path, _ in held):
            total += matrix.numel()
            if not any(module in places for _, module in held):
                missed[held[0][1]] += matrix.numel()
    if missed.total() <= _MUCH * total:
        return
    kinds = dict.fromkeys(type(module).__name__ for module, _ in missed.most_common())
    warnings.warn(
        f"{missed.total() / total:.0%} of the weight of {type(modules['']).__name__}, embeddings "
        f"aside, gets no members and stays shared. It lies in {', '.join([*kinds][:3])}. "
        "linstack.Ensemble gives members to any layer. If this is meant, name them in exclude",
        stacklevel=4,
    )


def _is_a_matrix(module: nn.Module, name: str, parameter: Tensor) -> bool:
    if isinstance(module, (nn.Embedding, nn.EmbeddingBag, HasMembers)) or nn.parameter.is_lazy(
        parameter
    ):
        return False
    is_of_a_layer = conversion_of(module) or type(module).__module__.startswith("torch.")
    is_a_table = "embed" in name or (not is_of_a_layer and parameter.numel() <= _LARGEST_TOKEN)
    return parameter.dim() > 1 and not is_a_table


def check_no_old_references(
    model: nn.Module, layers: dict[nn.Module, nn.Module], places: Places
) -> None:
    """Raise if the model can still reach a replaced layer, or a tensor that it had."""
    replaced = {}
    for source, layer in layers.items():
        name = places[source][0]
        replaced[id(source)] = f"the old {name}"
        kept = set(layer.parameters())
        for key, tensor in source.named_parameters(recurse=False):
            if tensor not in kept:
                replaced[id(tensor)] = f"the old {key} of {name}"

    def parts(path: str, value: Any) -> list[references.Named]:
        if id(value) in replaced or _is_an_idle_trainer(value):
            return []
        is_function = references.is_a(value, types.FunctionType) and "global" not in path
        return references.parts(path, value) + (
            references.global_data(value) if is_function else []
        )

    roots: list[references.Named] = [("", model)]
    classes: list[type] = list(dict.fromkeys(type(module) for module in model.modules()))
    for cls in (cls for cls in classes if not cls.__module__.startswith(("torch.", "linstack"))):
        data = [(n, v) for n, v in vars(cls).items() if not references.is_a(v, types.FunctionType)]
        roots += [(f"{cls.__name__}.{name}", value) for name, value in data]
        roots += [(f"a variable of {m.__qualname__}", m) for m in methods_of_forward(cls)]
    found = [
        f"{path} is {replaced[id(value)]}"
        for path, value in references.reachable(roots, parts)
        if id(value) in replaced
    ]
    if found:
        more = f", and {len(found) - 3} more" if len(found) > 3 else ""
        raise ValueError(
            f"{', '.join(found[:3])}{more}. A converted layer would not use what it replaced, so "
            "the two would train apart, or not at all. Name the layer in convert's exclude, or "
            "reach it only through the model. Give the model an optimizer only after converting it"
        )


def _is_an_idle_trainer(value: Any) -> bool:
    """A model keeps Lightning's trainer after a fit, and the next fit makes new optimizers."""
    classes = type(value).__mro__
    is_a_trainer = any(c.__name__ == "Trainer" and "lightning" in c.__module__ for c in classes)
    return is_a_trainer and value.state.status != "running"
