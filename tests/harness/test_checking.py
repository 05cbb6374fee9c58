import pytest
import torch

from fusewright import mla
from fusewright.harness import checking
from fusewright.harness.accuracy import Expected
from fusewright.harness.cases import CheckCase, Trial, has_backend
from fusewright.harness.families.mla.decode_checks import Decode
from fusewright.runtime import backends
from fusewright.runtime.target import GFX942, SM_80, SM_90


def zeros_but_the_last_row(x):
    out = x.new_empty(x.shape)
    out[:-1] = 0
    return out


DECODE = Decode("bf16", "paged", tokens=2).case("decode")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn])
def test_allocations_are_nan_only_while_poisoned(device, dtype):
    with checking.poisoned_allocations():
        assert torch.empty(1000, dtype=dtype, device=device).float().isnan().all()
    assert not torch.are_deterministic_algorithms_enabled()


def test_a_row_that_an_operator_leaves_unwritten_fails(device):
    def build(inputs):
        x = inputs.normal(3, 8)
        return Trial(
            lambda: {"out": zeros_but_the_last_row(x)}, lambda: {"out": Expected(torch.zeros_like(x), x.dtype)}
        )

    assert "out[2] is NaN" in checking.check(CheckCase("case", "operator", build), "reference", device).verdict.problem


MISTAKES = {
    "scale off by 1%": lambda given: {"sm_scale": given["sm_scale"] * 1.01},
    "last key dropped": lambda given: {"lengths": (given["lengths"] - 1).clamp(min=0)},
    "reads past the end": lambda given: {"lengths": given["lengths"] + (given["lengths"] > 100), "causal": False},
    "not causal": lambda given: {"causal": False},
    "pages of another request": lambda given: {"page_table": given["page_table"].roll(1, 0)},
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_planted_mistake_fails(device, monkeypatch, mistake):
    assert checking.check(DECODE, "reference", device).verdict.problem is None
    decode = mla.decode
    monkeypatch.setattr(mla, "decode", lambda q, cache, **given: decode(q, cache, **given | MISTAKES[mistake](given)))
    assert checking.check(DECODE, "reference", device).verdict.problem.startswith("out[")


def test_an_exception_fails_the_case(device):
    case = CheckCase("case", "operator", lambda inputs: 1 / 0)
    assert checking.check(case, "reference", device).verdict.problem.startswith("ZeroDivisionError")


def test_digests_follow_the_seed(device):
    first, again, other = (checking.check(DECODE, "reference", device, seed).digests for seed in (1, 1, 2))
    assert first.keys() == {"out", "lse"}
    assert first == again
    assert first["out"] != other["out"]


def test_the_default_backend_is_left_unforced_and_must_serve(device):
    seen = []

    def build(inputs):
        return Trial(lambda: seen.append(backends.forced()) or {}, dict)

    task = checking.Task(CheckCase("case", "operator", build, tuned=True), ("hopper", "portable"), device, 0, "hopper")
    unforced, forced = (outcome.verdict.problem for outcome in task.run())
    assert seen == [None, "portable"]
    assert "did not take hopper" in unforced and forced is None


def test_each_kernel_that_serves_is_checked(monkeypatch):
    def backends_of(operator, tuned, target):
        return checking.kernel_backends(CheckCase("case", operator, print, tuned), target)

    monkeypatch.setattr(checking, "has_backend", lambda operator, name: name in operator)
    assert backends_of("hopper ampere", True, SM_90) == ("hopper", "ampere", "portable")
    assert backends_of("hopper ampere", True, SM_80) == ("ampere", "portable")
    assert backends_of("hopper ampere", ("ampere",), SM_90) == ("ampere", "portable")
    assert backends_of("hopper", True, SM_90) == ("hopper", "portable")
    assert backends_of("hopper", True, SM_80) == backends_of("hopper ampere", False, SM_90) == ("portable",)
    assert backends_of("hopper ampere", True, GFX942) == ("portable",)
    assert backends_of("hopper ampere", True, None) == ("reference",)


def test_an_operator_has_the_backends_in_its_folder():
    assert has_backend("mla.decode", "hopper") and has_backend("rope.rotate", "portable")
    assert not has_backend("rope.rotate", "hopper") and not has_backend("mla.decode", "cpu")
