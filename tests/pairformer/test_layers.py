from dataclasses import replace

import pytest
import torch

import fusewright
from fusewright import pairformer
from fusewright.harness import accuracy
from fusewright.harness.families.pairformer.layers import CONFIGS, Attention, Bias, Transition
from fusewright.harness.inputs import Inputs

SMALL = dict(length=5, channels=24, autocast=False, precision="full")
TRANSITION, BIAS, ATTENTION = Transition(hidden=40, **SMALL), Bias(heads=3, **SMALL), Attention(heads=2, dim=8, **SMALL)
every_layer = pytest.mark.parametrize("layer", [TRANSITION, BIAS, ATTENTION], ids=lambda layer: layer.function)


def check(layer, device):
    trial = layer(Inputs(device))
    assert accuracy.compare(trial.call(), trial.expect()).problem is None


@pytest.mark.parametrize("case", CONFIGS, ids=lambda case: case.name)
def test_other_widths_and_dtypes(case, device, single_kernel_backend):
    check(case.build, device)


@pytest.mark.parametrize("node", ["starting", "ending"])
@pytest.mark.parametrize("transpose_bias", [False, True])
@pytest.mark.parametrize("swapped", [False, True])
def test_every_orientation(node, transpose_bias, swapped, device):
    check(replace(ATTENTION, batch=2, node=node, transpose_bias=transpose_bias, swapped=swapped), device)


@pytest.mark.parametrize("layer", [replace(TRANSITION, biases=True, residual=True), BIAS], ids=["transition", "bias"])
@pytest.mark.parametrize("rows", [1, 15, 16, 17])
def test_rows_around_a_tile(layer, rows, device, single_kernel_backend):
    trial = replace(layer, batch=rows, length=1, masked=False)(Inputs(device))
    torch.testing.assert_close(trial.call(), {name: each.values.float() for name, each in trial.expect().items()})


@every_layer
@pytest.mark.parametrize("sides", [(0, 5, 5), (2, 0, 0)])
def test_an_empty_pair_gives_gradients_of_zero(layer, sides, device, single_kernel_backend):
    weights = {name: each.requires_grad_() for name, each in layer.draw(Inputs(device))[1].items()}
    out = layer.fused(torch.empty(*sides, layer.channels, device=device), weights, None)
    assert out.numel() == 0 and not any(each.any() for each in torch.autograd.grad(out.sum(), [*weights.values()]))


@every_layer
def test_views_give_what_their_copies_give(layer, device, single_kernel_backend):
    def spread(tensor):
        return torch.stack([tensor * torch.nan, tensor], -1)[..., 1]

    pair, weights, mask = layer.draw(Inputs(device))
    results = []
    for lay in torch.clone, spread:
        given = {name: lay(each).requires_grad_() for name, each in {"pair": pair, **weights}.items()}
        out = layer.fused(given["pair"], {name: given[name] for name in weights}, lay(mask))
        results.append([out, *torch.autograd.grad(out, [*given.values()], lay(out.detach().sin()))])
    torch.testing.assert_close(*results)


@every_layer
@pytest.mark.parametrize("leading", [(), (2, 1)])
def test_any_leading_dimensions_and_a_boolean_mask(layer, leading, device):
    pair, weights, mask = layer.draw(Inputs(device))
    found = layer.fused(pair[0].expand(*leading, -1, -1, -1), weights, mask.bool().view(*[1] * len(leading), 5, 5))
    torch.testing.assert_close(found, layer.fused(pair, weights, mask)[0].expand(*leading, -1, -1, -1))


@pytest.mark.parametrize("gated", [False, True])
def test_a_nan_stays_in_its_pair(gated, device, single_kernel_backend):
    layer = replace(TRANSITION, gated=gated, precision="half")
    pair, weights, _ = layer.draw(Inputs(device))
    pair[0, 1, 2, 3] = torch.nan
    assert layer.fused(pair, weights, None).isnan().any(-1).nonzero().tolist() == [[0, 1, 2]]


def test_attention_with_a_pair_bias(device):
    pair, weights, _ = BIAS.draw(Inputs(device))
    q, k, v = torch.randn(3, 1, 4, BIAS.heads, 5, 24, device=device)  # 4 samples share the bias
    bias = pairformer.pair_bias(pair, **weights, precision="full")
    found = pairformer.triangle_attention(q, k, v, bias[:, None], precision="full")
    scores = q @ k.mT * 24**-0.5 + BIAS.formula(pair, weights, None)[:, None]
    torch.testing.assert_close(found, scores.softmax(-1) @ v)


@pytest.mark.parametrize(
    ("layer", "change", "message"),
    [
        (TRANSITION, dict(pair=(5, 5, 20)), "channels is 20"),
        (TRANSITION, dict(pair=(5, 264)), "channels is 264"),
        (TRANSITION, dict(out=(40, 24)), "out has shape"),
        (TRANSITION, dict(gate=None, gate_bias=(40,)), "gate_bias is given"),
        (TRANSITION, dict(mask=(1, 5)), "mask has shape"),
        (BIAS, dict(weight=(33, 24)), "heads is 33"),
        (BIAS, dict(norm_bias=(8,)), "norm_bias has shape"),
        (ATTENTION, dict(pair=(4, 5, 24)), "pair has shape"),
        (ATTENTION, dict(mask=(1, 5)), "mask has shape"),
        (ATTENTION, dict(bias=(4, 24)), "16 rows for 4 heads"),
        (ATTENTION, dict(v=(8, 24)), "v has shape"),
        (ATTENTION, dict(out=(16, 24)), "out has shape"),
    ],
)
def test_a_wrong_shape_is_named(layer, change, message, device):
    pair, weights, _ = layer.draw(Inputs(device))
    given = {"pair": pair, "mask": None, **weights}
    given |= {name: shape and torch.ones(shape, device=device) for name, shape in change.items()}
    pair, mask = given.pop("pair"), given.pop("mask")
    with pytest.raises(ValueError, match=message):
        layer.fused(pair, given, mask)


@pytest.mark.gpu
@pytest.mark.parametrize("layer", [Transition(channels=64, hidden=64), Bias(channels=64)], ids=["transition", "bias"])
def test_the_last_rows_past_32_bit_offsets(layer, device):
    if torch.cuda.mem_get_info()[0] < 10 * 2**30:
        pytest.skip("needs 10 GiB")
    end, weights, _ = replace(layer, dtype=torch.bfloat16, length=16).draw(Inputs(device))
    pair = end.new_zeros(2**17 + 1, 16, 16, 64)
    pair[-1:] = end
    with fusewright.backend("portable"):
        assert torch.equal(layer.fused(pair, weights, None)[-1:], layer.fused(end, weights, None))
