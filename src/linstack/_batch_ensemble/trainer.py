"""Lets transformers' `Trainer` take a wrapper for the model inside. It is never imported."""

import functools
import inspect
from typing import Any

from torch import Tensor, nn

from .._torch.modules import GET_NAME

# `Trainer` asks for this as soon as it gets a model.
FIRST_QUESTION = "accepts_loss_kwargs"
PASSED_ON = {
    FIRST_QUESTION,
    "_keys_to_ignore_on_save",
    "config",
    "generation_config",
    "hf_device_map",
    "loss_type",
    "main_input_name",
    "num_parameters",
    *(
        f"{kind}_checkpointing_{to}"
        for kind in ("activation", "gradient")
        for to in ("enable", "disable")
    ),
}


@functools.cache
def class_for(wrapper: Any, model: type[nn.Module]) -> type:
    """`Trainer` finds the labels by the signature of the class's `forward`, and by its name."""
    wrapper = vars(wrapper).get("_wrapper", wrapper)

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return wrapper.forward(self, *args, **kwargs)

    def state_dict(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        state = wrapper.state_dict(self, *args, **kwargs)
        return state if args or kwargs else _fit_for_safetensors(state)

    vars(forward)["__signature__"] = inspect.signature(model.forward)
    namespace = {
        "forward": forward,
        "state_dict": state_dict,
        "_wrapper": wrapper,
        # Label smoothing looks up by this name whether to shift the labels.
        GET_NAME: lambda self: (model if hasattr(model, "config_class") else wrapper).__name__,
        "__reduce_ex__": lambda self, _: (object.__new__, (wrapper,), self.__getstate__()),
        "__module__": wrapper.__module__,
    }
    return type(f"{wrapper.__name__}Of{model.__name__}", (wrapper,), namespace)


def _fit_for_safetensors(state: dict[str, Any]) -> dict[str, Any]:
    """That format refuses a tensor which is tied to another, as a head is to its embedding."""
    seen = set()
    for key, tensor in state.items():
        if type(tensor) is Tensor:
            is_tied = tensor.untyped_storage() in seen
            seen.add(tensor.untyped_storage())
            state[key] = (tensor.clone() if is_tied else tensor).contiguous()
    return state
