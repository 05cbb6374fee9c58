"""The `cpu` backends of a decode step's operators and of attention's forward, against their references in fp32."""

import pytest
import torch

import fusewright
from fusewright import attention
from fusewright.norm.add_rms.api import add_rms

BF16 = torch.bfloat16
in_16_bits = pytest.mark.parametrize("dtype", [BF16, torch.float16])


def normal(*shape, dtype=BF16):
    return torch.randn(shape).to(dtype)


def on_cpu(function, *arguments, **options):
    with fusewright.trace() as calls:
        found = function(*arguments, **options)
    assert calls[-1].backend == "cpu"
    return found


def exactly(function, *arguments, **options):
    wide = [each.float() if torch.is_tensor(each) and each.is_floating_point() else each for each in arguments]
    with fusewright.backend("reference"):
        return function(*wide, **options)


def assert_right(found, wanted):
    (out, lse), (exact, exact_lse) = found, wanted
    assert out.shape == exact.shape and out.is_contiguous() and lse.is_contiguous()
    assert torch.equal(out.isnan(), exact.isnan())
    assert ((out - exact).nan_to_num().norm(dim=-1) <= 5e-3 * exact.nan_to_num().norm(dim=-1)).all()
    torch.testing.assert_close(lse, exact_lse, atol=2e-3, rtol=1e-5, equal_nan=True)


@in_16_bits
@pytest.mark.parametrize("has_sinks", [False, True])
@pytest.mark.parametrize(
    "lengths, options",
    [
        ([600], {}),
        ([0, 1, 17, 640], {}),
        ([17, 17], dict(page_table=torch.tensor([[1], [0]]))),
        ([3, 40, 640], dict(window=33)),
        ([3, 650, 1280, 1400], dict(window=100, ring=True)),
        ([700, 5], dict(window=640, ring=True)),
    ],
)
def test_decode(lengths, options, has_sinks, dtype):
    q = 3 * normal(len(lengths), 1, 64, 6, dtype=dtype).mT
    k, v = normal(2, len(lengths), 2, 640, 64, dtype=dtype).transpose(2, 3)
    for request, length in enumerate(lengths):
        k[request, length:] = v[request, length:] = torch.nan
    arguments = attention.decode, q, k, v, torch.tensor(lengths)
    options = dict(options, sinks=8 + torch.randn(6) if has_sinks else None, return_lse=True)
    assert_right(found := on_cpu(*arguments, **options), exactly(*arguments, **options))
    on_cpu(*arguments, **options, out=(out := torch.empty_like(q)))
    assert torch.equal(out, found[0])


@pytest.mark.parametrize("length, key", [(1, 0), (5, 0), (5, 4), (100, 0), (100, 99), (515, 7), (515, 514)])
@pytest.mark.parametrize("spoiled", range(3))
def test_nan_reaches_only_its_own_heads_in_decode(spoiled, length, key):
    tensors = normal(2, 1, 4, 32), normal(2, 600, 2, 32), normal(2, 600, 2, 32)
    tensors[spoiled][1, key if spoiled else 0, 1] = torch.nan
    arguments = attention.decode, *tensors, torch.tensor([length] * 2)
    assert_right(on_cpu(*arguments, return_lse=True), exactly(*arguments, return_lse=True))


@in_16_bits
@pytest.mark.parametrize(
    "queries, keys, window, options",
    [
        (70, 70, None, dict(causal=True)),
        (70, 33, None, dict(sm_scale=-0.3)),
        (300, 330, None, dict(causal=True, sinks=torch.arange(4.0))),
        (300, 20, None, dict(causal=True)),
        (300, 600, 40, dict(causal=True)),
    ],
)
def test_attention(queries, keys, window, options, dtype):
    q, (k, v) = 3 * normal(2, queries, 4, 32, dtype=dtype), normal(2, 2, keys, 2, 32, dtype=dtype)
    mask = window and attention.masks.sliding_window(keys, window, seqlen_q=queries)
    for _ in range(2):
        arguments = attention.attention, q, k, v, mask
        assert_right(on_cpu(*arguments, **options, return_lse=True), exactly(*arguments, **options, return_lse=True))
        v[0, -1, 0] = torch.nan


@in_16_bits
@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize(
    "width, normed, options",
    [(32, False, {}), (16, True, dict(style="interleaved", weight_offset=1.0)), (0, True, dict(ring=True))],
)
def test_append(tokens, width, normed, options, dtype):
    q, k, v = normal(tokens, 8, 32, dtype=dtype).split([4, 2, 2], 1)
    places = torch.tensor([13, -1, 2])[:tokens], torch.tensor([9, 0, 4])[:tokens]
    options = dict(options, cos_sin=torch.randn(10, width) if width else None)
    options |= dict(q_weight=normal(32), k_weight=normal(32)) if normed else {}
    caches, exact_caches = torch.zeros(2, 2, 8, 2, 32, dtype=dtype), torch.zeros(2, 2, 8, 2, 32)
    found = on_cpu(attention.append, q, k, v, *caches, *places, **options), caches
    wanted = exactly(attention.append, q, k, v, *exact_caches, *places, **options), exact_caches
    torch.testing.assert_close(found, tuple(each.to(dtype) for each in wanted))


@pytest.mark.parametrize("dtype", [BF16, torch.float16, torch.float32])
@pytest.mark.parametrize("multiplier, offset", [(1.0, 0.0), (0.22, 1.0)])
def test_add_rms(multiplier, offset, dtype):
    (residual, update, extra), weight = 300 * normal(3, 1, 96, dtype=dtype), normal(96, dtype=dtype)
    for tensors in (residual, update, extra, weight), (residual, update, None, None), (None, update, None, weight):
        found = on_cpu(add_rms, *tensors, 1e-5, multiplier, offset=offset)
        with fusewright.backend("reference"):
            torch.testing.assert_close(found, add_rms(*tensors, 1e-5, multiplier, offset=offset))
        assert found[0].data_ptr() != update.data_ptr()
