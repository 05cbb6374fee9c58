import pytest
import torch

from fusewright.harness.accuracy import Expected, absolute_error, compare, exactly


def judge(actual, expected):
    return compare({"out": actual}, {"out": expected})


def test_rounding_to_bf16_passes():
    values = torch.randn(50, 16, 512, dtype=torch.float64)
    verdict = judge(values.bfloat16(), Expected(values, torch.bfloat16))
    assert verdict.problem is None
    assert 1e-3 < verdict.error < 3e-3


def test_one_wrong_head_fails_though_the_overall_error_is_tiny():
    values = torch.randn(500, 16, 64)
    actual = values.clone()
    actual[123, 7] *= 1.01
    assert (actual - values).norm() / values.norm() < 2e-4
    verdict = judge(actual, Expected(values, torch.float32))
    assert verdict.error == pytest.approx(0.01, rel=1e-3)
    assert "out[123, 7]" in verdict.problem
    assert "1 of 8000" in verdict.problem


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_one_value_that_is_not_finite_fails(bad):
    values = torch.randn(4, 8)
    actual = values.clone()
    actual[2, 3] = bad
    assert "out[2] is NaN" in judge(actual, Expected(values, torch.float32)).problem


def test_a_zero_row_must_be_zero():
    zeros = Expected(torch.zeros(2, 8), torch.float32)
    assert judge(torch.zeros(2, 8), zeros).problem is None
    assert judge(torch.full((2, 8), 1e-30), zeros).problem


def test_infinite_logarithms_must_agree():
    expected = Expected(torch.tensor([-torch.inf, 9.0]), torch.float32, measure=absolute_error)
    assert judge(torch.tensor([-torch.inf, 9.001]), expected).problem is None
    assert judge(torch.tensor([-1e30, 9.0]), expected).problem
    assert judge(torch.tensor([-torch.inf, 9.01]), expected).problem


def test_exact_means_the_same_bits():
    values = torch.tensor([[0.0, torch.nan], [1.0, 2.0]]).T
    assert judge(values.contiguous(), exactly(values)).problem is None
    assert "out[0, 0] has other bits" in judge(torch.where(values == 0, -0.0, values), exactly(values)).problem


def test_names_shapes_and_dtypes_must_agree():
    values = torch.ones(2, 8)
    expected = Expected(values, torch.float32)
    assert "torch.float16" in judge(values.half(), expected).problem
    assert "[1, 8]" in judge(values[:1], expected).problem
    assert compare({}, {"out": expected}).problem == "out is missing"
    assert "lse" in compare({"out": values, "lse": values}, {"out": expected}).problem
