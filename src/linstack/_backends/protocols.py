"""What a backend provides. A module is a backend if it has these functions."""

from typing import Protocol

from .._op.spec import Signature, Spec
from .kernel_plan import KernelPlan


class Backend(Protocol):
    def absence(self) -> str | None:
        """Why the backend is not usable on this machine, with the cure, or None if it is usable."""

    def runs_on(self) -> str:
        """What `backends()` says of a usable backend."""

    def refusal(self, spec: Spec, signature: Signature, is_forced: bool) -> str | None:
        """Why the backend declines a call. Unless it is forced, being slower is a reason too."""

    def plan(self, spec: Spec, signature: Signature) -> KernelPlan:
        """How to run a call that the backend has not declined."""
