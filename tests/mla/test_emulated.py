"""Decode's Gluon kernels in the emulator, against fp64. Blocks take several requests, and go round their pipelines."""

from dataclasses import replace

import pytest
import torch

import fusewright
from fusewright import mla
from fusewright.harness.families.mla.decode_checks import Decode
from fusewright.runtime.target import SM_80, SM_86, SM_120, has_triton, interpreting

if not (has_triton() and interpreting()):
    pytest.skip("needs Triton's interpreter", allow_module_level=True)

from support import emulator

SWAP_AB = Decode("bf16", "paged", lengths=(65, 0, 700))  # whole tiles come by TMA, and the last by cp.async
M64 = replace(SWAP_AB, heads=64, lengths=(33, 0, 400))
MXFP4 = replace(SWAP_AB, storage="mxfp4")
CASES = {
    "swap_ab/bf16": SWAP_AB,
    "swap_ab/small-pages": replace(SWAP_AB, heads=20, page_size=4, latent_dim=256, rope_dim=32, soft_cap=5.0),
    "swap_ab/fp16-queries": replace(SWAP_AB, addressing="ragged", heads=8, tokens=2, q_dtype=torch.float16),
    "swap_ab/left-padded": replace(SWAP_AB, addressing="dense", left_padding=7, separate_rope=True, num_splits=3),
    "swap_ab/fp8": replace(SWAP_AB, storage="fp8", heads=32),
    "swap_ab/fp8_block": replace(SWAP_AB, storage="fp8_block"),
    "swap_ab/fp8_block-256": replace(SWAP_AB, storage="fp8_block", addressing="indexed", latent_dim=256),
    "m64/bf16": M64,
    "m64/fp16-indexed": replace(M64, storage="fp16", addressing="indexed", heads=20, tokens=2, rope_dim=0),
    "m64/batch-invariant": replace(M64, lengths=(600, 2), latent_dim=256, batch_invariant=True, soft_cap=5.0),
    "mxfp4/paged": MXFP4,
    "mxfp4/fp16-queries": replace(MXFP4, addressing="indexed", latent_dim=256, rope_dim=32, q_dtype=torch.float16),
}
PIPELINE_FAULTS = "wrong producer phase", "wrong consumer phase", "no producer wait", "no consumer wait", "no fence"


@pytest.mark.parametrize("seed, name", list(enumerate(CASES)), ids=list(CASES))
def test_kernels(seed, name):
    problem, calls = emulator.check(CASES[name], seed=seed)
    assert problem is None
    assert calls[-1].backend == "hopper" and name.split("/")[0] in calls[-1].kernel


@pytest.mark.filterwarnings("ignore:All-NaN")
@pytest.mark.parametrize(
    "name, fault",
    [(name, fault) for name in ("swap_ab/bf16", "m64/bf16", "mxfp4/paged") for fault in PIPELINE_FAULTS]
    + [("m64/bf16", "no cp.async wait")],
)
def test_a_planted_fault_is_caught(name, fault):
    assert emulator.catches(fault, CASES[name])


AMPERE = Decode("bf16", "paged", lengths=(65, 0, 330))
AMPERE_CASES = {
    "bf16": (SM_86, AMPERE),
    "bf16/small-pages": (SM_80, replace(AMPERE, heads=20, page_size=4, latent_dim=256, rope_dim=32, soft_cap=5.0)),
    "bf16/fp16-queries": (SM_86, replace(AMPERE, addressing="ragged", heads=8, tokens=2, q_dtype=torch.float16)),
    "bf16/left-padded": (SM_86, replace(AMPERE, left_padding=7, separate_rope=True, num_splits=3)),
    "fp16/bf16-queries": (SM_86, replace(AMPERE, storage="fp16", rope_dim=0, q_dtype=torch.bfloat16)),
    "fp16/batch-invariant": (SM_80, replace(AMPERE, storage="fp16", lengths=(600, 2), batch_invariant=True)),
    "fp8": (SM_86, replace(AMPERE, storage="fp8")),
    "fp8/fp8-queries": (SM_80, replace(AMPERE, storage="fp8", addressing="dense", q_dtype=torch.float8_e4m3fn)),
    "fp8/converted": (SM_120, replace(AMPERE, storage="fp8", heads=40)),
    "fp8_block": (SM_86, replace(AMPERE, storage="fp8_block")),
    "fp8_block/256": (SM_120, replace(AMPERE, storage="fp8_block", addressing="indexed", latent_dim=256, heads=32)),
    "mxfp4": (SM_86, replace(AMPERE, storage="mxfp4")),
    "mxfp4/fp16-queries": (SM_120, replace(CASES["mxfp4/fp16-queries"], lengths=AMPERE.lengths)),
}


