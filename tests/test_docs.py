"""The code in the README, the manual, the docstrings, the examples and the benchmark runs."""

import doctest
import re

import pytest
import torch

import linstack
from benchmarks.gpu.rig import rehearsing
from tests.support import ROOT, run_python

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
PUBLIC = [
    getattr(linstack, name) for name in linstack.__all__ if name not in ("functional", "optim")
]
PUBLIC += [linstack.optim.AdamW, linstack.optim.SGD]
PUBLIC += [getattr(linstack.functional, name) for name in linstack.functional.__all__]


def _code(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


@pytest.mark.parametrize(
    "page", [page for page in PAGES if _code(page)], ids=lambda page: page.name
)
def test_pages(page):
    exec(compile(_code(page), page, "exec"), {})


def test_the_captured_update_calls_cuda_as_it_is_declared():
    code = _code(ROOT / "docs" / "gpu.md")
    with rehearsing():
        exec(code.replace("inputs.is_cuda", "True"), {})
        assert torch.cuda.CUDAGraph.return_value.replay.call_count == 5


def _anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_links_between_pages():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
            linked = page.parent / target if target else page
            assert linked.exists(), f"{page.name} links to {target}"
            assert not anchor or anchor in _anchors(linked), f"{page.name} links to #{anchor}"


@pytest.mark.parametrize("public", PUBLIC, ids=lambda public: public.__name__)
def test_docstrings(public):
    names = {"torch": torch, "linstack": linstack} | {each.__name__: each for each in PUBLIC}
    runner = doctest.DocTestRunner()
    for test in doctest.DocTestFinder().find(public, module=False, globs=names):
        if "child_class" not in test.name:  # one of torch's
            assert test.examples or ".from_" not in test.name, test.name
            runner.run(test)
    assert runner.tries > 0
    assert runner.failures == 0


@pytest.mark.slow
def test_the_demo_learns(tmp_path):
    plot = tmp_path / "plot.png"
    output = run_python("examples/mnist.py", "--epochs", 3, "--seeds", 1, "--plot", plot)
    accuracies = [float(number) for number in re.findall(r"([\d.]+)%", output)]
    assert len(accuracies) == 7
    assert min(accuracies) > 80
    assert f"cpu ({linstack.backends()['cpu']})" in output
    assert plot.exists()


@pytest.mark.slow
def test_tabm_reaches_the_same_score():
    output = run_python("examples/tabular.py", "--epochs", 5)
    plain, fused, fast = (float(number) for number in re.findall(r"RMSE ([\d.]+)", output))
    assert plain < 5  # Guessing the mean gives 7.8.
    assert fused == pytest.approx(plain, abs=0.01)
    assert fast == pytest.approx(plain, rel=0.05)


@pytest.mark.slow
def test_lifelong_learning_forgets_nothing():
    output = run_python("examples/lifelong.py", "--tasks", 2, "--epochs", 3)
    assert output.endswith("earlier task: 0.0\n")
    assert min(float(number) for number in re.findall(r"([\d.]+)%", output)[:6]) > 60


@pytest.mark.slow
def test_the_best_of_many():
    output = run_python("examples/best_of_many.py", "--models", 4, "--keep", 2, "--epochs", 2)
    accuracies = [float(number) for number in re.findall(r"([\d.]+)%", output)]
    assert len(accuracies) == 5
    assert min(accuracies) > 80


@pytest.mark.slow
def test_the_sweep_stops_what_does_not_learn(tmp_path):
    arguments = "--rates", 0, 0.01, "--decays", 0.1, "--epochs", 4, "--patience", 1
    output = run_python("examples/sweep.py", *arguments, "--plot", plot := tmp_path / "plot.png")
    assert "rate 0.01 and decay 0.1" in output
    assert float(re.search(r"([\d.]+)%", output)[1]) > 80
    assert int(re.search(r"2 settings and (\d+) epochs", output)[1]) <= 6
    assert plot.exists()


@pytest.mark.slow
def test_redq_fits_its_critics():
    output = run_python("examples/redq.py", "--episodes", 1, "--updates", 2)
    assert float(re.search(r"critics (\S+)", output)[1]) < 5  # Predicting zero gives about 40.


@pytest.mark.slow
def test_an_ensemble_is_less_sure_of_noise():
    output = run_python("examples/uncertainty.py", "--members", 3, "--epochs", 1)
    digits, noise = (map(float, row) for row in re.findall(r"([\d.]+)% +(\S+) +(\S+)", output))
    accuracy, entropy, information = digits
    assert accuracy > 80
    assert 0 < information < entropy
    assert all(a > b for a, b in zip([*noise][1:], (entropy, information), strict=True))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tables", "shape"),
    [
        pytest.param(
            ["dense", "rank-1", "logsumexp-per-stack"], "8,3,16,32", marks=pytest.mark.thorough
        ),
        (["routed-skewed", "ensembles", "conv1d", "adapters"], "8,2,3,16,32"),
        (
            [
                "tabm",
                "critics-droq",
                "critics-acting",
                "mlp-norm",
                "any-sb3",
                "any-pair",
                "dense-autocast",
            ],
            "8,3,16,32",
        ),
    ],
)
def test_the_benchmark_reports_each_table(tmp_path, tables, shape):
    report = tmp_path / "report.md"
    run_python(
        "-m",
        "benchmarks",
        *tables,
        "--quick",
        "--seconds=0.001",
        "--shape",
        shape,
        "--output",
        report,
    )
    assert re.findall(r"### (.*)", report.read_text()) == tables
    assert report.with_suffix(".png").exists()


@pytest.mark.slow
def test_the_benchmark_reports_the_worst_of_random_models(tmp_path):
    report = tmp_path / "report.md"
    run_python("-m", "benchmarks", "random", 0, 10, 15, "--seconds=0.001", "--output", report)
    assert sorted(re.findall(r"\| (\d+): ", report.read_text())) == sorted(["0", "10", "15"] * 2)
