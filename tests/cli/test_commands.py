import json
import linecache
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from fusewright import rope
from fusewright.cli import app, tour
from fusewright.harness.families import FAMILIES
from fusewright.runtime.target import has_triton

GRADIENT = ["check", "rope", "--case", "gradient/halves"]


def fusewright(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments])


def test_info_names_versions_and_backends(device):
    output = fusewright("info").output
    assert torch.__version__ in output
    (line,) = (line for line in output.splitlines() if "rope_rotate " in line)
    assert line.split()[-1] == ("portable" if device.type == "cuda" else "reference")


@pytest.mark.skipif(not has_triton(), reason="needs Triton")
def test_check_without_a_gpu_starts_the_interpreter_and_says_so():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "fusewright", *GRADIENT]
    result = subprocess.run(command, env=environment | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Triton's interpreter" in result.stdout
    assert "1 of 1 checks passed" in result.stdout


def test_a_failure_prints_a_command_that_repeats_it(monkeypatch):
    rotate = rope.rotate
    monkeypatch.setattr(rope, "rotate", lambda *given, style, **more: rotate(*given, style="halves", **more))
    result = fusewright("check", "-k", "gradient/halves", "-k", "gradient/interleaved", "--seed", 5)
    assert result.exit_code == 1
    assert "1 of 2 checks failed" in result.output
    lines = result.output.splitlines()
    (place,) = (place for place, line in enumerate(lines) if "repeat with:" in line)

    repeated = fusewright(*shlex.split(lines[place].partition("fusewright")[2]))
    assert repeated.exit_code == 1
    assert lines[place - 1] in repeated.output
    assert "1 of 1 checks failed" in repeated.output


def test_an_error_is_printed_once_with_its_file_and_line(monkeypatch):
    def fail(*given, **more):
        try:
            raise ZeroDivisionError("the root cause")
        except ZeroDivisionError as error:
            raise RuntimeError(f"while handling {error}") from error

    monkeypatch.setattr(rope, "rotate", fail)
    result = fusewright("check", "-k", "gradient/halves", "-k", "gradient/interleaved")
    assert result.exit_code == 1
    assert result.output.count("the root cause") == 1
    assert result.output.count("repeat with:") == 2
    ((file, line),) = re.findall(r"^  at (.*):(\d+)$", result.output, re.MULTILINE)
    assert "out = rotate(" in linecache.getline(file, int(line))


def test_the_tour_fits_a_screen_and_ends_with_what_to_try():
    result = fusewright("tour")
    assert result.exit_code == 0, result.output
    lines = result.stdout.splitlines()
    assert len(lines) <= 24
    assert {line.split()[0] for line in lines if line.strip()} >= set(FAMILIES)
    readme = (Path(__file__).parents[2] / "README.md").read_text(encoding="utf-8")
    assert all(line.strip() in readme for line in lines[-4:-2])


def test_the_tour_fails_on_a_wrong_operator(monkeypatch):
    monkeypatch.setattr(tour, "FAMILIES", {"rope": FAMILIES["rope"]})
    rotate = rope.rotate
    monkeypatch.setattr(rope, "rotate", lambda *given, style, **more: rotate(*given, style="interleaved", **more))
    result = fusewright("tour", "--jobs", 1)
    assert result.exit_code == 1
    assert "FAILED rope rotate/halves" in result.output and "Next" not in result.output


def test_digests_notice_a_changed_gradient_and_a_missing_record(tmp_path):
    path = tmp_path / "digests.json"
    path.write_text(json.dumps({"another GPU": {"case": {"out": "0"}}}))
    result = fusewright(*GRADIENT, "--against", path)
    assert result.exit_code == 1
    assert "no record" in result.output
    assert "another GPU" in result.output

    assert fusewright(*GRADIENT, "--record", path).exit_code == 0
    assert fusewright(*GRADIENT, "--against", path).exit_code == 0
    assert "no record" in fusewright(*GRADIENT, "--against", path, "--seed", 1).output

    records = json.loads(path.read_text())
    assert records.pop("another GPU")
    ((digests,),) = (cases.values() for cases in records.values())
    digests["x.grad"] = "0" * 32
    path.write_text(json.dumps(records))
    result = fusewright(*GRADIENT, "--against", path)
    assert result.exit_code == 1
    assert "bits differ from the record in x.grad" in result.output


def test_bench_writes_results_that_report_shows(tmp_path, device):
    path, options = tmp_path / "new" / "mla.json", ["--small", "--no-peers", "--commit", "abc1234"]
    result = fusewright("bench", "mla", "-k", "bf16/*", *options, "--json", path, "--plot", tmp_path)
    assert result.exit_code == 0, result.output
    assert ("plain PyTorch reference" in result.output) == (device.type == "cpu")
    stored = json.loads(path.read_text())
    assert (stored["commit"], stored["versions"]["torch"]) == ("abc1234", torch.__version__)
    assert [group["name"] for group in stored["groups"]] == ["bf16/paged"]
    assert (tmp_path / "mla-bf16-paged.png").read_bytes().startswith(b"\x89PNG")

    report = fusewright("report", path, "-k", "*/8x1024").output
    assert "| bf16/paged/8x1024 |" in report
    assert "1x1024" not in report


def test_the_cpu_backend_is_checked_where_an_operator_has_one():
    result = fusewright("check", "moe", "-k", "embedding/*", "--backend", "cpu")
    assert result.exit_code == 0 and re.search(r"^ok +moe embedding/\S+ +cpu ", result.output, re.MULTILINE)
    assert "none of these cases has a cpu kernel" in fusewright("check", "trimul", "--backend", "cpu").output


@pytest.mark.gpu
def test_results_and_digests_say_which_instructions_ran(tmp_path):
    if torch.version.hip or torch.cuda.get_device_capability() <= (8, 0):
        pytest.skip("needs an NVIDIA GPU after sm_80")
    for command in [*GRADIENT, "--record"], ["bench", "rope", "--small", "-j", "1", "--json"]:
        path = tmp_path / f"{command[0]}.json"
        subprocess.run([sys.executable, "-m", "fusewright", *command, path, "--as", "sm_80"], check=True)
        assert "running sm_80's instructions" in path.read_text()


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["check", "nonsense"], "accepted: 'mla', 'moe', 'rope'"),
        (["check", "-k", "nonsense"], "no case matches 'nonsense'"),
        (["check", "--backend", "nonsense"], "accepted: 'hopper'"),
        (["check", "--as", "sm_75"], "--as"),
        (["compile", "--target", "sm_75"], "accepted: sm_80 or later"),
        (["compile", "rope", "--target", "sm_99"], "cannot compile for sm_99"),
        (["check", "--against", "absent.json"], "absent.json"),
        (["check", "--record", "other.json"], "not a file of digests"),
        (["bench", "-k", "nonsense"], "no case matches"),
        (["bench", "--json", "other.json/inside.json"], "other.json"),
        (["report", "other.json"], "was not written by"),
    ],
)
def test_bad_input_is_named_and_nothing_is_lost(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.json").write_text("[1, 2]")
    result = fusewright(*arguments)
    assert result.exit_code == 2
    assert message in result.output
    assert (tmp_path / "other.json").read_text() == "[1, 2]"
