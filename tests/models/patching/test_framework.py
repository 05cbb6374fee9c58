"""The framework, with kinds of its own in the table."""

import copy
import inspect
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn

from fusewright import models
from fusewright.models.patching import edits, table
from fusewright.models.patching.kind import Kind


def scaled(module, stock, x):
    return module.factor * stock(x)


def scale(site):
    edits.assign(site.module, "factor", site.options["factor"])
    edits.wrap(site.module, "forward", scaled)


SCALED = Kind(
    "linear",
    lambda module: isinstance(module, nn.Linear),
    lambda site: None if site.module.bias is None else "it has a bias",
    scale,
    {"factor": (2, 3)},
)
X = torch.ones(4)


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setattr(table, "KINDS", (SCALED,))
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False), nn.Identity())


def test_the_report_names_what_changed_and_why_the_rest_did_not(model):
    report = models.patch(model)
    assert report.changed == ["1", "2"] and report.left == {"0": "it has a bias"}
    assert str(report) == "left linear: 0, because it has a bias\nchanged linear: * (2 layers)"
    assert str(models.patch(nn.ReLU())) == "found no layer of a known kind"


def test_unpatch_leaves_no_trace(model):
    stock, names, attributes = model(X), list(model.state_dict()), set(vars(model[1]))
    models.patch(model)
    assert torch.equal(model(X), 4 * stock) and list(model.state_dict()) == names
    assert list(inspect.signature(model[1].forward).parameters) == ["input"]
    models.unpatch(model)
    assert torch.equal(model(X), stock) and set(vars(model[1])) == attributes


def test_patching_again_starts_from_the_stock_model(model):
    stock = model(X)
    assert models.patch(model) == models.patch(model, factor=3)
    torch.testing.assert_close(model(X), 9 * stock)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_patched_and_stands_alone(model, clone):
    stock = model(X)
    models.patch(model)
    twin = clone(model)
    nn.init.zeros_(model[2].weight)
    assert torch.equal(twin(X), 4 * stock)
    models.unpatch(twin)
    assert torch.equal(twin(X), stock) and model[1].factor == 2


@pytest.mark.parametrize("hooked_first", [False, True])
def test_device_hooks_stay_around_the_forward(model, hooked_first):
    hooks = pytest.importorskip("accelerate.hooks")
    stock = model(X)
    steps = [lambda: models.patch(model), lambda: hooks.add_hook_to_module(model[1], hooks.ModelHook())]
    for step in reversed(steps) if hooked_first else steps:
        step()
    assert torch.equal(model(X), 4 * stock)
    models.unpatch(model)
    assert torch.equal(model(X), stock) and "forward" in vars(model[1])


def test_an_error_leaves_the_stock_model(model, monkeypatch):
    broken = Kind("broken", lambda module: isinstance(module, nn.Identity), lambda site: None, lambda site: 1 / 0)
    monkeypatch.setattr(table, "KINDS", (SCALED, broken))
    stock = model(X)
    with pytest.raises(ZeroDivisionError):
        models.patch(model)
    assert torch.equal(model(X), stock)


def test_bad_arguments_are_named(model):
    with pytest.raises(TypeError, match="model is a str"):
        models.patch("a name")
    with pytest.raises(TypeError, match="option 'size'; accepted: factor"):
        models.patch(model, size=1)
    with pytest.raises(ValueError, match="factor is 5; accepted: 2, 3"):
        models.patch(model, factor=5)


def test_patching_needs_no_transformers():
    code = "import sys; sys.modules['transformers'] = None; import torch; from fusewright import models; "
    run = subprocess.run([sys.executable, "-c", code + "print(models.patch(torch.nn.ReLU()))"], capture_output=True)
    assert b"found no layer" in run.stdout, run.stderr
