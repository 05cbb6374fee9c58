"""The choice of tilings by `hopper` and `ampere`, and each of them on a GPU."""

import itertools

import pytest
import torch

import fusewright
from fusewright.harness import accuracy, checking, compiling
from fusewright.harness.families.moe import tilings
from fusewright.harness.families.moe.checks import nvidia_configs
from fusewright.moe.gemm import problem
from fusewright.moe.gemm.ampere import config as ampere
from fusewright.moe.gemm.hopper import config as hopper
from fusewright.moe.gemm.nvidia.config import PER_SM_KIB, tile_bytes
from fusewright.runtime.sizes import padded
from fusewright.runtime.target import SM_80, SM_86, SM_89, SM_90, SM_100, SM_120, has_triton, target_of

CASES = {case.name: case for case in nvidia_configs()}


def described(tokens, top_k, experts, hidden, inner, shards=1, bits=4, group_size=64, scales=torch.bfloat16):
    packing, dtype = problem.Packing(bits, group_size, scales), torch.bfloat16
    gated = problem.Gemm(inner, hidden, (packing, packing), "silu", top_k, dtype, dtype)
    down = problem.Gemm(hidden, inner, (packing,), None, 1, dtype, dtype)
    return problem.Routing(tokens, top_k, experts // shards, True, experts, reduced=True), (gated, down)


def chosen(*sizes, target=SM_90, **options):
    return (hopper if target.arch == 90 else ampere).choose_for(*described(*sizes, **options), target)


@pytest.mark.parametrize("shape", [(8, 128, 2048, 768), (10, 512, 2048, 512), (2, 8, 4096, 14336)])
def test_token_counts_fall_into_a_few_buckets(shape):
    configs = [chosen(tokens, *shape) for tokens in range(1, 5000)]
    assert len(list(itertools.groupby(configs))) <= 8 + (configs[0].tilings[0].kernel == "gemv")
    assert (configs[0].tilings[0].kernel, configs[-1].tilings[0].kernel) in (
        ("gemv", "gemm_warp_specialized"),
        ("gemm_small_m", "gemm_warp_specialized"),
    )


@pytest.mark.parametrize("tokens", [4, 32, 128, 4096])
def test_a_shard_gets_the_block_m_of_the_whole_layer(tokens):
    assert chosen(tokens, 8, 128, 2048, 768, shards=4).block_m == chosen(tokens, 8, 128, 2048, 768).block_m


@pytest.mark.parametrize("num_sms", [78, 114, 132], ids=["H20", "H100 PCIe", "H100 SXM"])
@pytest.mark.parametrize("shape", [(8, 128, 2048, 768), (10, 512, 2048, 512), (8, 32, 1024, 512)])
def test_the_one_token_kernels_serve_every_hopper_gpu(shape, num_sms):
    first, second = chosen(1, *shape, target=SM_90._replace(num_sms=num_sms)).tilings
    assert (first.kernel, second.kernel) == ("gemv", "gemv_down") and first.registers
    assert shape[2] <= 16 * second.tiles * num_sms


@pytest.mark.parametrize("target", [SM_80, SM_86, SM_89, SM_100, SM_120], ids=str)
def test_amperes_stages_fit_in_shared_memory(target):
    sides, formats = (128, 768, 2048, 14336), [(1, 128, torch.float16), (4, 64, torch.bfloat16), (8, 32, torch.float32)]
    for *sizes, format in itertools.product((1, 2, 9, 40, 300, 5000), (1, 8), (1, 128), sides, sides, formats):
        routing, gemms = described(*sizes, 1, *format)
        config = ampere.choose_for(routing, gemms, target)
        for gemm, tiling in zip(gemms, config.tilings, strict=True):
            tiles = max(tiling.tiles, tiling.warps)
            rows = {
                "gemm_multistage": (tiling.stages + 1) * config.block_m,
                "gemm_small_m": tiling.stages * config.block_m * tiles // tiling.tiles,
                "gemv_down_long": tiling.stages * tiles,
            }.get(tiling.kernel, 0)
            assert 0 < tiling.stages * tiles * tile_bytes(gemm, tiling.n_tiles) <= target.shared_bytes - 256 * rows


@pytest.mark.skipif(not has_triton(), reason="needs Triton")
def test_ampere_compiles_with_and_without_pdl():
    """The cases hold 8-bit codes and MXFP4, whose arithmetic on bf16 pairs must not need sm_90."""
    names = {"128-seats": SM_86, "1-seat/summed/mxfp4": SM_80, "1-seat/spread/8-bit": SM_120}
    jobs = [compiling.Job(CASES[f"config/experts/{name}"], target, "ampere") for name, target in names.items()]
    builds = list(compiling.compile_all(jobs, run_length=len(jobs)))
    assert [build.problem for build in builds] == [None] * len(jobs)
    assert "gemm_multistage" in {kernel.name for kernel in builds[0].kernels}


@pytest.mark.parametrize("num_sms", [78, 114, 132])
def test_an_sm_holds_exactly_one_block_of_each_per_sm_kernel(num_sms):
    target = SM_90._replace(num_sms=num_sms)
    seen, whole = set(), SM_90.shared_bytes + 1024  # each block also has 1 KiB that the driver keeps
    sides = 128, 512, 768, 1408, 2048, 2816
    for tokens, top_k, hidden, inner, bits in itertools.product((1, 2, 4), (1, 6, 10), sides, sides, (2, 4, 8)):
        first, second = chosen(tokens, top_k, 512, hidden, inner, bits=bits, target=target).tilings
        assert (first.registers is None) == (second.registers is None)
        if first.registers:
            seen.add(first.warps)
            tile = 256 * bits + 128
            ring = first.warps * (2 * tile * first.stages + 128 * padded(first.tiles))
            shared = max(ring, 1024 * PER_SM_KIB) + 1024, second.warps * second.stages * tile + 1024
            registers = [32 * each.warps * each.registers for each in (first, second)]
            assert sum(shared) <= whole < 2 * shared[0]
            assert sum(registers) <= 65536 < 2 * registers[1]
            assert tokens * top_k * -(-inner // (16 * first.tiles)) <= num_sms
    assert seen == {8, 16}


@pytest.mark.parametrize("name", [name for name in CASES if "experts/1-seat/" in name])
def test_gemv_cases_reach_the_kernel_that_they_name(name):
    gate_up, down = (tiling for _, _, tiling in sorted(tilings.uses(CASES[name].build, SM_90), key=lambda u: not u[1]))
    assert down.reduces == ("summed" in name or "spread" in name)
    assert ("spread" in name, "summed/long" in name) == (down.registers is not None, down.kernel == "gemv_down_long")
    assert "ring" not in name or gate_up.warps == 16


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["hopper", "ampere"], indirect=True)
@pytest.mark.parametrize("tokens", [4, 1000])
def test_fp16_with_scales_below_its_normal_range(backend, inputs, tokens):
    weight = fusewright.moe.PackedWeight.quantize(inputs.normal(2048, 256, dtype=torch.bfloat16, std=1e-4), bits=8)
    x = inputs.normal(tokens, 256, dtype=torch.float16, std=100)
    exact = x.double() @ weight.dequantize().double().T
    assert accuracy.relative_error(fusewright.moe.linear(x, weight), exact).max() <= accuracy.PRODUCT


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["hopper", "ampere"], indirect=True)
@pytest.mark.parametrize("name", CASES)
def test_each_tiling_is_right_and_repeats_its_bits(backend, inputs, name):
    trial = CASES[name].build(inputs)
    with fusewright.trace() as calls:
        first, verdict = checking.attempt(trial)
    assert verdict.problem is None
    if backend == "hopper" and target_of(inputs.device) == SM_90:  # for which the cases are named
        assert "-seat" not in name or f"/{calls[0].config.block_m}-seat" in name
    assert all(torch.equal(trial.call()["out"], first["out"]) for _ in range(20))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["hopper", "ampere"], indirect=True)
def test_fp32_is_refused(backend, layer):
    with pytest.raises(ValueError, match="x has dtype torch.float32"):
        fusewright.moe.linear(layer.batch(2, dtype=torch.float32)[0], layer.matrices[0][0])
