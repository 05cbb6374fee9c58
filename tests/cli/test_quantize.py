import subprocess
import sys

import pytest
import torch
from typer.testing import CliRunner

from fusewright import models
from fusewright.cli import app


@pytest.fixture
def quantize(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=64, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=2
    )
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "model")
    return lambda *options: CliRunner().invoke(app, ["quantize", f"{tmp_path}/model", f"{tmp_path}/out", *options])


def test_it_writes_a_checkpoint_once(quantize, tmp_path):
    result = quantize("--bits", "3", "--group-size", "32", "--width", "down_proj=6", "--dtype", "bfloat16")
    assert result.exit_code == 0 and "90,432 weights" in result.output
    model = models.load(tmp_path / "out")
    mlp = model.model.layers[1].mlp
    assert (mlp.up_proj.packed.bits, mlp.down_proj.packed.bits, mlp.up_proj.packed.group_size) == (3, 6, 32)
    assert model.dtype == torch.bfloat16
    again = quantize()
    assert again.exit_code == 2 and "config.json exists" in again.output


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--bits", "7"], "bits is 7"),
        (["--width", "down_proj"], "PATTERN=BITS"),
        (["--width", "x=4"], "matches no"),
        (["--calibrate"], "holds no tokenizer"),
        (["--calibration-text", "absent.txt"], "absent.txt"),
    ],
)
def test_a_wrong_option_is_a_message(options, message, quantize, tmp_path):
    result = quantize(*options)
    assert result.exit_code == 2 and message in result.output and not (tmp_path / "out").exists()


def test_without_transformers_it_says_what_to_install(tmp_path):
    script = "import sys; sys.modules['transformers'] = None; from fusewright.cli import app; app()"
    run = subprocess.run([sys.executable, "-c", script, "quantize", tmp_path, tmp_path / "out"], capture_output=True)
    assert run.returncode == 2 and b'pip install -e ".[models]"' in run.stderr
