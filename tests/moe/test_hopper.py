"""The choice of Hopper tilings, and each of them on a GPU."""

import itertools

import pytest
import torch

import fusewright
from fusewright.harness import accuracy, checking
from fusewright.harness.families.moe.checks import hopper_configs
from fusewright.moe import config
from fusewright.runtime.target import SM_90

CASES = {case.name: case for case in hopper_configs()}


def chosen(tokens, top_k, experts, hidden, inner, shards=1):
    packing, dtype = config.Packing(4, 64, torch.bfloat16), torch.bfloat16
    gated = config.Projection(inner, hidden, (packing, packing), "silu", top_k, dtype, hidden, dtype)
    down = config.Projection(hidden, inner, (packing,), None, 1, dtype, inner, dtype)
    routing = config.Routing(tokens, top_k, experts // shards, True, experts, summed=True)
    return config.choose(routing, (gated, down), SM_90, True)


@pytest.mark.parametrize("shape", [(8, 128, 2048, 768), (10, 512, 2048, 512), (2, 8, 4096, 14336)])
def test_token_counts_fall_into_a_few_buckets(shape):
    configs = [chosen(tokens, *shape) for tokens in range(1, 5000)]
    assert len(list(itertools.groupby(configs))) <= 8
    assert (configs[0].tilings[0].kernel, configs[-1].tilings[0].kernel) == ("few", "many")


@pytest.mark.parametrize("tokens", [4, 32, 128, 4096])
def test_a_shard_gets_the_seats_of_the_whole_layer(tokens):
    assert chosen(tokens, 8, 128, 2048, 768, shards=4).seats == chosen(tokens, 8, 128, 2048, 768).seats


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
    assert ("summed" in name) == (calls[0].config.tilings[-1].kernel == "summed")
    assert "-seat" not in name or f"/{calls[0].config.seats}-seat" in name
    assert all(torch.equal(trial.call()["out"], first["out"]) for _ in range(20))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["hopper"], indirect=True)
def test_fp32_is_refused(backend, layer):
    with pytest.raises(ValueError, match="x has dtype torch.float32"):
        fusewright.moe.linear(layer.batch(2, dtype=torch.float32)[0], layer.matrices[0][0])
