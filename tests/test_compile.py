"""The kernels compile for GPUs that are not here. `fusewright compile` does the same for every config."""

import pytest

from fusewright.harness import checking, compiling
from fusewright.harness.families import FAMILIES
from fusewright.runtime.target import GFX942, SM_80, SM_86, SM_90, SM_100, has_triton

pytestmark = pytest.mark.skipif(not has_triton(), reason="needs Triton")

CASES = {f"{family.name}/{case.name}": case for family in FAMILIES.values() for case in family.checks}
# Every kernel and cache format once. sm_80 has no FP8 conversions, and gfx942 little shared memory.
EACH_KERNEL = [
    "attention/random/grouped",
    "attention/decode/paged",
    "attention/decode/fp8",
    "attention/append/norm-and-rope",
    "attention/append/partial-fp8",
    "mla/absorb/gemm",
    "rope/add_rms/bf16",
    "mla/decode/bf16/128-heads",
    "mla/decode/fp8/fp8-query",
    "mla/decode/fp8_block/paged",
    "mla/decode/mxfp4/paged",
    "mla/append/mxfp4",
    "mla/gather/fp8",
    "mla/rope_append/fp8_block",
    "mla/merge/bf16",
    "moe/experts/4-bit/gradient",
    "moe/experts/mxfp4/gpt-oss",
    "moe/route/deepseek-v3",
    "moe/embedding/6-bit",
    "rope/ixformer/mla_rope",
    "rope/ixformer/minicpm3_fused_copy_kv",
    "trimul/update/fp32-hidden-gate",
    "gdn/chunk/96x192",
    "gdn/recurrent/one-token",
    "gdn/step/one-token",
    "gdn/conv/packed",
    "gdn/gated_norm/gradient",
    "pairformer/attention/pair-bias",
]
# The largest tiles, which must fit in 99 KB.
LARGEST = [
    "attention/unmasked/256",
    "attention/decode/512",
    "mla/decode/bf16/128-heads",
    "moe/experts/4-bit/crowded",
    "trimul/update/autocast",
    "gdn/step/interleaved",
]
BUILDS = [
    *((name, SM_90) for name in CASES),
    *((name, target) for target in (SM_80, SM_100, GFX942) for name in EACH_KERNEL),
    *((name, SM_86) for name in LARGEST),
]


@pytest.fixture(scope="module")
def builds(request):
    """Only those of the tests that were selected."""
    ours = [item for item in request.session.items if item.path == request.path and "builds" in item.fixturenames]
    wanted = [(item.callspec.params["name"], item.callspec.params["target"]) for item in ours]
    jobs = [compiling.Job(CASES[name], gpu, checking.kernel_backends(CASES[name], gpu)[0]) for name, gpu in wanted]
    return dict(zip(wanted, compiling.compile_all(jobs), strict=True))


@pytest.mark.parametrize("name, target", BUILDS, ids=str)
def test_kernels_compile_within_the_targets_limits(builds, name, target):
    """On NVIDIA GPUs, their parameters must also lie as the launch through the CUDA driver expects."""
    kernels, problem = builds[name, target]
    assert problem is None
    assert [kernel.name for kernel in kernels if target.vendor == "cuda" and not kernel.is_direct] == []


def test_spills_and_shared_memory_are_judged():
    def judge(target, shared_bytes=0, spilled_bytes=0, triton="3.6.0"):
        return compiling.judge([compiling.Kernel("kernel", shared_bytes, 32, spilled_bytes, True)], target, triton)

    assert judge(SM_90, SM_90.shared_bytes, 64) is None
    assert "spills 72 bytes" in judge(SM_90, spilled_bytes=72)
    assert "spills 264 bytes" in judge(SM_90, spilled_bytes=264, triton="3.9.0")
    assert "shared memory" in judge(GFX942, shared_bytes=65_537)
    assert compiling.judge([], SM_90, "3.6.0") == "no kernel was compiled"