@pytest.fixture
def ampere():
    """As sm_86, which has no FP8 conversion."""
    with emulator.emulating(), fusewright.backend("ampere"):
        yield


@pytest.mark.parametrize("name", AMPERE_CASES)
def test_the_ampere_kernel(name):
    target, case = AMPERE_CASES[name]
    problem, calls = emulator.check(case, "ampere", target=target)
    assert problem is None
    assert calls[-1].backend == "ampere"


@pytest.mark.filterwarnings("ignore:All-NaN")
def test_a_missing_wait_in_the_ampere_kernel_is_caught():
    assert emulator.catches("no cp.async wait", AMPERE, backend="ampere")


def _values_of_single_keys(cache):
    """A request with one key gives that key's latent part."""
    q = torch.ones(cache.shape[0], 1, 1, cache.width, dtype=torch.bfloat16)
    return mla.decode(q * 2.0**-20, cache, torch.ones(len(q), dtype=torch.int32), sm_scale=1e-30)[:, 0, 0].float()


@pytest.mark.filterwarnings("ignore:All-NaN")
def test_ampere_unpacks_every_fp8_code(ampere):
    """Each code is in a low and in a high byte. A NaN code spoils its request, also if its score would be -inf."""
    codes = torch.cat([torch.arange(256), torch.arange(256).roll(1), torch.zeros(64)]).to(torch.uint8)
    codes = codes.masked_fill(codes & 0x7F == 0x7F, 0).repeat(4, 1, 1)
    codes[1, 0, 4], codes[2, 0, 301], codes[3, 0, 570] = 0x7F, 0xFF, 0xFF
    cache = mla.LatentCache(codes, "fp8")
    found = _values_of_single_keys(cache)
    assert torch.equal(found[0], cache.dequantize()[0, 0, :512]) and found[1:].isnan().all()


def test_ampere_unpacks_every_mxfp4_code_at_every_scale(ampere):
    scales = torch.arange(16 * 18).view(16, 1, 18) % 18 + 16 * torch.arange(16)[:, None, None]
    codes = (torch.arange(288) % 16 * 0x11 ^ 0x50).repeat(16, 1, 1)
    cache = mla.LatentCache(codes.to(torch.uint8), "mxfp4", scales.clamp(max=252).to(torch.uint8))  # 6 × 2^125 fits
    assert torch.equal(_values_of_single_keys(cache), cache.dequantize()[:, 0, :512])


@pytest.mark.parametrize("exponent", [-112, 100])
def test_ampere_keeps_fp8_block_values_far_outside_fp16(ampere, batch, exponent):
    requests, kv = batch([150], "fp8_block"), torch.randn(150, 576)
    kv[:, :512] *= 2.0**exponent
    kv[::3, :256] *= 64
    requests.q[..., :512] = 0
    requests.store(mla.LatentCache.quantize(kv.bfloat16(), "fp8_block"))
    requests.check(requests.decode(*requests.paged(64), num_splits=2))


def test_ampere_keeps_fp8_block_scales_beside_huge_scores(ampere, batch):
    requests = batch([50], "fp8_block")
    requests.check(requests.decode(*requests.paged(64), sm_scale=1e8), sm_scale=1e8)
