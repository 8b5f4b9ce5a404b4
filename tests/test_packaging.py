"""The sdist, the wheel, and installs from each source, run outside the checkout."""

import inspect
import os
import pickle
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import linstack
from linstack._torch.names import library_with_threads
from tests.support import ROOT, run_python

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("packaging")]


def _sources(folder):
    for name in ("src", "csrc"):
        ignore = shutil.ignore_patterns("*.so", "*.egg-info")
        shutil.copytree(ROOT / name, folder / name, ignore=ignore)
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md"):
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture(scope="module")
def unoptimised(tmp_path_factory):
    """The variables for a quick build. All other tests run on the optimised one."""
    compiler = tmp_path_factory.mktemp("compiler") / "unoptimised"
    compiler.write_text(f'#!/bin/sh\nexec {os.environ.get("CXX", "c++")} "$@" -O0\n')
    compiler.chmod(0o755)
    return {"CC": str(compiler), "CXX": str(compiler)}


@pytest.fixture(scope="module")
def dist(tmp_path_factory, unoptimised):
    """The sdist, and the wheel that is built from it."""
    source = _sources(tmp_path_factory.mktemp("source"))
    run_python("-m", "build", "--no-isolation", cwd=source, env=os.environ | unoptimised)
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


@pytest.mark.thorough
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a clone")
def test_a_git_url(tmp_path, unoptimised):
    source, site = f"git+{ROOT.as_uri()}", tmp_path / "site"
    runs_on, _ = _install_and_run(source, site, "--kernel", **unoptimised)
    assert runs_on == linstack.backends()["cpu"]


def test_with_no_compiler_it_runs_on_aten_and_says_once_why(dist, tmp_path):
    runs_on, warnings = _install_and_run(dist[0], tmp_path, CC="false", CXX="false")
    assert runs_on == "aten"
    assert warnings.count("its extension was not built") == 1
    assert re.search(r"compiler.*Python\.h", warnings)


def test_make_dist_fails_where_the_kernel_does_not_build(tmp_path):
    make = ["make", "--dry-run", "--old-file=setup", "--no-print-directory", "BIN=BIN", "dist"]
    recipe = subprocess.run(make, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    command = recipe.strip().replace("BIN/python", shlex.quote(sys.executable)) + " --no-isolation"
    broken = os.environ | {"CC": "false", "CXX": "false"}
    done = subprocess.run(
        command, shell=True, cwd=_sources(tmp_path), env=broken, capture_output=True, text=True
    )
    assert done.returncode != 0
    assert "building 'linstack._native' extension" in done.stdout + done.stderr
    assert not list(tmp_path.glob("dist/*.whl"))


def test_on_windows_the_threads_are_looked_up_in_torch_cpu(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    assert Path(library_with_threads()).parts[-3:] == ("torch", "lib", "torch_cpu.dll")


@pytest.mark.parametrize("name", sorted({*linstack.__all__} - {"functional", "optim"}))
def test_each_public_name_shows_its_source(name):
    public = getattr(linstack, name)
    assert re.search(rf"^(class|def) {name}\(", inspect.getsource(public), re.MULTILINE)
    if isinstance(public, type):
        assert f"clinstack\n{name}\n".encode() in pickle.dumps(public, protocol=2)
