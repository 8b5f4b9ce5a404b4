"""What linstack needs to know of an accelerator, to choose between speed and memory."""

from typing import NamedTuple

import torch

from .._op.memo import bounded

# Torch does not tell the memory of every kind of device. This is that of a small card.
_ASSUMED_MEMORY = 8 << 30


class Card(NamedTuple):
    memory: int
    # This is set for NVIDIA's cards only, such as (9, 0) for an H100.
    capability: tuple[int, int] | None = None

    @property
    def room(self) -> int:
        """The most bytes that one call may spend to save launches."""
        return self.memory // 8


@bounded
def card_of(device: torch.device) -> Card | None:
    """None for a CPU."""
    return described(device)


def described(device: torch.device) -> Card | None:
    if device.type == "cpu":
        return None
    if device.type == "mps":
        return Card(torch.mps.recommended_max_memory())
    if device.type not in ("cuda", "xpu"):
        return Card(_ASSUMED_MEMORY)
    found = torch.get_device_module(device).get_device_properties(device)
    is_nvidia = device.type == "cuda" and torch.version.cuda is not None
    return Card(found.total_memory, (found.major, found.minor) if is_nvidia else None)
