"""The builds of `make sanitize` do catch a fault."""

import pytest

from tests.support import SANITIZED, run_python

_SCRIPT = """
import sys, torch, linstack
from linstack._backends import cpu
from benchmarks.extensions import load_extension
from tests.support import SANITIZED
cpu.EXTENSION = cpu.Extension(load_extension(SANITIZED / sys.argv[1]))
x = torch.randn(60, 3, 64)
x.untyped_storage().resize_(x.nbytes - 4)
linstack.functional.stacked_linear(x, torch.randn(3, 64, 64))
"""


@pytest.mark.skipif(not SANITIZED, reason="needs make sanitize")
@pytest.mark.parametrize("build", ["native.so", "portable.so"])
def test_reading_one_float_too_many_is_reported(build):
    with pytest.raises(AssertionError, match="AddressSanitizer"):
        run_python("-c", _SCRIPT, build)
