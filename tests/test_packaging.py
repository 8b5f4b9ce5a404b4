"""The sdist, the wheel, and installs from each source, run outside the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

import linstack

from .support import ROOT, run_python

pytestmark = pytest.mark.xdist_group("packaging")


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """The sdist, and the wheel that is built from it."""
    source = tmp_path_factory.mktemp("source")
    for name in ("src", "csrc"):
        ignore = shutil.ignore_patterns("*.so", "*.egg-info")
        shutil.copytree(ROOT / name, source / name, ignore=ignore)
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md"):
        shutil.copy(ROOT / name, source)
    run_python("-m", "build", "--no-isolation", cwd=source)
    (sdist,), (wheel,) = (source.glob(f"dist/*{suffix}") for suffix in (".tar.gz", ".whl"))
    return sdist, wheel


def _install_and_run(source, site, *arguments, **variables):
    """What it ran on, and what it warned of."""
    options = "--no-deps", "--no-index", "--no-cache-dir", "--no-build-isolation", "--target", site
    run_python("-m", "pip", "install", *options, source, env=os.environ | variables)
    command = sys.executable, "-W", "always::UserWarning", ROOT / "tests" / "installed.py"
    environment = os.environ | {"PYTHONPATH": str(site)}
    done = subprocess.run(
        [*command, *arguments], cwd=site, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    location, runs_on = done.stdout.split()
    assert location == str(site / "linstack" / "__init__.py")
    return runs_on, done.stderr


def test_the_wheel(dist, tmp_path):
    wheel = dist[1]
    assert "-cp310-abi3-" in wheel.name
    names = set(zipfile.ZipFile(wheel).namelist())
    sources = {str(path.relative_to(ROOT / "src")) for path in (ROOT / "src").rglob("*.py")}
    extras = {"linstack/py.typed", "linstack/_native.abi3.so"}
    assert {name for name in names if ".dist-info/" not in name} == sources | extras
    runs_on, warnings = _install_and_run(wheel, tmp_path, "--kernel")
    assert (runs_on, "linstack" in warnings) == (linstack.backends()["cpu"], False)


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a clone")
def test_a_git_url(tmp_path):
    runs_on, _ = _install_and_run(f"git+{ROOT.as_uri()}", tmp_path, "--kernel")
    assert runs_on == linstack.backends()["cpu"]


def test_with_no_compiler_it_runs_on_aten_and_says_once_why(dist, tmp_path):
    runs_on, warnings = _install_and_run(dist[0], tmp_path, CC="false", CXX="false")
    assert runs_on == "aten"
    assert warnings.count("its extension was not built") == 1
