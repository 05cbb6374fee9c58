from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fusewright
from fusewright.runtime import backends, target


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
    ("gpu", "tuned", "obstacle", "expected"),
    [
        (target.SM_90, True, None, "hopper"),
        (target.SM_90, True, "odd widths", "portable"),
        (target.SM_90, False, None, "portable"),
        (target.SM_80, True, None, "portable"),
        (target.SM_100, True, None, "portable"),
        (target.GFX942, True, None, "portable"),
    ],
)
def test_the_default_backend(monkeypatch, gpu, tuned, obstacle, expected):
    monkeypatch.setattr(target, "stand_in", gpu)
    assert backends.select("operator", torch.device("cpu"), tuned=tuned, obstacle=obstacle) == expected


def test_without_triton_only_the_reference_serves(monkeypatch):
    monkeypatch.setattr(target, "has_triton", lambda: False)
    assert backends.select("operator", torch.device("cuda"), tuned=True) == "reference"
    with fusewright.backend("portable"), pytest.raises(ValueError, match="Triton is not installed"):
        backends.select("operator", torch.device("cuda"))
