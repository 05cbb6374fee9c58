import pytest
import torch

from fusewright.compat.flash_mla import FlashMLASchedMeta, flash_mla_with_kvcache, get_mla_metadata
from fusewright.harness.accuracy import PRODUCT, relative_error


def make_batch(device, lengths=(70, 1, 0), key_heads=1):
    """q with two tokens, a cache of shuffled pages, its table and the lengths."""
    q = torch.randn(len(lengths), 2, 8, 576, dtype=torch.bfloat16, device=device) * 3
    k_cache = torch.randn(2 * len(lengths), 64, key_heads, 576, dtype=torch.bfloat16, device=device)
    block_table = torch.randperm(len(k_cache), device=device).int().view(-1, 2)
    return q, k_cache, block_table, torch.tensor(lengths, dtype=torch.int32, device=device)


def check(result, q, k_cache, block_table, cache_seqlens, scale=576**-0.5, causal=False):
    keys = k_cache[block_table].flatten(1, 2).double().repeat_interleave(q.shape[2] // k_cache.shape[2], dim=2)
    ends = cache_seqlens[:, None] - causal * torch.arange(q.shape[1], device=q.device).flip(0)
    hidden = torch.arange(keys.shape[1], device=q.device) >= ends[:, None, :, None]
    scores = (torch.einsum("bshd,bthd->bhst", q.double(), keys) * scale).masked_fill(hidden, -torch.inf)
    expected = torch.einsum("bhst,bthd->bshd", scores.softmax(-1).nan_to_num(), keys[..., :512])
    expected_lse = scores.logsumexp(-1).masked_fill(hidden.all(-1), torch.inf)
    out, lse = result
    assert (out.shape, out.dtype) == (expected.shape, q.dtype)
    assert out.is_contiguous() and lse.is_contiguous()
    assert relative_error(out, expected).max() <= PRODUCT
    torch.testing.assert_close(lse, expected_lse.float(), atol=2e-4, rtol=1e-4)


def test_current_call(backend, device):
    batch = make_batch(device)
    metadata, num_splits = get_mla_metadata()
    assert isinstance(metadata, FlashMLASchedMeta) and num_splits is None
    check(flash_mla_with_kvcache(*batch, head_dim_v=512, tile_scheduler_metadata=metadata), *batch)


def test_older_positional_call(backend, device):
    batch = make_batch(device)
    metadata, num_splits = get_mla_metadata(batch[3], 16, 1)
    assert (metadata.shape, num_splits.shape) == ((1, 8), (4,))
    assert all((part.dtype, part.device) == (torch.int32, batch[3].device) for part in (metadata, num_splits))
    check(flash_mla_with_kvcache(*batch, 512, metadata, num_splits, 0.07, True), *batch, scale=0.07, causal=True)


@pytest.mark.parametrize("name", ["num_heads_per_head_k", "num_q_tokens_per_head_k"])
def test_metadata_takes_both_generations_of_keywords(name):
    _, num_splits = get_mla_metadata(cache_seqlens=torch.ones(5, dtype=torch.int32), num_heads_k=1, **{name: 16})
    assert num_splits.shape == (6,)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.float8_e4m3fn])
def test_rows_of_656_bytes(backend, device, dtype):
    q, values, *indices = make_batch(device)
    codes, rope = values[..., :512].to(torch.float8_e4m3fn), values[..., 512:].contiguous()
    scales = torch.rand(*values.shape[:3], 4, device=device) + 0.5
    k_cache = torch.cat([part.view(torch.uint8) for part in (codes, scales, rope)], dim=-1).view(dtype)
    stored = torch.cat((codes.float() * scales.repeat_interleave(128, dim=-1), rope), dim=-1)
    assert k_cache.shape[-1] == 656
    check(flash_mla_with_kvcache(q, k_cache, *indices, 512, is_fp8_kvcache=True), q, stored, *indices)


def test_several_key_heads(backend, device):
    batch = make_batch(device, key_heads=2)
    check(flash_mla_with_kvcache(*batch, 512, causal=True), *batch, causal=True)


def test_nan_stays_in_its_own_lse(device):
    batch = make_batch(device)
    batch[0][0, 1, 3, 0] = torch.nan
    assert flash_mla_with_kvcache(*batch, 512)[1].isnan().nonzero().tolist() == [[0, 3, 1]]


def test_compiles_to_one_graph(device):
    def step(*batch):
        return flash_mla_with_kvcache(*batch, 512, *get_mla_metadata())

    batch = make_batch(device)
    check(torch.compile(step, fullgraph=True, backend="aot_eager")(*batch), *batch)


@pytest.mark.gpu
def test_a_cuda_graph_follows_the_lengths(device):
    batch = make_batch(device)
    flash_mla_with_kvcache(*batch, 512)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = flash_mla_with_kvcache(*batch, 512, *get_mla_metadata(batch[3], 16, 1))
    batch[3].add_(50)
    graph.replay()
    check(result, *batch)


@pytest.mark.parametrize(
    "name", ["indices", "attn_sink", "extra_k_cache", "extra_indices_in_kvcache", "topk_length", "extra_topk_length"]
)
def test_sparse_options_are_refused_by_name(device, name):
    q, k_cache, *_ = make_batch(device)
    with pytest.raises(ValueError, match=f"^{name} is given"):
        flash_mla_with_kvcache(q, k_cache, None, None, 512, **{name: torch.zeros(3)})


def test_bad_input_is_named(device):
    q, k_cache, block_table, cache_seqlens = batch = make_batch(device)
    with pytest.raises(ValueError, match="topk is given"):
        get_mla_metadata(cache_seqlens, 16, 1, 8, True, 2048)
    with pytest.raises(TypeError, match="with is_fp8_kvcache, k_cache has dtype torch.bfloat16"):
        flash_mla_with_kvcache(*batch, 512, is_fp8_kvcache=True)
    with pytest.raises(TypeError, match="without is_fp8_kvcache, k_cache has dtype torch.float8_e4m3fn"):
        flash_mla_with_kvcache(q, k_cache.to(torch.float8_e4m3fn), block_table, cache_seqlens, 512)
    with pytest.raises(TypeError, match="is_fp8_kvcache is a Tensor"):
        flash_mla_with_kvcache(*batch, 512, None, None, 0.07, True, torch.ones(1))
    with pytest.raises(ValueError, match="k_cache has shape"):
        flash_mla_with_kvcache(q, k_cache[:, :, 0], block_table, cache_seqlens, 512)
    with pytest.raises(ValueError, match="k_cache has 3 key heads"):
        flash_mla_with_kvcache(*make_batch(device, key_heads=3), 512)
    with pytest.raises(ValueError, match="cache_seqlens has shape"):
        flash_mla_with_kvcache(q, k_cache, block_table, cache_seqlens[:2], 512)
    with pytest.raises(TypeError, match="block_table is a NoneType"):
        flash_mla_with_kvcache(q, k_cache, None, cache_seqlens, 512)
