"""What `init="auto"` stands for: much noise for a fresh model, and little for a trained one."""

import itertools
import math
from collections.abc import Collection, Iterable

import torch
from torch import Tensor, nn

from .scale_init import default_bound

# The noise of all layers adds up. A few can take 0.1 each, but at that a ResNet-50 only guesses.
_MOST_FOR_A_LAYER, _MOST_IN_ALL = 0.1, 0.4
# A head that shares an embedding's weight gives logits far from zero, which s would scatter.
FOR_A_TIED_HEAD = 0.001


def automatic_init(layers: Collection[nn.Module], model: nn.Module) -> str | float:
    """For these plain layers of the model."""
    modules = list(model.modules())
    norms = [module for module in modules if "Norm" in type(module).__name__]
    has_fresh_norms = _are_untouched(p for norm in norms for p in norm.parameters(recurse=False))
    # A norm speaks only for a layer that it was built with, as a new one may follow trained ones.
    with_a_norm = {
        layer
        for layer, following in itertools.pairwise(modules)
        if following in norms and _are_untouched(following.parameters())
    }
    for whole in modules:
        if type(whole).__module__.startswith("transformers.models."):
            with_a_norm.update(whole.children())
    transformers = (module for module in modules if isinstance(module, nn.Transformer))
    in_transformers = {module for each in transformers for module in each.modules()}

    def is_fresh(layer: nn.Module) -> bool:
        own = dict(layer.named_parameters())
        has_xavier = layer in in_transformers or isinstance(layer, nn.MultiheadAttention)
        if all(
            _is_as_torch_draws_it(weight, has_xavier) for weight in own.values() if weight.dim() > 1
        ):
            return True
        # Other initialisations leave constants in the biases and norms, and training does not.
        biases = [tensor for name, tensor in own.items() if name.endswith("bias")]
        return _are_untouched(biases) if biases else has_fresh_norms and layer in with_a_norm

    if all(map(is_fresh, layers)):
        return "normal"
    return min(_MOST_FOR_A_LAYER, _MOST_IN_ALL / len(layers))


def _is_as_torch_draws_it(weight: Tensor, has_xavier: bool) -> bool:
    """Torch's initial values fill their bound, so the first steps of training pass it."""
    if weight.is_meta or not weight.numel():
        return True
    bound = default_bound(math.prod(weight.shape[1:]))
    if has_xavier:
        bound = max(bound, math.sqrt(6 / sum(weight.shape[:2]) / math.prod(weight.shape[2:])))
    values = torch.view_as_real(weight.detach()) if weight.is_complex() else weight.detach()
    rounding = max(torch.finfo(values.dtype).eps, 1e-6)
    return bool(values.abs().max().item() <= bound * (1 + rounding))


def _are_untouched(parameters: Iterable[Tensor]) -> bool:
    """Whether there are some, and each could have been trained but is all zeros or all ones."""
    found = [p for p in parameters if not (nn.parameter.is_lazy(p) or p.is_meta)]
    return bool(found) and all(
        p.requires_grad and (not p.any() or bool((p == 1).all())) for p in found
    )
