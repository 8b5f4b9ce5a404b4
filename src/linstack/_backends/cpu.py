"""The "cpu" backend: the C++ kernel, in float32, on torch's own threads."""

import ctypes
import functools
import importlib
import os
import sys
from types import ModuleType

import torch
from torch import Tensor

from .._op.spec import Signature, Spec
from .kernel_plan import KernelPlan


class Extension:
    """A build of the extension as a `Kernel`, on the named instruction set or else the widest."""

    def __init__(self, native: ModuleType, instruction_set: str | None = None) -> None:
        usable = native.instruction_sets()
        if instruction_set and instruction_set not in usable:
            raise ValueError(
                f"expected LINSTACK_ISA to be one of {usable}, got {instruction_set!r}"
            )
        if not usable:
            raise ImportError("this processor has neither AVX2 with FMA nor NEON")
        library = ctypes.CDLL(_library_with_threads())
        addresses = [
            ctypes.cast(function, ctypes.c_void_p).value
            for function in (library.torch_parallel_for, library.torch_get_num_threads)
        ]
        native.attach_torch(*addresses, Tensor.__dlpack_c_exchange_api__)
        self.instruction_set: str = instruction_set or usable[0]
        index = usable.index(self.instruction_set)
        self.forward = functools.partial(native.forward, index)
        self.backward = functools.partial(native.backward, index)
        self.chain_forward = functools.partial(native.chain_forward, index)
        self.chain_backward = functools.partial(native.chain_backward, index)


def _library_with_threads() -> str:
    if sys.platform == "win32":
        # Windows does not look for a symbol in the libraries that a library depends on.
        return os.path.join(os.path.dirname(torch.__file__), "lib", "torch_cpu.dll")
    return torch._C.__file__


def _load() -> Extension | str:
    """The installed extension, or the reason why there is none."""
    try:
        native = importlib.import_module("linstack._native")
        return Extension(native, os.environ.get("LINSTACK_ISA"))
    except ModuleNotFoundError:
        return (
            "its extension was not built: reinstall it where there are a C++17 compiler and "
            "Python's headers (Python.h, from a package such as python3-dev)"
        )
    except (ImportError, OSError) as error:
        return f"its extension cannot run here ({error})"
    except AttributeError as error:
        return f"torch {torch.__version__} does not lend its threads or its tensors ({error})"


EXTENSION = _load()


def absence() -> str | None:
    return EXTENSION if isinstance(EXTENSION, str) else None


def runs_on() -> str:
    assert isinstance(EXTENSION, Extension)
    return EXTENSION.instruction_set


def takes(dtype: torch.dtype, device: torch.device) -> bool:
    return dtype == torch.float32 and device.type == "cpu"


def refusal(spec: Spec, signature: Signature) -> str | None:
    # No shape is declined: the kernel has a method for each kind, and its own rule for choosing.
    if takes(signature.dtype, signature.device):
        return absence()
    return f"it expects torch.float32 on cpu, got {signature.dtype} on {signature.device}"


def plan(spec: Spec, signature: Signature, is_forced: bool) -> KernelPlan:
    assert isinstance(EXTENSION, Extension)
    found = KernelPlan(spec, signature, EXTENSION)
    found.backend = "cpu"
    return found
