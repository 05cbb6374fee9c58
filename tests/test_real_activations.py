"""MLA decode on a real model's attention. FUSEWRIGHT_ACTIVATIONS names a captured file, to run with no network."""

import importlib.util
import json
import os
from pathlib import Path

import pytest
from typer.testing import CliRunner

from fusewright.harness.accuracy import PRODUCT

safetensors = pytest.importorskip("safetensors.torch")
spec = importlib.util.spec_from_file_location("script", Path(__file__).parents[1] / "benchmarks/real_activations.py")
script = importlib.util.module_from_spec(spec)
spec.loader.exec_module(script)


def run(*arguments):
    return CliRunner().invoke(script.app, list(map(str, arguments)), catch_exceptions=False, env={"COLUMNS": "400"})


@pytest.fixture(scope="module")
def activations(tmp_path_factory):
    if given := os.environ.get("FUSEWRIGHT_ACTIVATIONS"):
        return given
    pytest.importorskip("transformers")
    file = tmp_path_factory.mktemp("captured") / "activations.safetensors"
    try:
        result = run("capture", file, "--tokens", 150, "--queries", 3, "--layer", 10)
    except OSError as error:
        pytest.skip(f"the model could not be downloaded: {error}")
    assert result.exit_code == 0, result.output
    return file


def test_decode_reproduces_the_model(backend, activations, tmp_path):
    result = run("measure", activations, "--json", tmp_path / "errors.json")
    assert result.exit_code == 0, result.output
    formats = json.loads((tmp_path / "errors.json").read_text())["formats"]
    assert list(formats) == ["native", "fp8", "fp8_block", "mxfp4"]
    for name, row in formats.items():
        assert name in result.output and row["backend"] == backend
        assert row["against_stored"]["worst"] <= PRODUCT

    # The model's own output is a 16-bit attention too, and may be as far from the exact one as ours.
    assert formats["native"]["against_model"]["worst"] <= 2 * PRODUCT
    native, fp8, fp8_block, mxfp4 = (row["against_model"]["median"] for row in formats.values())
    assert native <= PRODUCT < min(fp8, fp8_block) <= max(fp8, fp8_block) < mxfp4


def test_a_wrong_kernel_fails(activations, monkeypatch):
    decode = script.mla.decode

    def drop_last_token(q, cache, lengths, **options):
        return decode(q, cache, lengths - 1, **options)

    monkeypatch.setattr(script.mla, "decode", drop_last_token)
    result = run("measure", activations)
    assert result.exit_code == 1 and "The error against fp64 is over" in result.output


def test_other_files_are_refused(tmp_path):
    safetensors.save_file({}, tmp_path / "weights")
    (tmp_path / "text").write_text("not tensors")
    for name in ("weights", "text"):
        result = run("measure", tmp_path / name)
        assert result.exit_code == 2 and "was not written by the capture command" in result.output
