"""The choice of Hopper tilings, and each of them on a GPU."""

import itertools

import pytest
import torch

import fusewright
from fusewright.harness import accuracy, checking
from fusewright.harness.families.moe import tilings
from fusewright.harness.families.moe.checks import nvidia_configs
from fusewright.moe.gemm import problem
from fusewright.moe.gemm.hopper import config
from fusewright.moe.gemm.nvidia.config import PER_SM_KIB
from fusewright.runtime.sizes import padded
from fusewright.runtime.target import SM_90

CASES = {case.name: case for case in nvidia_configs()}


def chosen(tokens, top_k, experts, hidden, inner, shards=1, bits=4):
    packing, dtype = problem.Packing(bits, 64, torch.bfloat16), torch.bfloat16
    gated = problem.Gemm(inner, hidden, (packing, packing), "silu", top_k, dtype, dtype)
    down = problem.Gemm(hidden, inner, (packing,), None, 1, dtype, dtype)
    routing = problem.Routing(tokens, top_k, experts // shards, True, experts, reduced=True)
    return config.choose_for(routing, (gated, down), SM_90)


@pytest.mark.parametrize("shape", [(8, 128, 2048, 768), (10, 512, 2048, 512), (2, 8, 4096, 14336)])
def test_token_counts_fall_into_a_few_buckets(shape):
    configs = [chosen(tokens, *shape) for tokens in range(1, 5000)]
    assert len(list(itertools.groupby(configs))) <= 8 + (configs[0].tilings[0].kernel == "gemv_gate_up_per_sm")
    assert (configs[0].tilings[0].kernel, configs[-1].tilings[0].kernel) in (
        ("gemv_gate_up_per_sm", "gemm_warp_specialized"),
        ("gemm_small_m", "gemm_warp_specialized"),
    )


@pytest.mark.parametrize("tokens", [4, 32, 128, 4096])
def test_a_shard_gets_the_block_m_of_the_whole_layer(tokens):
    assert chosen(tokens, 8, 128, 2048, 768, shards=4).block_m == chosen(tokens, 8, 128, 2048, 768).block_m


def test_an_sm_holds_exactly_one_block_of_each_per_sm_kernel():
    seen, whole = set(), SM_90.shared_bytes + 1024  # each block also has 1 KiB that the driver keeps
    sides = 128, 512, 768, 1408, 2048, 2816
    for tokens, top_k, hidden, inner, bits in itertools.product((1, 2, 4), (1, 6, 10), sides, sides, (2, 4, 8)):
        first, second = chosen(tokens, top_k, 512, hidden, inner, bits=bits).tilings
        assert (first.kernel == "gemv_gate_up_per_sm") == (second.kernel == "gemv_down_per_sm")
        if first.kernel == "gemv_gate_up_per_sm":
            seen.add(first.warps)
            tile = 256 * bits + 128
            ring = first.warps * (2 * tile * first.stages + 128 * padded(first.tiles))
            shared = max(ring, 1024 * PER_SM_KIB) + 1024, second.warps * second.stages * tile + 1024
            registers = [32 * each.warps * each.registers for each in (first, second)]
            assert sum(shared) <= whole < 2 * shared[0]
            assert sum(registers) <= 65536 < 2 * registers[1]
            assert tokens * top_k * -(-inner // (16 * first.tiles)) <= SM_90.num_sms
    assert seen == {8, 16}


@pytest.mark.parametrize("name", [name for name in CASES if "/1-seat/" in name])
def test_gemv_cases_reach_the_kernel_that_they_name(name):
    used = {tiling.kernel: tiling for _, _, tiling in tilings.uses(CASES[name].build, SM_90)}
    assert ("summed" in name, "spread" in name) == ("gemv_down_reduce" in used, "gemv_gate_up_per_sm" in used)
    assert "ring" not in name or used["gemv_gate_up_per_sm"].warps == 16


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["hopper"], indirect=True)
@pytest.mark.parametrize("tokens", [4, 1000])
def test_fp16_with_scales_below_its_normal_range(backend, inputs, tokens):
    weight = fusewright.moe.PackedWeight.quantize(inputs.normal(2048, 256, dtype=torch.bfloat16, std=1e-4), bits=8)
    x = inputs.normal(tokens, 256, dtype=torch.float16, std=100)
    exact = x.double() @ weight.dequantize().double().T
    assert accuracy.relative_error(fusewright.moe.linear(x, weight), exact).max() <= accuracy.PRODUCT


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["hopper"], indirect=True)
@pytest.mark.parametrize("name", CASES)
def test_each_tiling_is_right_and_repeats_its_bits(backend, inputs, name):
    trial = CASES[name].build(inputs)
    with fusewright.trace() as calls:
        first, verdict = checking.attempt(trial)
    assert verdict.problem is None
    assert ("summed" in name) == (calls[0].config.tilings[-1].kernel == "gemv_down_reduce")
    assert ("spread" in name) == (calls[0].config.tilings[0].kernel == "gemv_gate_up_per_sm")
    assert "-seat" not in name or f"/{calls[0].config.block_m}-seat" in name
    assert all(torch.equal(trial.call()["out"], first["out"]) for _ in range(20))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["hopper"], indirect=True)
def test_fp32_is_refused(backend, layer):
    with pytest.raises(ValueError, match="x has dtype torch.float32"):
        fusewright.moe.linear(layer.batch(2, dtype=torch.float32)[0], layer.matrices[0][0])
