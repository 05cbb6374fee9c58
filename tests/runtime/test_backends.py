import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fusewright
from fusewright.runtime import backends, dry_run, target


@pytest.fixture(autouse=True)
def unforced(monkeypatch):
    monkeypatch.delenv("FUSEWRIGHT_BACKEND", raising=False)


def rotate():
    x, positions = torch.ones(1, 1, 16), torch.zeros(1, dtype=torch.int64)
    return fusewright.rope.rotate(x, positions, fusewright.rope.table(1, 16), style="halves")


def test_backend_nests_and_is_restored_after_an_error():
    with fusewright.backend("portable"):
        with pytest.raises(ZeroDivisionError), fusewright.backend("reference"):
            assert backends.forced() == "reference"
            raise ZeroDivisionError
        assert backends.forced() == "portable"
    assert backends.forced() is None


def test_unknown_names_are_refused(monkeypatch):
    with pytest.raises(ValueError, match="backend is 'fast'; accepted: hopper"), fusewright.backend("fast"):
        pass
    monkeypatch.setenv("FUSEWRIGHT_BACKEND", "fast")
    with pytest.raises(ValueError, match="FUSEWRIGHT_BACKEND is 'fast'"):
        rotate()


def test_the_variable_is_read_at_each_call_and_yields_to_the_block(monkeypatch):
    expected = rotate()
    monkeypatch.setenv("FUSEWRIGHT_BACKEND", "hopper")
    with pytest.raises(ValueError, match="hopper backend cannot serve rope.rotate"):
        rotate()
    with fusewright.backend("reference"):
        assert torch.equal(rotate(), expected)
    monkeypatch.setenv("FUSEWRIGHT_BACKEND", "")
    assert torch.equal(rotate(), expected)


def test_traces_nest_and_end():
    with fusewright.trace() as outer:
        rotate()
        with fusewright.trace() as inner:
            rotate()
    rotate()
    assert [(call.operator, call.backend) for call in outer] == [("rope.rotate", "reference")] * 2
    assert inner == outer[1:]


def test_other_threads_are_neither_forced_nor_traced():
    with fusewright.backend("hopper"), fusewright.trace() as calls, ThreadPoolExecutor(1) as pool:
        assert pool.submit(backends.forced).result() is None
        pool.submit(rotate).result()
    assert calls == []


@pytest.mark.parametrize(
    ("gpu", "operator", "expected"),
    [
        (target.SM_90, "mla.decode", ["hopper", "ampere", "portable"]),
        (target.SM_90, "attention.merge", ["portable"]),
        (target.SM_80, "mla.decode", ["ampere", "portable"]),
        (target.SM_100, "mla.decode", ["ampere", "portable"]),
        (target.GFX942, "mla.decode", ["portable"]),
    ],
)
def test_the_backends_to_try(gpu, operator, expected):
    assert backends.candidates(operator, f"fusewright.{operator}", gpu) == expected


@pytest.mark.skipif(not target.has_triton(), reason="needs Triton")
def test_a_new_gpu_is_a_row_and_a_module(monkeypatch, tmp_path):
    (tmp_path / "novel.py").write_text(
        "def unsupported(call, target): return None if len(call.logits) > 1 else 'one row'\n"
        "def choose(call, target): return 'its config'\n"
        "def build(plan, call, config): pass\n"
    )
    package, row = sys.modules["fusewright.moe.route"], backends.Backend("novel", "sm_80", lambda gpu: gpu.arch == 80)
    monkeypatch.setattr(package, "__path__", [*package.__path__, str(tmp_path)])
    monkeypatch.setattr(backends, "TABLE", (row, *backends.TABLE))
    with dry_run.reading(lambda plan: None, target.SM_80), fusewright.trace() as calls:
        fusewright.moe.route(torch.zeros(2, 8), 2), fusewright.moe.route(torch.zeros(1, 8), 2)
    assert [call.backend for call in calls] == ["novel", "portable"] and calls[0].config == "its config"


def test_without_triton_only_the_reference_serves(monkeypatch):
    monkeypatch.setattr(target, "has_triton", lambda: False)
    assert backends.target_for("operator", torch.device("cuda")) is None
    with fusewright.backend("portable"), pytest.raises(ValueError, match="Triton is not installed"):
        backends.target_for("operator", torch.device("cuda"))
