import pytest
from typer.testing import CliRunner

from fusewright.cli import app


@pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_generate_prints_one_answer(run_python, checkpoints, kind):
    pytest.importorskip("transformers")
    arguments = ["generate", str(checkpoints / "packed"), "-p", "-", "-n", "4", "--device", kind]
    launcher = "-m torch.distributed.run --nproc-per-node 2 --standalone --local-addr 127.0.0.1 -m fusewright".split()
    result = run_python(*launcher, *arguments, stdin="w5 w9 w3 w7", timeout=240)
    assert result.returncode == 0, result.stderr
    alone = CliRunner().invoke(app, arguments, input="w5 w9 w3 w7")
    assert result.stdout == alone.stdout and len(result.stdout.split()) == 4
    assert result.stderr.count("Answer: 4 tokens") == 1
