"""The state of torch's own generators of random numbers."""

from collections.abc import Iterable

import torch


class Generators:
    """That of the CPU and those of some devices, as they are when this is made."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        # While a CUDA graph is captured, a device's generator cannot be read.
        others = {device for device in devices if device.type not in ("cpu", "meta")}
        self._devices = () if others and is_capturing() else sorted(others, key=str)
        self._states = self._read()

    def _read(self) -> list[torch.Tensor]:
        others = (torch.get_device_module(d).get_rng_state(d) for d in self._devices)
        return [torch.get_rng_state(), *others]

    def have_moved(self) -> bool:
        return not all(map(torch.equal, self._states, self._read()))

    def restore(self) -> None:
        torch.set_rng_state(self._states[0])
        for device, state in zip(self._devices, self._states[1:], strict=True):
            torch.get_device_module(device).set_rng_state(state, device)

    def fingerprint(self) -> int:
        return hash(tuple(byte for state in self._states for byte in state.tolist()))


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
