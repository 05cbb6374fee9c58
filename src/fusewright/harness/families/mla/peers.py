"""FlashInfer's MLA decode, on the same rows and pages as ours."""

from collections.abc import Callable
from functools import partial

import torch

from fusewright import mla
from fusewright.harness.cases import Contender, Peer
from fusewright.harness.families.mla.batches import FP8_SCALE, PAGE_SIZE, Batch, in_pages, page_counts
from fusewright.harness.families.mla.decode_checks import SM_SCALE, indptr
from fusewright.harness.inputs import BulkInputs


def _workspace(inputs: BulkInputs) -> torch.Tensor:
    return torch.empty(256 * 2**20, dtype=torch.uint8, device=inputs.device)


def _flashinfer(batch: Batch, storage: str) -> Contender:
    """Its plan is made on the host, once, and is not timed. Neither is the allocation of its output."""
    from flashinfer.mla import BatchMLAPagedAttentionWrapper

    requests, tokens, heads, width = batch.q.shape
    device, latent_dim = batch.q.device, batch.latent_dim
    wrapper = BatchMLAPagedAttentionWrapper(batch.inputs.shared(_workspace), backend="auto")  # "fa3" on sm_90
    wrapper.plan(
        qo_indptr=indptr([tokens] * requests, device),
        kv_indptr=indptr(page_counts(batch.lengths), device),
        kv_indices=batch.pages,
        kv_len_arr=torch.tensor(batch.lengths, dtype=torch.int32, device=device),
        num_heads=heads,
        head_dim_ckv=latent_dim,
        head_dim_kpe=width - latent_dim,
        page_size=PAGE_SIZE,
        causal=tokens > 1,
        sm_scale=SM_SCALE,
        q_data_type=batch.q.dtype,
        kv_data_type=torch.float8_e4m3fn if storage == "fp8" else torch.bfloat16,
    )
    q = batch.q.flatten(0, 1)
    out = q.new_full((len(q), heads, latent_dim), torch.nan)
    scales = {"ckv_scale": FP8_SCALE, "kpe_scale": FP8_SCALE} if storage == "fp8" else {}

    def bind(cache: mla.LatentCache) -> Callable[[], torch.Tensor]:
        parts = (*q.tensor_split([latent_dim], dim=-1), *in_pages(cache).data.tensor_split([latent_dim], dim=-1))
        return partial(wrapper.run, *parts, out=out, **scales)

    return batch.contender(storage, bind, batch.paged_slots)


def peers(batch: Batch, storage: str) -> list[Peer]:
    """Every format meets the bf16 kernel, which is FlashInfer's fastest. Other widths would each cost it a build."""
    if (batch.latent_dim, batch.q.shape[-1]) != (512, 576):
        return []
    storages = ("bf16", "fp8") if storage == "fp8" else ("bf16",)
    return [Peer(f"FlashInfer {name}", "flashinfer", partial(_flashinfer, batch, name)) for name in storages]
