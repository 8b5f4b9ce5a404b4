"""`accelerate` knows a class by its code, wherever that lives."""

import importlib.util
import inspect
import itertools
import pickle
import sys

import pytest
import tabm
import torch
from torch import nn
from torch.testing import assert_close

import linstack
from benchmarks.peers import original_packed_layer, original_stacked
from linstack import accelerate
from linstack._other_packages.fingerprints import code_of
from linstack._other_packages.table import KNOWN_CLASSES
from tests.support import chains_behind, ran_on_a_kernel

pytestmark = pytest.mark.filterwarnings("error:linstack")
LINE = "x = x * self.s\n"
CHANGES = {
    "a clamp": "x = x.clamp(max=1e6)",
    "in eval mode only": "x = x if self.training else 2 * x",
    "in the gradient only": "x = 2 * x - x.detach()",
    "behind a new option": "x = x / getattr(self, 'temperature', 1)",
}
_numbers = itertools.count()


@pytest.fixture
def copy_of(tmp_path, monkeypatch):
    """Imports the installed file of a module under another name, with some text replaced."""

    def load(module, *replacements, name="elsewhere"):
        text = inspect.getsource(module)
        for old, new in replacements:
            assert old in text
            text = text.replace(old, new)
        path = tmp_path / f"copy{next(_numbers)}.py"
        path.write_text(text)
        spec = importlib.util.spec_from_file_location(name, path)
        found = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, name, found)
        spec.loader.exec_module(found)
        return found

    return load


def _changed(line):
    return LINE, f"{LINE}        {line}\n"


def _layer(package):
    return package.LinearBatchEnsemble(4, 5, k=3, scaling_init="normal")


def test_a_copy_under_other_names_and_with_other_comments(copy_of):
    mine = copy_of(
        tabm,
        ("LinearBatchEnsemble", "RankOne"),
        ("LinearEnsemble", "Stacks"),
        ("MLPBackboneBatchEnsemble", "Trunk"),
        ("for block in self.blocks:", "for each in (\n self.blocks\n):  # a remark"),
        ("x = block(x)", "x = each(x)"),
        ("x: Tensor) -> Tensor", "x) -> 'torch.Tensor'"),
        ("The input must have", "It needs"),
        ("_check_input_ndim", "_expect_rank"),
    )
    model, x = mine.TabM.make(n_num_features=4, d_out=1, d_block=8).eval(), torch.randn(5, 4)
    expected = model(x)
    y = accelerate(model)(x)
    assert_close(y, expected)
    assert [chain.count("product") for chain in chains_behind(y)] == [3]
    assert ran_on_a_kernel(model.output(torch.randn(2, 32, 8)))
    y[:, 1].sum().backward()
    assert linstack.clip_grad_norm_(model, 1).nonzero().tolist() == [[1]]


