"""What the benchmark times: a callable with its inputs, and tables of such candidates."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import linstack

Shape = tuple[int, ...]
OURS = "linstack"
COMPILED = f"{OURS} compiled"
OPERANDS = "input + output + gradients"
FASTEST = "fastest peer"
FASTEST_OTHER = "fastest other peer"  # than the original


@dataclass
class Candidate:
    """`call(x)` computes the table's function, and `parameters` are what it trains."""

    call: Callable[[Tensor], Tensor]
    x: Tensor
    parameters: Sequence[Tensor]
    backend: str | None = None
    is_floor: bool = False  # computes something simpler: neither checked nor a peer
    optimizer: torch.optim.Optimizer | None = None  # of a whole model, whose step includes it
    # For the check against float64, where `call` draws dropout masks of its own.
    without_noise: Callable[[Tensor], Tensor] | None = None
    train: Callable[[], object] | None = None  # The whole step, of a peer outside torch.

    @classmethod
    def of(cls, module: nn.Module, x: Tensor, **options: Any) -> "Candidate":
        return cls(module, x, list(module.parameters()), **options)

    def compiled(self) -> "Candidate":
        calls = {"call": self.call, "without_noise": self.without_noise}
        compiled = {name: torch.compile(f, dynamic=False) for name, f in calls.items() if f}
        return dataclasses.replace(self, **compiled)

    def under_autocast(self) -> "Candidate":
        autocast = torch.autocast(self.x.device.type, torch.bfloat16)
        calls = {"call": self.call, "without_noise": self.without_noise}
        return dataclasses.replace(self, **{name: autocast(f) for name, f in calls.items() if f})

    def without_optimizer(self) -> "Candidate":
        if self.optimizer is None:
            return self
        parameters = self.optimizer.param_groups[0]["params"]
        return dataclasses.replace(self, optimizer=None, parameters=parameters)

    def context(self) -> contextlib.AbstractContextManager[None]:
        return linstack.use_backend(self.backend) if self.backend else contextlib.nullcontext()


@dataclass
class Case:
    """The candidates for one shape. Each is built on demand, with the same values."""

    builders: dict[str, Callable[[], Candidate]]
    expected: Callable[[Tensor], Tensor]  # of a candidate's x, in float64
    flops: float  # of the forward pass
    operand_mib: float | None = None
    tolerance: float | None = None  # of the check, if the dtype of x does not tell it

    def candidate(self, name: str) -> Candidate:
        """One of the builders', or one of those "compiled"."""
        if name in self.builders:
            return self.builders[name]()
        return self.builders[name.removesuffix(" compiled")]().compiled()


@dataclass(frozen=True)
class Target:
    """A goal for the peer's time (or memory) over ours, as a geometric mean or for every shape."""

    peer: str
    mode: str  # "forward", "train" or "memory"
    goal: float
    every_shape: bool = False
    applies: Callable[[Shape], bool] = lambda shape: True
    remark: str = ""
    ours: str = OURS
    dtype: torch.dtype | None = None  # if the goal is for one alone


def compiled_keeps_up(*modes: str) -> list[Target]:
    remark = "eager over compiled"
    return [Target(OURS, mode, 1, remark=remark, ours=COMPILED) for mode in modes]


@dataclass(frozen=True)
class Table:
    name: str
    axes: str
    shapes: Sequence[Shape]
    build: Callable[[Shape, dict[str, Any]], Case]  # the second argument: device and dtype
    columns: Sequence[str]  # the peers that get a column of their own; first the original
    compiled: Sequence[str] = ()  # the candidates that also run under torch.compile
    targets: Sequence[Target] = ()
    weighs_compiled: bool = False  # whether to measure our memory under torch.compile too
    backends: bool = True  # whether to time each backend too, forced by name
    scaling: bool = False  # the later shapes are ten times the first along one axis
    # A short call is repeated for this many seconds in each turn. Against a peer with threads of
    # its own it must be long, because idle threads spin for a while after their turn.
    burst: float = 0.004


def loaded(module: nn.Module, **values: Tensor) -> nn.Module:
    """`module` with these values; `__` in a name stands for a dot."""
    module.load_state_dict({name.replace("__", "."): value for name, value in values.items()})
    return module
