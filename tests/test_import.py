"""What `import fusewright` loads decides its time, and what it needs."""

import json
import os
import subprocess
import sys

import pytest
import torch

import fusewright

LATER = ("compat", "distributed", "models")
SCRIPT = """
import json, sys, torch

def operators():
    return sorted(name for name in torch._C._dispatch_get_all_op_names() if name.startswith("fusewright::"))

before = set(sys.modules)
import fusewright
facts = dict(modules=sorted(set(sys.modules) - before), names=dir(fusewright), operators=operators())
from fusewright import *
print(json.dumps(facts | dict(all_operators=operators(), all_modules=sorted(sys.modules))))
"""


@pytest.fixture(scope="module")
def fresh():
    """Facts about a new process that has no GPU."""
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    run = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout)


def test_it_adds_only_the_families_to_torch(fresh):
    assert {name.partition(".")[0] for name in fresh["modules"]} - sys.stdlib_module_names == {"fusewright"}
    parts = {name.split(".")[1] for name in fresh["modules"] if name.startswith("fusewright.")}
    families = {"attention", "gdn", "mla", "moe", "norm", "pairformer", "rope", "trimul"}
    assert parts == families | {"device", "formats", "runtime"}


def test_no_part_imports_triton_or_transformers(fresh):
    assert {"fusewright.models", "triton", "transformers"} & set(fresh["all_modules"]) == {"fusewright.models"}


def test_every_operator_is_registered_at_once(fresh):
    assert "fusewright::mla_decode" in fresh["operators"] and fresh["operators"] == fresh["all_operators"]


def test_the_later_packages_are_listed_and_others_are_refused(fresh):
    assert set(LATER) <= set(fresh["names"])
    with pytest.raises(AttributeError, match="no attribute 'modles'"):
        _ = fusewright.modles


def test_a_compiled_function_may_be_the_first_to_name_one(monkeypatch):
    def call(q):
        return fusewright.compat.flash_attn.flash_attn_func(q, q, q)

    q = torch.randn(1, 8, 2, 16)
    expected = call(q)
    monkeypatch.delattr(fusewright, "compat")
    assert torch.equal(torch.compile(call, fullgraph=True, backend="eager")(q), expected)