@pytest.mark.parametrize("line", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("name", ["tabm", "elsewhere"])
def test_changed_code_is_left_alone(copy_of, line, name):
    package = copy_of(tabm, _changed(line), name=name)
    model = nn.Sequential(_layer(package), nn.ReLU(), nn.Linear(5, 2))
    with pytest.warns(UserWarning, match=r"0 \(LinearBatchEnsemble\) as it is: its code differs"):
        accelerate(model)
    assert type(model[0]) is package.LinearBatchEnsemble
    assert chains_behind(model(torch.randn(2, 3, 4))) == [["relu", "product", "shift"]]


@pytest.mark.parametrize(
    ("replacement", "build"),
    [
        (("value.ndim != required_ndim", "value.ndim > required_ndim"), _layer),
        (("self.weight.shape[0]\n", "1\n"), lambda package: package.LinearEnsemble(4, 5, k=3)),
        (("def forward(self, x: Tensor)", "def forward(self, x: Tensor, gate=None)"), _layer),
        (("    def forward(", "    @torch.no_grad()\n    def forward("), _layer),
    ],
    ids=["a function", "a property", "an argument", "a decorator"],
)
def test_so_is_a_class_with_a_change_around_its_forward(copy_of, replacement, build):
    with pytest.warns(UserWarning, match="its code differs"):
        assert not hasattr(accelerate(build(copy_of(tabm, replacement))), "_linstack_match")


def test_a_changed_container_still_calls_its_own_code(copy_of):
    package = copy_of(tabm, ("x = block(x)", "x = block(x).clamp(max=0.01)"))
    model, x = package.TabM.make(n_num_features=4, d_out=1, d_block=8).eval(), torch.randn(5, 4)
    expected = model(x)
    with pytest.warns(UserWarning, match=r"backbone \(MLPBackboneBatchEnsemble\) as it is"):
        assert_close(accelerate(model)(x), expected)


def test_a_common_name_alone_is_no_reason_to_warn():
    class MLP(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = tabm.LinearEnsemble(4, 5, k=3)

        def forward(self, x):
            return self.layer(x).sin()

    assert type(accelerate(MLP())) is MLP
    assert "differs" not in str(linstack.explain(MLP(), torch.ones(2, 3, 4)))


def test_a_subclass_with_its_own_call_is_left_alone():
    class Doubled(tabm.LinearEnsemble):
        def __call__(self, x):
            return 2 * super().__call__(x)

    with pytest.warns(UserWarning, match="it has its own __call__"):
        accelerate(Doubled(4, 5, k=3))


@pytest.mark.parametrize("line", CHANGES.values(), ids=CHANGES)
def test_a_pickle_opened_on_changed_code(copy_of, line):
    stored = pickle.dumps(accelerate(nn.Sequential(_layer(copy_of(tabm)), nn.Tanh())))
    x = torch.randn(2, 3, 4, requires_grad=True)
    assert chains_behind(pickle.loads(stored)(x))
    package = copy_of(tabm, _changed(line))
    with pytest.warns(UserWarning, match="no longer accelerates the LinearBatchEnsemble"):
        model = pickle.loads(stored).eval()
    plain = _layer(package).eval()
    plain.load_state_dict(model[0].state_dict())
    ys = model(x), plain(x).tanh()
    assert_close(*((y, torch.autograd.grad(y.sum(), x)) for y in ys), rtol=0, atol=0)


def test_code_that_is_replaced_later_is_honoured(monkeypatch):
    model = accelerate(nn.Sequential(_layer(tabm), nn.Identity(), nn.Tanh()))
    packed = accelerate(original_packed_layer()(4, 4, 2, 2))
    x, forward = torch.randn(2, 3, 4), tabm.LinearBatchEnsemble.forward
    expected = model(x)
    monkeypatch.setattr(tabm.LinearBatchEnsemble, "forward", lambda self, x: -forward(self, x))
    monkeypatch.setattr(
        inspect.getmodule(original_packed_layer()), "packed_linear", lambda **kwargs: 7
    )
    assert_close(model(x), -expected)
    assert packed(torch.ones(2, 8)) == 7
    monkeypatch.undo()
    assert chains_behind(model(x))
    assert ran_on_a_kernel(packed(torch.ones(2, 8)))


def test_a_file_that_has_changed_since_its_import_is_not_believed(copy_of):
    package = copy_of(tabm, (LINE, "x = x * self.s.abs()\n"))
    with open(package.__file__, "w") as file:
        file.write(inspect.getsource(tabm))
    with pytest.warns(UserWarning, match="if the file has changed, restart Python"):
        accelerate(_layer(package))


def test_a_class_without_source_is_told():
    names = dict(vars(tabm))
    exec(inspect.getsource(tabm.LinearBatchEnsemble), names)
    with pytest.warns(UserWarning, match="is in no file or notebook"):
        accelerate(names["LinearBatchEnsemble"](4, 5, k=3, scaling_init="normal"))


@pytest.mark.parametrize(
    ("build", "args", "kwargs"),
    [
        (lambda: tabm.LinearEnsemble(4, 5, k=3), (), {"output_subset": torch.tensor([0])}),
        (lambda: tabm.LinearEnsemble(4, 5, k=3), (torch.tensor([0]),), {}),
        (lambda: original_stacked()(3, 4, 5), (), {"reduce": "sum"}),
    ],
)
def test_an_unknown_argument_goes_to_the_original(build, args, kwargs):
    with pytest.raises(TypeError, match=rf"{type(build()).__name__}\.forward\(\)"):
        accelerate(build())(torch.randn(2, 3, 4), *args, **kwargs)


def test_arguments_by_name():
    x = torch.randn(2, 3, 4)
    assert ran_on_a_kernel(accelerate(_layer(tabm))(x=x))
    assert ran_on_a_kernel(accelerate(original_packed_layer()(2, 2, 2, 2))(inputs=x))


def test_no_two_rows_share_a_fingerprint():
    fingerprints = [each for row in KNOWN_CLASSES for each in row.fingerprints.split()]
    assert len(set(fingerprints)) == len(fingerprints)
    assert code_of(tabm.LinearEnsemble).fingerprint in fingerprints
