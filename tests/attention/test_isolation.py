"""NaN, infinity and huge numbers reach only the queries that see them, and the keys that those queries see."""

from dataclasses import replace

import pytest
import torch

from fusewright.attention import IntervalMask, attention, masks
from fusewright.harness import accuracy
from fusewright.harness.families.attention.checks import Attention
from fusewright.harness.families.attention.judging import default_algorithms
from fusewright.harness.inputs import Inputs

GARBAGE = Attention("random", 70, 140, garbage=True)
KERNELS = [
    ("fused", replace(GARBAGE, queries=140, batch=2, dim=64, value_dim=40, deterministic=False, with_sinks=True)),
    ("d128+dq", replace(GARBAGE, heads=2, mask_heads=2, dtype=torch.float16, soft_cap=3.0)),
    ("d256+dq_gemm", replace(GARBAGE, dim=256, value_dim=256)),
]


def draw(device, tokens):
    """q, k, v and the gradient of the output."""
    inputs = Inputs(device)
    return [inputs.normal(1, tokens, 1, 32, dtype=torch.bfloat16) for _ in range(4)]


def train(tensors, mask):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors[:3]]
    out = attention(*leaves, mask)
    with default_algorithms():
        return out, *torch.autograd.grad(out, leaves, tensors[3])


def assert_same(found, clean, tokens):
    """The output keeps its bits. Gradients that are computed again may be summed in another order."""
    assert torch.equal(found[0][:, tokens], clean[0][:, tokens])
    for actual, expected in zip(found[1:], clean[1:], strict=True):
        assert accuracy.relative_error(actual[:, tokens].flatten(), expected[:, tokens].flatten()) <= 1e-3


def test_padding_may_hold_anything(backend, verify):
    verify(replace(GARBAGE, heads=2, dim=24, value_dim=16, causal=True, with_sinks=True))


@pytest.mark.parametrize("kernels, case", KERNELS, ids=[kernels for kernels, _ in KERNELS])
def test_every_hopper_kernel_marks_its_blocks(hopper, verify, kernels, case):
    assert verify(case)[1] == ["forward", kernels]


@pytest.mark.parametrize(
    "place, value", [(0, torch.nan), (1, torch.nan), (2, -torch.inf), (3, torch.inf)], ids=[*"qkvo"]
)
def test_one_bad_number_stays_in_its_document(backend, device, place, value):
    tensors, mask = draw(device, 100), masks.document([30, 40, 30], device=device)
    clean = train(tensors, mask)
    tensors[place][0, 50, 0, 5] = value
    found = train(tensors, mask)
    assert_same(found, clean, [*range(30), *range(70, 100)])
    assert not found[2][0, 30:70].isfinite().any()  # nor is it swept away


def test_a_bad_value_reaches_exactly_the_queries_that_see_it(backend, device):
    q, k, v, _ = draw(device, 300)
    mask = masks.sliding_window(300, 20, device=device)
    clean, clean_lse = attention(q, k, v, mask, return_lse=True)
    v[0, 120, 0, 3] = torch.inf
    out, lse = attention(q, k, v, mask, return_lse=True)
    others = [*range(120), *range(140, 300)]
    assert torch.equal(out[:, others], clean[:, others]) and out[:, 120:140].isnan().all()
    assert torch.equal(lse, clean_lse)


def test_a_later_token_does_not_reach_an_earlier_one_without_a_mask(backend, device):
    q, k, v, _ = draw(device, 200)
    clean = attention(q, k, v, causal=True)
    k[0, -1] = v[0, -1] = torch.nan
    assert torch.equal(attention(q, k, v, causal=True)[:, :-1], clean[:, :-1])


@pytest.mark.gpu
@pytest.mark.parametrize("soft_cap", [None, 5.0])
@pytest.mark.parametrize("dim, value_dim", [(64, 64), (128, 128), (192, 128), (256, 256)])
def test_a_second_pass_gives_the_same_bits_in_every_wave(device, dim, value_dim, soft_cap):
    inputs, mask = Inputs(device), masks.document([300, 1, 699], device=device)
    q, k, v = (inputs.normal(3, 1000, 8, width, dtype=torch.bfloat16) for width in (dim, dim, value_dim))
    clean, others = attention(q, k, v, mask, soft_cap=soft_cap), [*range(300), *range(301, 1000)]
    v[:, 300, :, -1] = torch.nan
    out = attention(q, k, v, mask, soft_cap=soft_cap)
    assert torch.equal(out[:, others], clean[:, others]) and out[:, 300].isnan().all()


@pytest.mark.parametrize("value", [torch.nan, 3e38])
def test_tokens_outside_every_document_get_zeros(backend, device, value):
    tensors, mask = draw(device, 50), IntervalMask.from_cu_seqlens([5, 20, 40], 50, causal=True, device=device)
    clean, outside = train(tensors, mask), [*range(5), *range(40, 50)]
    for tensor in tensors:
        tensor[:, outside] = value
    found = train(tensors, mask)
    assert_same(found, clean, slice(5, 40))
    assert not any(result[:, outside].any() for result in found)


@pytest.mark.parametrize("place", range(4), ids=[*"qkvo"])
def test_one_bad_number_outside_every_document_reaches_nothing(hopper, device, place):
    """A bad query that sees nothing leaves dQ finite, and a bad value leaves the first row of its tile's dK so."""
    tensors, mask = draw(device, 200), IntervalMask.from_cu_seqlens([0, 20, 150], 200, causal=True, device=device)
    clean = train(tensors, mask)
    tensors[place][0, 170, 0, 9] = torch.nan
    assert_same(train(tensors, mask), clean, slice(0, 200))
