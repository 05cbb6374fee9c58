"""Decode at serving sizes. A case is named storage/addressing/batch x length."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from fusewright import mla
from fusewright.harness.cases import BenchCase, Ceiling, Contender, Workload
from fusewright.harness.families.mla.batches import STORAGE, Batch, in_pages, page_counts
from fusewright.harness.families.mla.decode_checks import SM_SCALE, indptr
from fusewright.harness.families.mla.peers import peers
from fusewright.harness.inputs import BulkInputs

ADDRESSING = ("paged", "ragged")


def _paged(batch: Batch, storage: str) -> Contender:
    lengths = torch.tensor(batch.lengths, dtype=torch.int32, device=batch.q.device)
    table = torch.nn.utils.rnn.pad_sequence(list(batch.pages.split(page_counts(batch.lengths))), batch_first=True)

    def bind(cache: mla.LatentCache) -> Callable[[], torch.Tensor]:
        return partial(mla.decode, batch.q, in_pages(cache), lengths, sm_scale=SM_SCALE, page_table=table)

    return batch.contender(storage, bind, batch.paged_slots)


def _ragged(batch: Batch, storage: str) -> Contender:
    requests, tokens = batch.q.shape[:2]
    offsets = indptr([tokens] * requests, batch.q.device), indptr(list(batch.lengths), batch.q.device)

    def bind(cache: mla.LatentCache) -> Callable[[], torch.Tensor]:
        return partial(mla.decode_ragged, batch.q.flatten(0, 1), cache, *offsets, sm_scale=SM_SCALE)

    return batch.contender(storage, bind, batch.ragged_slots)


@dataclass(frozen=True)
class Decode:
    storage: str
    addressing: str
    lengths: tuple[int, ...]
    heads: int = 16
    tokens: int = 1
    latent_dim: int = 512
    rope_dim: int = 64
    with_ceilings: bool = True

    def __call__(self, inputs: BulkInputs) -> Workload:
        width, rows = self.latent_dim + self.rope_dim, self.tokens * self.heads
        pages = inputs.permutation(sum(page_counts(self.lengths))).int()
        if self.addressing == "ragged":
            pages = pages.sort().values  # a peer that needs pages gets them in order
        q = inputs.normal(len(self.lengths), self.tokens, self.heads, width)
        batch = Batch(inputs, q, self.lengths, self.latent_dim, pages)
        ceilings: tuple[Ceiling, ...] = ("read", "matmul") if rows > 32 else ("read",)
        return Workload(
            ours=(_paged if self.addressing == "paged" else _ragged)(batch, self.storage),
            nbytes=batch.cache_bytes(self.storage),
            flops=2 * sum(self.lengths) * rows * (width + self.latent_dim),
            ceilings=ceilings if self.with_ceilings else (),
            peers=peers(batch, self.storage),
        )


def _even(storage: str, addressing: str, batch: int, length: int) -> BenchCase:
    return BenchCase(f"{storage}/{addressing}/{batch}x{length}", Decode(storage, addressing, (length,) * batch))


_SKEWED = (1024,) * 32 + (65536,) + (1024,) * 31
_SKEW = {"skewed": _SKEWED, "even": (sum(_SKEWED) // len(_SKEWED),) * len(_SKEWED)}
_SKEW_KINDS = list(itertools.product(("bf16", "fp8"), ADDRESSING))

BENCHMARKS = [
    *itertools.starmap(_even, itertools.product(STORAGE, ADDRESSING, (4, 32, 64, 256), (1024, 8192))),
    *(BenchCase(f"long/{storage}/1x131072", Decode(storage, "paged", (131072,))) for storage in STORAGE),
    *(
        BenchCase(f"{name}/{storage}/{addressing}/64-requests", Decode(storage, addressing, lengths))
        for storage, addressing in _SKEW_KINDS
        for name, lengths in _SKEW.items()
    ),
    *(
        BenchCase(f"128-heads/{storage}/{tokens}-token/128x4096", Decode(storage, "paged", (4096,) * 128, 128, tokens))
        for storage, tokens in itertools.product(("bf16", "fp8"), (1, 2))
    ),
    *(
        BenchCase(f"{heads}-heads/{storage}/64x4096", Decode(storage, "paged", (4096,) * 64, heads))
        for storage, heads in itertools.product(("bf16", "fp8"), (32, 64))
    ),
    BenchCase("128-heads/bf16/small-batch/4x4096", Decode("bf16", "paged", (4096,) * 4, 128)),
    BenchCase("minicpm3/bf16/64x4096", Decode("bf16", "paged", (4096,) * 64, heads=40, latent_dim=256, rope_dim=32)),
    *(
        BenchCase(f"host/{addressing}/4x1024", Decode("bf16", addressing, (1024,) * 4, with_ceilings=False), "host")
        for addressing in ADDRESSING
    ),
]
SMALL_BENCHMARKS = [_even(storage, "paged", batch, 1024) for storage in STORAGE for batch in (1, 8)]
RATIOS = {
    f"skewed over even lengths, {storage} {addressing}": (
        f"skewed/{storage}/{addressing}/64-requests",
        f"even/{storage}/{addressing}/64-requests",
    )
    for storage, addressing in _SKEW_KINDS
}
