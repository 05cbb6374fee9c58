import pytest
from typer.testing import CliRunner

from fusewright.cli import app

PROMPT = "w5 w9 w3 w6"  # its next four tokens have no near ties, which rounding could break either way


@pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_generate_prints_one_answer(run_python, checkpoints, kind):
    pytest.importorskip("transformers")
    arguments = ["generate", str(checkpoints / "packed"), "-p", "-", "-n", "4", "--device", kind]
    launcher = "-m torch.distributed.run --nproc-per-node 2 --standalone --local-addr 127.0.0.1 -m fusewright".split()
    result = run_python(*launcher, *arguments, stdin=PROMPT, timeout=240)
    assert result.returncode == 0, result.stderr
    alone = CliRunner().invoke(app, arguments, input=PROMPT)
    assert result.stdout == alone.stdout and len(result.stdout.split()) == 4
    assert result.stderr.count("Answer: 4 tokens") == 1
