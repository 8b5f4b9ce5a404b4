"""What it means for a layer to have members."""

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
        for name, _ in [*plain.named_parameters(), *plain.named_buffers()]:
            own = getattr(self, name)
            setattr(plain, name, None if own is None else like(own, own.detach()[member].clone()))
        return plain.train(self.training)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        for name, own in [
            *self.named_parameters(recurse=False),
            *self.named_buffers(recurse=False),
        ]:
            stored = state_dict.get(prefix + name)
            fits_a_member = isinstance(stored, Tensor) and stored.shape[1:] == own.shape[1:]
            if fits_a_member and stored.dim() == own.dim() and len(stored) != len(own):  # type: ignore[union-attr, arg-type]
                raise RuntimeError(
                    f"size mismatch for {prefix}{name}: the checkpoint has {len(stored)} members, "  # type: ignore[arg-type]
                    f"and the model has {len(own)}. Load it into a model of its size, then call "
                    "select_members or add_members."
                )
        super()._load_from_state_dict(state_dict, prefix, *rest)


def like(source: Tensor, values: Tensor) -> Tensor:
    """`values` as a parameter if `source` is one, and frozen if that is."""
    if isinstance(source, nn.Parameter):
        return nn.Parameter(values, source.requires_grad)
    return values
