"""Builds the CPU kernel. Everything else is in pyproject.toml."""

import os
import sysconfig
from glob import glob

from setuptools import Extension, setup

# One build serves every Python from 3.10 on. A free-threaded one has no limited API.
is_abi3 = not sysconfig.get_config_var("Py_GIL_DISABLED")

kernel = Extension(
    "linstack._native",
    sources=sorted(glob("csrc/*.cpp")),
    depends=sorted(glob("csrc/**/*.h", recursive=True)),
    define_macros=[("Py_LIMITED_API", "0x030A0000")] if is_abi3 else [],
    extra_compile_args=["-std=c++17", "-O3", "-g0", "-ffp-contract=fast", "-fvisibility=hidden"],
    language="c++",
    py_limited_api=is_abi3,
    # Without a compiler an install succeeds, and torch's operators run instead. A release must not.
    optional=os.environ.get("LINSTACK_REQUIRE_KERNEL") != "1",
)

setup(ext_modules=[kernel], options={"bdist_wheel": {"py_limited_api": "cp310"}} if is_abi3 else {})
