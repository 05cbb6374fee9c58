from functools import partial

import pytest
import torch

from fusewright.attention.flash.reference import attend
from fusewright.compat.flash_attn import flash_attn_with_kvcache
from fusewright.harness import accuracy

OPTIONS = [
    dict(),
    dict(causal=True, softcap=2.0, softmax_scale=0.3),
    dict(window_size=(5, 1), rotary_interleaved=False),
    dict(causal=True, window_size=(3, 2)),
]


def plain(q, k, v, causal=False, window_size=(-1, -1), softcap=0.0, softmax_scale=32**-0.5, **_):
    """One request, by FlashAttention's documented rule."""
    ahead = torch.arange(len(k)) - (torch.arange(len(q))[:, None] + len(k) - len(q))
    left, right = (size if size >= 0 else 1000 for size in window_size)
    visible = ((ahead >= -left) & (ahead <= (0 if causal else right))).to(q.device)
    out, lse = attend(*(each[None].double() for each in (q, k, v)), visible[None, None], softmax_scale, softcap)
    return out[0], lse[0].masked_fill(lse[0] == -torch.inf, torch.inf)


def turned(x, angles, interleaved):
    first, second = (slice(0, 16, 2), slice(1, 16, 2)) if interleaved else (slice(8), slice(8, 16))
    new, pairs = x.clone(), torch.complex(x[..., first].float(), x[..., second].float()) * angles[:, None]
    new[..., first], new[..., second] = pairs.real, pairs.imag
    return new


def random(device, *shape):
    return torch.randn(shape, dtype=torch.float16, device=device)


def assert_agree(out, lse, expected):
    assert accuracy.relative_error(out, expected[0]).max() <= accuracy.PRODUCT
    assert accuracy.absolute_error(lse, expected[1]).max() <= accuracy.PRODUCT


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("addressing, new", [("dense", 3), ("indexed", 2), ("paged", 3), ("paged", 1)])
def test_new_tokens_are_rotated_written_and_seen(single_kernel_backend, device, options, addressing, new):
    q, (k, v), before = random(device, 2, 3, 4, 32), random(device, 2, 2, new, 2, 32), [21, 0]
    caches = random(device, 2, 6, 8 if addressing == "paged" else 24, 2, 32)
    table = torch.tensor({"dense": [[0], [1]], "indexed": [[4], [2]], "paged": [[5, 0, 3], [1, 4, 2]]}[addressing])
    table = table.int().to(device)
    where = dict(dense={}, indexed=dict(cache_batch_idx=table[:, 0]), paged=dict(block_table=table))[addressing]
    angles = torch.polar(torch.ones(24, 8), torch.randn(24, 8) * 3).to(device)
    wanted, interleaved = caches[:, table].flatten(2, 3), options.get("rotary_interleaved", True)
    out, lse = flash_attn_with_kvcache(
        q, *caches, k, v, angles.real, angles.imag, torch.tensor(before, device=device).int(), **where, **options,
        return_softmax_lse=True,
    )  # fmt: skip
    for request, start in enumerate(before):
        wanted[0, request, start : start + new] = turned(k[request], angles[start : start + new], interleaved)
        wanted[1, request, start : start + new] = v[request]
        query = turned(q[request], angles[start : start + (3 if options else 1)], interleaved)
        assert_agree(out[request], lse[request], plain(query, *wanted[:, request, : start + new], **options))
    torch.testing.assert_close(caches[:, table].flatten(2, 3), wanted)


@pytest.mark.parametrize("length", [None, 7])
def test_one_length_for_all(device, length):
    q, caches = random(device, 2, 2, 4, 32).requires_grad_(), random(device, 2, 2, 12, 2, 32)
    out, lse = flash_attn_with_kvcache(q, *caches, cache_seqlens=length, return_softmax_lse=True)
    assert_agree(out[1], lse[1], plain(q[1], *caches[:, 1, :length]))
    assert torch.equal(flash_attn_with_kvcache(q, *caches, cache_seqlens=length), out)


