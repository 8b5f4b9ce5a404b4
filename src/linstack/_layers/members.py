"""What it means for a module to have members."""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from torch import Tensor, nn


class HasMembers(nn.Module):
    """A layer whose own parameters and buffers, not its children's, have a row for each member."""

    count_attribute: ClassVar[str] = "n_stacks"

    @property
    def member_count(self) -> int:
        return getattr(self, self.count_attribute)

    def reset_parameters(self) -> None:
        raise NotImplementedError

    def plain_member(self, member: int) -> nn.Module:
        """A torch module that computes what one member does, on copies of its values."""
        raise NotImplementedError

    def _filled(self, plain: nn.Module, member: int) -> nn.Module:
        """`plain`, with this member's row of each tensor of the same name."""
        for name in own_tensors(plain):
            own = getattr(self, name)
            setattr(plain, name, None if own is None else like(own, own.detach()[member].clone()))
        return plain.train(self.training)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        for name, own in own_tensors(self).items():
            check_stored_count(prefix + name, state_dict.get(prefix + name), own)
        super()._load_from_state_dict(state_dict, prefix, *rest)


class HoldsModels(HasMembers):
    """What the functions for members ask of an `Ensemble`, whose members are whole models."""

    def _inner_tensors(self) -> Iterable[tuple[nn.Module, str, Tensor]]:
        """The stacked tensors inside it, each with its module and name."""
        raise NotImplementedError

    def _owners(self) -> dict[Tensor, int]:
        """The tensors inside it that belong to a single member, each with that member."""
        raise NotImplementedError

    def _view(self, positions: Sequence[int]) -> nn.Module:
        """An ensemble of some of the same modules."""
        raise NotImplementedError

    def _keep(self, positions: Sequence[int]) -> None:
        """Hold only these members. One that comes again is copied, but for what is shared."""
        raise NotImplementedError

    def _drop_others(self, positions: Sequence[int]) -> None:
        """Hold only these very modules. The caller then replaces any stacked tensors."""
        raise NotImplementedError


class Retired(nn.Parameter):
    """What a parameter becomes once it has been replaced. An optimizer may still hold it."""

    message: ClassVar[str]

    @classmethod
    def __torch_function__(cls, function: Any, *rest: Any) -> Any:
        if function.__name__ == "__get__" and function.__self__.__name__ not in ("grad", "data"):
            return super().__torch_function__(function, *rest)
        raise ValueError(cls.message)


class WrapsModel(nn.Module):
    """What the functions for members know of a `BatchEnsemble`."""

    core_model: nn.Module


def check_stored_count(key: str, stored: object, own: Tensor) -> None:
    if not isinstance(stored, Tensor) or stored.dim() != own.dim():
        return
    if stored.shape[1:] == own.shape[1:] and stored.shape[:1] != own.shape[:1]:
        raise RuntimeError(
            f"size mismatch for {key}: the checkpoint has {len(stored)} members, and the model has "
            f"{len(own)}. Load it into a model of its size, then call select_members or "
            "add_members."
        )


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    parameters = module.named_parameters(recurse=False, remove_duplicate=False)
    return dict([*parameters, *module.named_buffers(recurse=False, remove_duplicate=False)])


def like(source: Tensor, values: Tensor) -> Tensor:
    """`values` as a parameter if `source` is one, and frozen if that is."""
    if isinstance(source, nn.Parameter):
        return nn.Parameter(values, source.requires_grad)
    return values
