"""The scripts that measure patched models, at small sizes."""

import json
import runpy
from pathlib import Path

import pytest
from typer.testing import CliRunner

from fusewright.harness import accuracy

pytest.importorskip("transformers")


@pytest.fixture
def run(tmp_path):
    def figures(script, arguments):
        app = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks" / script))["app"]
        result = CliRunner().invoke(app, [*arguments.split(), "--json", str(tmp_path / "out")], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return json.loads((tmp_path / "out").read_text())

    return figures


def test_a_packed_fine_tune_follows_the_stock_loss(run):
    try:
        figures = run("packed_finetune.py", "--steps 2 --documents 3 --layers 2")
    except OSError as error:
        pytest.skip(f"the model could not be downloaded: {error}")
    assert figures["largest_gap"] < figures["largest_gap_with_leaks"] / 10


def test_the_training_step(run, device):
    (case,) = run("packed_training.py", "--small --tokens 256 --documents 4 --against sdpa --turns 1")["cases"]
    assert case["gradient_gap"] <= accuracy.CHAIN and case["speedup"] > 0
    assert ("reference" in case["backends"]) == (device.type == "cpu")


def test_the_protein_trunks(run):
    esmfold, esmfold2 = run("protein_trunk.py", "--small --length 24 --turns 1")["cases"]
    assert (esmfold["fused_layers"], esmfold2["fused_layers"]) == (12, 4)
    assert esmfold["patched"]["error"] <= accuracy.CHAIN
    assert esmfold2["patched"]["error"] <= 2 * esmfold2["stock"]["error"]


def test_the_patched_paths(run):
    rows = {
        "mla/*/padded/fp8/*": "mla.decode",
        "llama/*/train/packed/1x512": "attention.attention",
        "esmfold2/eval/32": "trimul.triangle_multiplication",
    }
    cases = run("patched_paths.py", "--small --layers 1 --seconds 0 --row " + " --row ".join(rows))["cases"]
    for case, operator in zip(cases, rows.values(), strict=True):
        assert operator in case["forced"]["operators"] and case["forced"]["speedup"] > 0
    deciding = [None, "MIN_TRAINED_SCORES[sdpa]", None]
    assert [case["threshold"] for case in cases] == deciding
