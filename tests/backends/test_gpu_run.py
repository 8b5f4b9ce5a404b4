"""`make gpu`, rehearsed on the CPU, and the table that "auto" gets from its lines."""

import io
import json
import subprocess
import sys
import time
from pathlib import Path

import pytest

import linstack
from benchmarks.gpu import summary
from benchmarks.gpu.__main__ import STAGES, run_stage
from benchmarks.gpu.preparing import fingerprint
from linstack._backends.gpu import measured
from linstack._backends.gpu.measured import Region
from tests.support import ROOT, run_python


def test_the_deadlines_add_up_to_less_than_ten_minutes():
    assert sum(seconds for _, seconds in STAGES.values()) < 590


@pytest.mark.thorough
@pytest.mark.skipif("triton" not in linstack.backends(), reason="needs Triton")
def test_a_rehearsal_runs_every_stage(tmp_path):
    output = tmp_path / "run.jsonl"
    options = "--rehearse", "--precision", "bfloat16", "--patience", "10", "--output", output
    # DRVI's stage is a fault where scvi-tools is not installed, so the exit status may be 1.
    subprocess.run([sys.executable, "-m", "benchmarks.gpu", *options], cwd=ROOT, check=False)
    lines = summary.read([output])
    assert list(dict.fromkeys(line["stage"] for line in lines)) == list(STAGES)
    for line in lines:
        assert "raised" not in line or "No module named 'scvi'" in line["raised"], line
        assert "late" not in line
        if line["stage"] in ("values", "compiled"):
            assert line["passed"], line
        # The rehearsal's graph replays nothing, and the check must notice that.
        if line["stage"] == "graphs":
            assert line["error"] == 0 if "dropout" in line["job"] else line["error"] > 0.5
    assert summary.wins(lines) == {}
    assert "its times mean nothing" in run_python("-m", "benchmarks.gpu.summary", output)


@pytest.mark.slow
def test_a_stage_goes_on_after_an_error_and_ends_at_its_deadline():
    def items():
        yield {"name": "raises"}, lambda: 1 / 0
        yield {"name": "wrong"}, lambda: {"passed": False}
        yield {"name": "hangs"}, lambda: time.sleep(600)
        yield {"name": "never begun"}, dict

    script = io.StringIO()
    assert run_stage("test", items(), time.monotonic() + 2, script) == 2
    first, second, last = map(json.loads, script.getvalue().splitlines())
    assert "ZeroDivisionError" in first["raised"]
    assert (second["name"], last) == ("wrong", {"stage": "test", "late": True})


def _run(tmp_path, gains, passed=True, **constants):
    """Made-up lines, with these gains of Triton in training at 1, 4 and 16 times the rows."""
    run = {"stage": "constants", "capability": [9, 0], "code": fingerprint(), "is rehearsal": False}
    lines = [run | constants]
    if passed is not None:
        lines += [{"stage": "values", "path": "triton", "precision": "tf32", "passed": passed}]
    for times, gain in zip((1, 4, 16), gains, strict=True):
        call = {"table": "routed", "shape": [8 * times, 2, 4, 32, 64], "precision": "tf32"}
        seconds = {"forward": {"aten": 2, "triton": 1}, "train": {"aten": gain, "triton": 1}}
        lines.append({"stage": "ladder", **call, **seconds})
    path = tmp_path / "run.jsonl"
    path.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    return summary.wins(summary.read([path]))


def test_triton_is_selected_from_the_size_at_which_it_wins_for_good(tmp_path):
    key, least = ((9, 0), "tf32", "routed"), 8 * 2 * 32 * 64
    assert _run(tmp_path, (2, 2, 2)) == {key: Region(least, 32, 32)}
    assert _run(tmp_path, (2, 1.04, 2)) == {key: Region(16 * least, 32, 32)}
    assert _run(tmp_path, (2, 2, 0.9)) == {}


@pytest.mark.parametrize(
    "flaw",
    [{"passed": False}, {"passed": None}, {"code": "other"}, {"is rehearsal": True}],
    ids=str,
)
def test_a_run_with_a_flaw_selects_nothing(tmp_path, flaw):
    assert _run(tmp_path, (2, 2, 2), **flaw) == {}


def test_the_table_is_that_of_the_committed_runs(tmp_path):
    source = Path(measured.__file__).read_text()
    committed = summary.wins(summary.read(sorted(summary.RUNS.glob("*.jsonl"))))
    assert committed == measured.WINS
    found, names = _run(tmp_path, (2, 2, 2)), {}
    exec(summary.with_wins(source, found), names)
    assert names["WINS"] == found
