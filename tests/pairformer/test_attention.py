"""Triangle attention's kernels against the formula in fp64. On a CPU, Hopper's run in the emulator."""

from dataclasses import replace

import pytest
import torch

import fusewright
from fusewright import pairformer
from fusewright.harness import accuracy, checking
from fusewright.harness.cases import Trial
from fusewright.harness.families.pairformer import attention_benchmarks
from fusewright.harness.families.pairformer.attention_checks import CHECKS, FP16, FP32, Attention
from fusewright.harness.inputs import BulkInputs, Inputs

SMALL = Attention(rows=4, queries=20, keys=40, dim=16)


def checked(problem):
    results, verdict = checking.attempt(Trial(problem.run, problem.expect))
    assert verdict.problem is None
    return results


@pytest.mark.parametrize("case", CHECKS, ids=lambda case: case.name)
def test_the_check_cases(kernels, device, case):
    if kernels == "hopper" and case.build.dtype != torch.bfloat16:
        pytest.skip("the portable kernels serve it")
    with fusewright.trace() as calls:
        checked(case.build.problem(Inputs(device)))
    assert [call.backend for call in calls] == [kernels] * 2


def test_a_row_with_no_valid_key_gives_the_mean_and_a_gradient_to_v_alone(kernels, device):
    problem = SMALL.problem(Inputs(device))
    results = checked(replace(problem, mask=torch.zeros(1, 1, 1, 1, SMALL.keys, dtype=torch.int64, device=device)))
    mean = problem.v.float().mean(3, keepdim=True).expand_as(problem.q)
    assert accuracy.relative_error(results["out"], mean).max() < accuracy.PRODUCT
    assert not any(results[name].any() for name in ("d_q", "d_k", "d_bias"))


@pytest.mark.parametrize("offset", [200, -200, -1e9])
def test_scores_far_from_zero(kernels, device, offset):
    """They overflow or underflow a softmax that subtracts no maximum, and the last would swallow q · k in fp32."""
    checked(replace(SMALL, offset=offset, bias_dtype=FP32).problem(Inputs(device)))


def test_a_bias_may_hide_a_whole_tile(kernels, device):
    problem = replace(SMALL, keys=70, mask=None).problem(Inputs(device))
    problem.bias[..., :64] = -torch.inf
    checked(problem)


@pytest.mark.filterwarnings("ignore:All-NaN slice")
def test_nan_stays_in_its_row(kernels, device):
    problem = replace(SMALL, training=False).problem(Inputs(device))
    clean = problem.run()["out"]
    problem.k[:, 1, :, 0] = torch.nan
    out = problem.run()["out"]
    assert out[:, 1].isnan().all() and torch.equal(out[:, [0, 2, 3]], clean[:, [0, 2, 3]])


def test_one_key_returns_its_value(kernels, device):
    problem = replace(SMALL, queries=1, keys=1, mask=None, training=False).problem(Inputs(device))
    assert torch.equal(problem.run()["out"], problem.v)


def test_expanded_tensors(kernels, device):
    problem = replace(SMALL, batch=2).problem(Inputs(device))
    bias, k, d_out = (t[:1].expand_as(t) for t in (problem.bias, problem.k, problem.d_out))
    checked(replace(problem, bias=bias, k=k, d_out=d_out))


@pytest.mark.parametrize("empty", ["batch", "rows", "queries"])
def test_empty_sizes(single_kernel_backend, device, empty):
    problem = replace(SMALL, mask=None, **{empty: 0}).problem(Inputs(device))
    with checking.poisoned_allocations():
        results = problem.run()
    assert results["out"].shape == problem.q.shape and results["d_bias"].shape == problem.bias.shape
    assert not any(t.any() for t in results.values())


@pytest.mark.parametrize("layout, order", [("starting", (0, 1, 3, 2, 4)), ("ending", (0, 3, 1, 2, 4))])
def test_results_are_stored_in_the_order_of_the_pair(device, layout, order):
    results = replace(SMALL, heads=2, layout=layout).problem(Inputs(device)).run()
    assert all(results[name].permute(order).is_contiguous() for name in ("out", "d_q", "d_k", "d_v"))


def test_autocast_rounds_q_k_and_v_but_not_the_bias(device):
    problem = replace(SMALL, dtype=FP32, bias_dtype=FP32, training=False).problem(Inputs(device))
    with torch.autocast(device.type, torch.bfloat16):
        out = problem.run()["out"]
    rounded = replace(problem, q=problem.q.bfloat16(), k=problem.k.bfloat16(), v=problem.v.bfloat16())
    assert torch.equal(out, rounded.run()["out"])


def test_the_check_fails_a_transposed_bias_and_a_lost_mask(device):
    problem = replace(SMALL, queries=SMALL.keys).problem(Inputs(device))
    for wrong in replace(problem, bias=problem.bias.mT), replace(problem, mask=None):
        assert "out" in accuracy.compare(wrong.run(), problem.expect()).problem


@pytest.mark.parametrize(
    "change, error, message",
    [
        (lambda a: dict(q=a["q"][0]), ValueError, "q has shape"),
        (lambda a: dict(k=a["k"].float()), TypeError, "k has dtype"),
        (lambda a: dict(v=a["v"][..., :8]), ValueError, "v has shape"),
        (lambda a: dict(bias=a["bias"].expand(-1, 4, -1, -1, -1)), ValueError, "bias has shape"),
        (lambda a: dict(bias=None), TypeError, "bias is a NoneType"),
        (lambda a: dict(mask=a["mask"][:, :, 0, 0]), ValueError, "mask has shape"),
        (lambda a: {name: a[name][..., :12] for name in "qkv"}, ValueError, "head dim 12"),
        (
            lambda a: dict(k=a["k"][:, :, :, :0], v=a["v"][:, :, :, :0], bias=a["bias"][..., :0]),
            ValueError,
            "keys is 0",
        ),
        (lambda a: dict(scale=float("nan")), ValueError, "scale is nan"),
        (lambda a: dict(precision="tf32"), ValueError, "precision is 'tf32'"),
    ],
)
def test_bad_input_is_named(device, change, error, message):
    problem = SMALL.problem(Inputs(device))
    arguments = {name: getattr(problem, name) for name in ("q", "k", "v", "bias", "mask")}
    with pytest.raises(error, match=message):
        pairformer.triangle_attention(**arguments | change(arguments))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, FP16], ids=str)
def test_many_tiles_are_right_and_repeat(kernels, device, dtype):
    problem = Attention(131, 257, 257, heads=4, batch=2, dtype=dtype).problem(Inputs(device))
    first = checked(problem)
    for _ in range(10):
        assert all(torch.equal(t, first[name]) for name, t in problem.run().items())


@pytest.mark.gpu
def test_a_large_protein_is_right_in_its_last_rows(kernels, device):
    """Its projection has more than 2^31 elements."""
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB")
    workload = attention_benchmarks.Attention(3000, ending=True)(BulkInputs(device))
    assert checking.attempt(workload.ours.trial)[1].problem is None
