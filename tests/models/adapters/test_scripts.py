"""The scripts that measure QLoRA, at small sizes."""

import importlib
import json

import pytest
from support.checkpoints import write_tiny
from typer.testing import CliRunner

pytest.importorskip("trl")


@pytest.fixture
def run(tmp_path):
    def figures(script, arguments):
        app = importlib.import_module(script).app
        result = CliRunner().invoke(app, [*arguments.split(), "--json", str(tmp_path / "out")], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return json.loads((tmp_path / "out").read_text())

    return figures


def test_the_step(run):
    figures = run("qlora", "--small --model qwen3-30b --tokens 128 --turns 1")
    assert sum(figures["lengths"]) == 128 and 4 < figures["sides"]["fusewright"]["loss"] < 6


def test_the_fine_tune(run, tmp_path):
    write_tiny(tmp_path / "model", "llama")
    (tmp_path / "text").write_text("w3 w4 w5 w6 so. " * 20)
    figures = run("qlora_finetune", f"--model {tmp_path}/model --text {tmp_path}/text --steps 4 --tokens 32")
    held = figures["held_out_losses"]
    assert (
        held["merged"] == pytest.approx(held["packed, with its adapter"], rel=1e-2) and held["merged"] < held["before"]
    )


def test_the_gradients(run, device):
    backend = "portable" if device.type == "cuda" else "reference"  # a CUDA graph cannot hold the reference
    (table,) = run("packed_gradients", f"--small --backend {backend}")["tables"]
    assert [row["Weight"] for row in table["rows"]] == ["64 × 128", "4 × 64 × 128"]
