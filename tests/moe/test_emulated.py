"""The experts' Gluon kernels in the emulator, against fp64. The count of SMs steers a small layer to each kernel."""

from unittest import mock

import pytest
import torch

from fusewright.harness.families.moe.trials import MXFP4, Format, Layer, Product
from fusewright.moe.gemm.nvidia import config, training_config
from fusewright.runtime.target import SM_86, SM_90, has_triton, interpreting

if not (has_triton() and interpreting()):
    pytest.skip("needs Triton's interpreter", allow_module_level=True)

from support import emulator

from fusewright.moe.gemm.nvidia import unpacked

FP16, FP32 = torch.float16, torch.float32
MIXED = Format(3, 32), Format(8, 32, FP32), Format(5, 32, FP16)
CASES = {  # the kernel, the count of SMs, and the call
    "specialized": ("gemm_warp_specialized", 1, Product(tokens=40, rows=72, columns=1024)),
    "specialized/experts": ("gemm_warp_specialized", 2, Layer(MIXED, 40, 2, 2, 160, 96, biased=True, skewed=True)),
    "specialized/mxfp4": (
        "gemm_warp_specialized",
        1,
        Product(MXFP4, 70, 2, rows=136, columns=160, dtype=FP16, mapped=True),
    ),
    "small_m": ("gemm_small_m", 2, Product(Format(6, 128), tokens=5, rows=40, columns=2304)),
    "small_m/experts": ("gemm_small_m", 8, Layer(MIXED, 9, 2, 2, 96, 32, FP16, "gelu", biased=True)),
    "gemv": ("gemv", 2, Product(Format(5, 32), tokens=1, rows=24, columns=4128, dtype=FP16, biased=True)),
    "down": ("gemv_down", 2, Layer((Format(2, 32),) * 3, 1, 3, 4, 64, 32, biased=True)),
    "down/fp16": ("gemv_down", 2, Layer((Format(4, 32),) * 3, 1, 3, 4, 64, 32, FP16, keep_fp16=True)),
    "per_sm": ("gemv", 4, Layer((Format(4, 32),) * 3, 1, 2, 2, 64, 32, biased=True)),
    "per_sm/mxfp4": ("gemv", 4, Layer((MXFP4,) * 3, 1, 2, 2, 64, 32, FP16, "clamped_swiglu")),
    "per_sm/two_tiles": ("gemv_down", 4, Layer((Format(3, 32),) * 3, 1, 2, 2, 96, 32, biased=True)),
    "transposed": ("gemm_transposed_wgmma", 1, Product(Format(3, 32), 5, rows=265, columns=160, backward=True)),
    "transposed/table": ("gemm_transposed_wgmma", 1, Product(MXFP4, 9, 2, 72, 96, FP16, mapped=True, backward=True)),
    "ampere/transposed": ("gemm_transposed_mma", 1, Product(Format(8, 128), 5, rows=272, columns=128, backward=True)),
    "ampere/multistage": ("gemm_multistage", 1, Product(tokens=70, rows=72, columns=384)),
    "ampere/multistage/experts": ("gemm_multistage", 2, Layer(MIXED, 40, 2, 2, 160, 96, biased=True, skewed=True)),
    "ampere/multistage/mxfp4": ("gemm_multistage", 1, Product(MXFP4, 70, 2, 136, 160, FP16, mapped=True)),
    "ampere/small_m": ("gemm_small_m", 8, Layer(MIXED, 9, 2, 2, 96, 32, biased=True)),
    "ampere/one_token": ("gemv_down", 4, Layer((Format(4, 32),) * 3, 1, 2, 2, 64, 32, biased=True)),
}
PIPELINE_FAULTS = "wrong producer phase", "wrong consumer phase", "no producer wait", "no consumer wait", "no release"


def options_of(name):
    backend, target = ("ampere", SM_86) if name.startswith("ampere/") else ("hopper", SM_90)
    return dict(backend=backend, target=target, num_sms=CASES[name][1])


@pytest.mark.parametrize("seed, name", list(enumerate(CASES)), ids=list(CASES))
def test_kernels(seed, name):
    kernel, _, case = CASES[name]
    problem, calls = emulator.check(case, seed=seed, **options_of(name))
    assert problem is None
    assert calls[-1].backend == options_of(name)["backend"] and kernel in calls[-1].kernel


@pytest.mark.parametrize("rows, products", [(264, 3 + 2), (139, 2)])
def test_a_large_matrix_is_unpacked_in_pieces(monkeypatch, rows, products):
    """A forward GEMM with an odd number of rows stays fused."""
    monkeypatch.setattr(training_config, "UNPACKED_ROWS", 3)
    monkeypatch.setattr(unpacked, "SCRATCH_WEIGHTS", 2**15)
    monkeypatch.setattr(unpacked, "_multiply", multiply := mock.Mock(wraps=unpacked._multiply))
    problem, calls = emulator.check(Product(Format(5, 32), 3, 0, rows, 160, FP16, biased=True, backward=True))
    assert problem is None and calls[-1].kernel == "unpack" and multiply.call_count == products


@pytest.mark.parametrize("kernel", ["gemv_down", "gemv_down_long"])
def test_down_refills_its_stages(monkeypatch, kernel):
    """Three rounds in two stages. A layer for which `choose` gives more rounds than stages is slow to emulate."""
    monkeypatch.setattr(config, "_down_tiling", lambda *_: config.Tiling(kernel, tiles=1, warps=8, stages=2))
    problem, calls = emulator.check(Layer((Format(2, 32),) * 3, 1, 17, 4, 32, 32, biased=True), num_sms=4)
    assert problem is None and calls[-1].kernel.endswith(kernel)


@pytest.mark.parametrize(
    "name, fault",
    [("specialized", fault) for fault in PIPELINE_FAULTS]
    + [(name, "no cp.async wait") for name in ("small_m", "gemv", "per_sm", "ampere/multistage", "transposed")],
)
def test_a_planted_fault_is_caught(name, fault):
    assert emulator.catches(fault, CASES[name][2], **options_of(name))
