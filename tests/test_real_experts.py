"""The script that runs a real expert layer. FUSEWRIGHT_EXPERT_LAYER names a captured file, to run that instead.

Granite is 2.7 GB, so by default the script captures from a small random model of the same architecture.
"""

import importlib.util
import json
import os
from pathlib import Path

import pytest
from typer.testing import CliRunner

from fusewright.harness.accuracy import CHAIN

safetensors = pytest.importorskip("safetensors.torch")
spec = importlib.util.spec_from_file_location("script", Path(__file__).parents[1] / "benchmarks/real_experts.py")
script = importlib.util.module_from_spec(spec)
spec.loader.exec_module(script)


def run(*arguments):
    return CliRunner().invoke(script.app, list(map(str, arguments)), catch_exceptions=False, env={"COLUMNS": "400"})


@pytest.fixture(scope="module")
def captured(tmp_path_factory):
    if given := os.environ.get("FUSEWRIGHT_EXPERT_LAYER"):
        return given
    pytest.importorskip("mlx.core")
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    folder = tmp_path_factory.mktemp("model")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "Apache": 1, "License": 2, "Version": 3}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    sizes = dict(vocab_size=4, hidden_size=64, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2)
    config = transformers.GraniteMoeConfig(**sizes, num_local_experts=3, num_experts_per_tok=2)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    result = run("capture", folder / "layer", "--model", folder, "--layer", 1, "--tokens", 4)
    assert result.exit_code == 0, result.output
    return folder / "layer"


def test_the_layer_agrees_with_mlx(backend, captured, tmp_path):
    result = run("measure", captured, "--json", tmp_path / "errors.json")
    assert result.exit_code == 0, result.output
    report = json.loads((tmp_path / "errors.json").read_text())
    assert report["routes_alike"] and {"1", str(report["tokens"])} <= report["batches"].keys()
    for row in report["batches"].values():
        assert row["against_mlx"]["worst"] <= CHAIN < row["against_model"]["median"] < 0.3
        assert (row["backend"] == "reference") == (backend == "reference")


def test_a_wrong_kernel_fails(captured, monkeypatch):
    experts = script.moe.experts
    monkeypatch.setattr(script.moe, "experts", lambda x, gate, up, *rest: experts(x, up, gate, *rest))
    result = run("measure", captured)
    assert result.exit_code == 1 and "The error against MLX is over" in result.output


def test_other_files_are_refused(tmp_path):
    safetensors.save_file({}, tmp_path / "weights")
    result = run("measure", tmp_path / "weights")
    assert result.exit_code == 2 and "was not written by the capture command" in result.output
