"""What the benchmark runs on."""

import ctypes
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import torch

import linstack


def describe(device: torch.device, dtype: torch.dtype) -> list[str]:
    packages = ["torch", "stacked-linear", "torch-uncertainty", "tabm"]
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
        hardware += f", float32 matmul precision {torch.get_float32_matmul_precision()}"
        packages.append("triton")
    else:
        packages += ["jax"] if find_spec("jax") else []
        hardware = (
            f"{_processor()}, {torch.get_num_threads()} threads, "
            f"kernel: {linstack.backends().get('cpu', 'none')}, FMA peak: {_fma_peak()}"
        )
        if is_on_intel_paths():
            hardware += "; MKL is made to take its Intel paths, as a stand-in for such a processor"
    versions = ", ".join(f"{name} {version(name)}" for name in packages)
    return [hardware, f"{dtype}, Python {platform.python_version()}, {versions}"]


def is_on_intel_paths() -> bool:
    return "intel_paths.so" in os.environ.get("LD_PRELOAD", "")


def rerun_if_asked(for_intel_paths: bool) -> None:
    """Run this command again with intel_paths.c preloaded, and exit with its status."""
    if not for_intel_paths or is_on_intel_paths():
        return
    source = Path(__file__).with_name("intel_paths.c")
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/intel_paths.so"
        compiler = os.environ.get("CC", "cc")
        subprocess.run([compiler, "-shared", "-fPIC", source, "-o", library], check=True)
        sys.exit(subprocess.call(sys.orig_argv, env=os.environ | {"LD_PRELOAD": library}))


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    pattern = r"cpu family\s*: (\d+)\nmodel\s*: (\d+)\nmodel name\s*: (.*)"
    if found := re.search(pattern, text):
        return f"{found[3]} (family {found[1]}, model {found[2]})"
    return platform.processor() or platform.machine()


def _fma_peak() -> str:
    source = Path(__file__).with_name("fma_peak.c")
    flags = ["-O3", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"]
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder) / "fma_peak.so"
        try:
            subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", library], check=True)
        except (OSError, subprocess.CalledProcessError):
            return "unknown (no C compiler)"
        spin = ctypes.CDLL(str(library)).spin
    spin.argtypes, spin.restype = [ctypes.c_long], ctypes.c_double
    threads = torch.get_num_threads()
    rates = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(10):
            start = time.perf_counter()
            operations = sum(pool.map(spin, [10_000_000] * threads))
            rates.append(operations / (time.perf_counter() - start))
    return f"{max(rates) / 1e9:.0f} GFLOP/s"
