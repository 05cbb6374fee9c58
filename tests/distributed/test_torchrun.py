import pytest
from typer.testing import CliRunner

from fusewright.cli import app

PROMPT = "w5 w9 w3 w6"  # its next four tokens have no near ties, which rounding could break either way
TORCHRUN = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node".split()
SEVERAL_GROUPS = """
import time, torch, torch.distributed as dist
from fusewright import distributed

for turn in range(4):
    with distributed.process_group("cpu"):
        dist.all_reduce(total := torch.tensor(turn))
        rank = dist.get_rank()
    print(f"<{turn} {total}>", flush=True)
    time.sleep(0.2 * (rank == turn % 2))  # so that the other rank finds what this one left in the store
with distributed.process_group("cpu"):
    dist.barrier()
    assert rank == 0, "the second rank fails alone"
    distributed.ShardedDecode()
"""


def test_groups_follow_each_other_and_a_lone_failure_ends_all(run_python, tmp_path):
    (tmp_path / "script.py").write_text(SEVERAL_GROUPS)
    result = run_python(*TORCHRUN, 2, tmp_path / "script.py", timeout=120)
    assert [result.stdout.count(f"<{turn} {2 * turn}>") for turn in range(4)] == [2] * 4, result.stderr
    assert result.returncode == 1 and "the second rank fails alone" in result.stderr


@pytest.mark.parametrize(
    "kind, processes", [("cpu", 2), *(pytest.param("cuda", count, marks=pytest.mark.gpu) for count in (1, 2))]
)
def test_generate_prints_one_answer(run_python, checkpoints, kind, processes):
    """One process on a GPU takes NCCL, whose group must end after a graph has held its collectives."""
    pytest.importorskip("transformers")
    arguments = ["generate", str(checkpoints / "packed"), "-p", "-", "-n", "4", "--device", kind]
    result = run_python(*TORCHRUN, processes, "-m", "fusewright", *arguments, stdin=PROMPT, timeout=240)
    assert result.returncode == 0, result.stderr
    alone = CliRunner().invoke(app, arguments, input=PROMPT)
    assert result.stdout == alone.stdout and len(result.stdout.split()) == 4
    assert result.stderr.count("Answer: 4 tokens") == 1
