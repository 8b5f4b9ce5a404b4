"""Whether models can be stacked, and whether the stacked model computes what they do."""

import copy
import itertools
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._checks import label
from .._layers.members import own_tensors
from .._torch_internals import call_changers
from .axis import member_tensors
from .containers import map_tensors, tensors_in

_BOOKKEEPING = set(vars(nn.Module()))


def has_own_forward(module: nn.Module) -> bool:
    return not getattr(type(module).forward, "__module__", "").startswith("torch.")


def check_alike(models: Sequence[nn.Module]) -> None:
    first = _description(models[0])
    for position, model in enumerate(models[1:], 1):
        other = _description(model)
        for key in {**first, **other}:
            expected, found = first.get(key, "absent"), other.get(key, "absent")
            if not _same(expected, found):
                raise ValueError(
                    f"expected models of one architecture, but {key} is {expected} in model 0 "
                    f"and {found} in model {position}"
                )


def _description(model: nn.Module) -> dict[str, Any]:
    """Everything but the values of parameters and buffers."""
    facts: dict[str, Any] = {}
    first_names: dict[int, str] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if call_changers(module):
            raise ValueError(
                f"cannot stack {label(name, module)}: it has hooks, or is lazy or pruned"
            )
        name = name or "the model"
        facts[name] = f"{type(module).__qualname__} {first_names.setdefault(id(module), name)}"
        for key, value in vars(module).items():
            if key not in _BOOKKEEPING and _is_a_setting(value):
                facts[f"{key} of {name}"] = getattr(value, "__code__", value)
        for key, tensor in own_tensors(module).items():
            tie = first_names.setdefault(id(tensor), f"{name}.{key}")
            state = "trainable" if tensor.requires_grad else "frozen"
            facts[f"{key} of {name}"] = (
                f"{tie} {tuple(tensor.shape)} {tensor.dtype} {tensor.device} {state}"
            )
    return facts


def _is_a_setting(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return all(_is_a_setting(item) and not isinstance(item, Tensor) for item in value)
    is_function = type(value).__name__ in ("function", "builtin_function_or_method")
    return value is None or is_function or isinstance(value, (int, float, str, Tensor))


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return isinstance(a, Tensor) and isinstance(b, Tensor) and torch.equal(a, b)
    return bool(a == b)


def check_on_examples(stacked: nn.Module, models: Sequence[nn.Module], inputs: Any) -> None:
    """On copies, in eval mode and in training mode, and with other inputs for each member."""
    if isinstance(inputs, dict):
        arguments: Any = (), inputs
    else:
        arguments = inputs if isinstance(inputs, (tuple, list)) else (inputs,), {}
    count = len(models)

    def for_member(member: int, x: Tensor) -> Tensor:
        return x * (1 - member / (2 * count)) if x.is_floating_point() else x.clone()

    def for_all(x: Tensor) -> Tensor:
        return torch.stack([for_member(k, x) for k in range(count)], -2) if x.dim() else x

    def for_one(member: int) -> Any:
        return map_tensors(lambda x: for_member(member, x) if x.dim() else x, arguments)

    devices = [p.device for p in itertools.islice(stacked.parameters(), 1) if p.is_cuda]
    with torch.no_grad(), torch.random.fork_rng(devices):
        for training in (False, True):
            try:
                expected = [_run(model, training, for_one(k))[0] for k, model in enumerate(models)]
            except ValueError:
                if not training:
                    raise
                continue  # batch norm does not train on one row
            try:
                found, after = _run(stacked, training, map_tensors(for_all, arguments))
            except Exception as error:
                raise ValueError(f"the stacked model fails on example_inputs: {error}") from error
            _check_shared_buffers(stacked, after)
            if expected[0] and _is_repeatable(models[0], training, for_one(0), expected[0]):
                _check_outputs(found, expected)
            elif not training:
                reason = "draws random numbers" if expected[0] else "returns no tensor"
                warnings.warn(f"could not check a forward that {reason}", stacklevel=3)


def _is_repeatable(model: nn.Module, training: bool, arguments: Any, outputs: list[Tensor]) -> bool:
    state = torch.get_rng_state()
    again = _run(model, training, arguments)[0]
    return torch.equal(state, torch.get_rng_state()) and all(map(_is_close, outputs, again))


def _run(model: nn.Module, training: bool, arguments: Any) -> tuple[list[Tensor], nn.Module]:
    model = copy.deepcopy(model).train(training)
    for module in model.modules():
        if isinstance(module, (nn.Dropout, nn.AlphaDropout, nn.RReLU)):
            module.eval()
    return tensors_in(model(*arguments[0], **arguments[1])), model


def _check_shared_buffers(before: nn.Module, after: nn.Module) -> None:
    with_members = {tensor for _, _, tensor in member_tensors(before)}
    for name, buffer in before.named_buffers():
        if buffer not in with_members and not torch.equal(buffer, after.get_buffer(name)):
            raise ValueError(
                f"cannot stack {name}: forward changes it, and the members would share it"
            )


def _is_close(a: Tensor, b: Tensor) -> bool:
    if a.shape != b.shape or not a.is_floating_point():
        return torch.equal(a, b)
    scale = b.nan_to_num(0, 0, 0).abs().max().item() if b.numel() else 0
    tolerance = torch.finfo(a.dtype).eps ** 0.5
    return torch.allclose(a, b, rtol=tolerance, atol=tolerance * scale, equal_nan=True)


def _check_outputs(found: list[Tensor], expected: list[list[Tensor]]) -> None:
    for position, (output, *parts) in enumerate(zip(found, *expected, strict=True)):
        # The members come last where a forward ends by dropping the features.
        dims = [-2, -1] if parts[0].dim() else [-1]
        if not any(_is_close(output, torch.stack(parts, dim)) for dim in dims):
            raise ValueError(
                f"output {position} of the stacked model, of shape {tuple(output.shape)}, is not "
                f"that of the {len(parts)} models, each of shape {tuple(parts[0].shape)}: forward "
                "must count dimensions from the end, as in dim=-1 and x[..., :2]"
            )