@pytest.mark.parametrize(
    "named, message",
    [
        (dict(alibi_slopes=torch.ones(4)), "alibi_slopes"),
        (dict(cache_leftpad=torch.ones(2)), "cache_leftpad"),
        (dict(cache_seqlens=12), "cache_seqlens holds 12; accepted: 0 to 11"),
        (dict(cache_seqlens=None), "cache_seqlens is None"),
        (dict(v=None), "v is a NoneType"),
        (dict(rotary_cos=torch.ones(12, 8)), "rotary_sin is a NoneType"),
        (dict(rotary_cos=torch.ones(3, 8), rotary_sin=torch.ones(3, 8)), "rotary_cos, holds 3; accepted: 0 to 2"),
        (dict(softcap=-1.0), "soft_cap is -1.0"),
        (dict(cache_batch_idx=torch.ones(2).int(), block_table=torch.ones(2, 1).int()), "cache_batch_idx is given"),
    ],
)
def test_bad_input_raises_before_anything_is_written(named, message):
    caches, (k, v) = torch.zeros(2, 2, 12, 2, 32).half(), random("cpu", 2, 2, 1, 2, 32)
    with pytest.raises((ValueError, TypeError), match=message):
        flash_attn_with_kvcache(random("cpu", 2, 1, 4, 32), *caches, **dict(k=k, v=v, cache_seqlens=3) | named)
    assert not caches.any()


@pytest.mark.gpu
@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("addressing", ["dense", "indexed", "paged"])
@pytest.mark.parametrize("queries, new", [(1, 0), (5, 0), (1, 1), (5, 5)])
def test_against_flash_attention_3(device, options, addressing, queries, new):
    """vLLM's build, which has no `flash_attn_with_kvcache` and cannot append. So new tokens are placed here."""
    theirs = pytest.importorskip("vllm.vllm_flash_attn")
    if not theirs.is_fa_version_supported(3):
        pytest.skip(theirs.fa_version_unsupported_reason(3))
    from vllm.vllm_flash_attn.ops.triton.rotary import apply_rotary

    page_size, pages = (16, 40) if addressing == "paged" else (640, 1)
    q, (k, v) = random(device, 4, queries, 8, 64), random(device, 2, 4, new, 2, 64)
    caches, before = random(device, 2, 4 * pages, page_size, 2, 64), torch.tensor([635, 0, 2, 77], device=device).int()
    table = (torch.arange if addressing == "dense" else torch.randperm)(4 * pages).view(4, pages).int().to(device)
    named = dict(dense={}, indexed=dict(cache_batch_idx=table[:, 0]), paged=dict(block_table=table))[addressing]
    their_q, their_caches, their_options = q, caches.clone(), dict(options)
    interleaved = their_options.pop("rotary_interleaved", True)
    if new:
        angles = random(device, 640, 16) * 3
        named |= dict(k=k, v=v, rotary_cos=angles.cos(), rotary_sin=angles.sin())
        rotate = partial(
            apply_rotary, cos=angles.cos(), sin=angles.sin(), seqlen_offsets=before, interleaved=interleaved
        )
        their_q = rotate(q) if options else rotate(q.view(4, 1, -1, 64)).view_as(q)
        places = before[:, None].long() + torch.arange(new, device=device)
        their_caches[:, table.gather(1, places // page_size), places % page_size] = torch.stack([rotate(k), v])

    out, lse = flash_attn_with_kvcache(q, *caches, cache_seqlens=before, return_softmax_lse=True, **named, **options)
    their_out, their_lse = theirs.flash_attn_varlen_func(
        their_q.flatten(0, 1), *their_caches, queries, torch.arange(5, device=device).int() * queries, 640,
        seqused_k=before + new, block_table=table, return_softmax_lse=True, fa_version=3, num_splits=1, **their_options,
    )  # fmt: skip
    torch.testing.assert_close(caches, their_caches)
    their_lse = their_lse.view(8, 4, queries).transpose(0, 1)
    assert torch.equal(lse == torch.inf, their_lse.isinf())  # no key is seen; the sign is not compared
    assert_agree(out, lse, (their_out.view_as(q), their_lse.masked_fill(their_lse.isinf(), torch.inf)))
