"""Decode on small batches with peaked softmaxes, outliers, and NaN in every unused slot."""

import itertools
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from fusewright import mla
from fusewright.harness.accuracy import Expected, absolute_error
from fusewright.harness.cases import CheckCase, Trial, backends_on
from fusewright.harness.inputs import Inputs
from fusewright.harness.layouts import UNALIGNED, laid_out
from fusewright.mla.decode import ampere, api, hopper, nvidia, portable
from fusewright.mla.decode.reference import attend
from fusewright.runtime.target import Target

STORAGE = ("bf16", "fp16", "fp8", "fp8_block", "mxfp4")
ADDRESSING = ("dense", "paged", "ragged", "indexed")
SM_SCALE = 192**-0.5


def stored(values: torch.Tensor, storage: str, latent_dim: int) -> mla.LatentCache:
    if storage in ("bf16", "fp16"):
        values, storage = values.to(torch.float16 if storage == "fp16" else torch.bfloat16), "native"
    return mla.LatentCache.quantize(values, storage, latent_dim)


def indptr(counts: list[int], device: torch.device) -> torch.Tensor:
    return torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32, device=device)


def _poison_all_but(cache: mla.LatentCache, slots: torch.Tensor) -> None:
    """Bytes of 0xFF are NaN in every format, and in MXFP4's scales."""
    unused = torch.ones(cache.shape[:-1], dtype=torch.bool, device=slots.device)
    unused.view(-1)[slots] = False
    cache.data.view(torch.uint8)[unused] = 0xFF
    if cache.format == "mxfp4" and cache.scale is not None:
        cache.scale[unused] = 0xFF


@dataclass(frozen=True)
class Decode:
    storage: str
    addressing: str
    heads: int = 16
    tokens: int = 1  # of a query; ragged batches give every other request one
    latent_dim: int = 512
    rope_dim: int = 64
    lengths: tuple[int, ...] = (65, 0, 1, 331)
    page_size: int = 64
    q_dtype: torch.dtype | None = None  # None matches the cache
    soft_cap: float | None = None
    causal: bool = True
    num_splits: int | None = None
    batch_invariant: bool = False
    left_padding: int = 0
    separate_rope: bool = False
    q_layout: str = "contiguous"
    cache_layout: str = "contiguous"
    peak: float = 1.3  # the scores' standard deviation, but for outliers

    @property
    def ragged(self) -> bool:
        return self.addressing in ("ragged", "indexed")

    def case(self, name: str) -> CheckCase:
        operator = "mla.decode_ragged" if self.ragged else "mla.decode"
        aligned = self.cache_layout not in UNALIGNED
        return CheckCase(name, operator, self, tuned=aligned and (self.latent_dim, self.rope_dim) in nvidia.WIDTHS)

    @property
    def query_dtype(self) -> torch.dtype:
        return self.q_dtype or (torch.float16 if self.storage == "fp16" else torch.bfloat16)

    def tiling(self, target: Target, backend: Any) -> object:
        """What a backend's module chooses for it."""
        width = self.latent_dim + self.rope_dim
        format = "native" if self.storage in ("bf16", "fp16") else self.storage
        q = torch.empty(1, self.tokens, self.heads, width, dtype=self.query_dtype, device="meta")
        data = q.new_empty(1, 1, width, dtype=torch.float16 if self.storage == "fp16" else torch.bfloat16)
        given = dict(q=q, data=data, lengths=q.new_empty(1), format=format, latent_dim=self.latent_dim, num_splits=0)
        return backend.choose(api.Decode._make(map(given.get, api.Decode._fields)), target).tiling

    def _batched(self, inputs: Inputs) -> tuple[tuple[int, ...], list[torch.Tensor], dict[str, Any]]:
        """The cache's leading shape, each request's slots, and the arguments that say where they are."""
        batch, ends = len(self.lengths), [length + self.left_padding for length in self.lengths]
        arguments: dict[str, Any] = {"lengths": torch.tensor(ends, dtype=torch.int32, device=inputs.device)}
        if self.left_padding:
            arguments["starts"] = torch.full_like(arguments["lengths"], self.left_padding)
        if self.addressing == "dense":
            size, table = max(ends) + 5, torch.arange(batch, device=inputs.device)[:, None]
        else:
            size, table = self.page_size, inputs.permutation(batch * (max(ends) // self.page_size + 1)).view(batch, -1)
            arguments["page_table"] = table.int()
        tokens = [torch.arange(self.left_padding, end, device=inputs.device) for end in ends]
        slots = [pages[token // size] * size + token % size for pages, token in zip(table, tokens, strict=True)]
        return (table.numel(), size), slots, {**arguments, "batch_invariant": self.batch_invariant}

    def _end_to_end(self, inputs: Inputs) -> tuple[tuple[int, ...], list[torch.Tensor], dict[str, Any]]:
        total = sum(self.lengths)
        arguments: dict[str, Any] = {"kv_indptr": indptr(list(self.lengths), inputs.device)}
        slots = torch.arange(total, device=inputs.device)
        if self.addressing == "indexed":
            slots = inputs.permutation(total + 70)[:total]
            arguments["kv_indices"] = slots.int()
        return (total + 70,), list(slots.split(list(self.lengths))), {**arguments, "max_seqlen_q": self.tokens}

    def __call__(self, inputs: Inputs) -> Trial:
        width, batch = self.latent_dim + self.rope_dim, len(self.lengths)
        leading, slots, arguments = self._end_to_end(inputs) if self.ragged else self._batched(inputs)
        cache = stored(inputs.with_outliers(*leading, width), self.storage, self.latent_dim)
        keys = cache.dequantize().view(-1, width).double()
        _poison_all_but(cache, torch.cat(slots))
        cache = mla.LatentCache(laid_out(cache.data, self.cache_layout), cache.format, cache.scale, self.latent_dim)
        if self.separate_rope:
            latent, rope = (part.clone() for part in cache.data.split([self.latent_dim, self.rope_dim], dim=-1))
            cache = mla.LatentCache(latent, cache.format, cache.scale, self.latent_dim, rope=rope)

        counts = [1 if self.ragged and request % 2 else self.tokens for request in range(batch)]
        q_dtype = self.query_dtype
        # By default scores get a standard deviation near 3, so a few keys carry most of each softmax.
        q = inputs.with_outliers(sum(counts), self.heads, width, dtype=q_dtype, std=self.peak / SM_SCALE / width**0.5)
        q = laid_out(q, self.q_layout)
        queries, out_dtype = q.double(), q_dtype
        if q_dtype == torch.float8_e4m3fn:
            arguments["q_scale"] = torch.tensor([0.75], device=inputs.device)
            queries, out_dtype = queries * 0.75, torch.bfloat16
        arguments.update(sm_scale=SM_SCALE, causal=self.causal, soft_cap=self.soft_cap, num_splits=self.num_splits)
        if self.ragged:
            decode = partial(mla.decode_ragged, q, cache, indptr(counts, inputs.device))
        else:
            decode = partial(mla.decode, q.view(batch, self.tokens, self.heads, width), cache)

        def call() -> dict[str, torch.Tensor]:
            out, lse = decode(**arguments, return_lse=True)
            return {"out": out.flatten(end_dim=-3), "lse": lse.flatten(end_dim=-2)}

        def expect() -> dict[str, Expected]:
            answers = [
                attend(query, keys[rows], self.latent_dim, SM_SCALE, self.causal, self.soft_cap)
                for query, rows in zip(queries.split(counts), slots, strict=True)
            ]
            out, lse = map(torch.cat, zip(*answers, strict=True))
            return {"out": Expected(out, out_dtype), "lse": Expected(lse, torch.float32, measure=absolute_error)}

        return Trial(call, expect)


_DECODES = {
    "bf16/paged": Decode("bf16", "paged"),
    "bf16/ragged": Decode("bf16", "ragged", tokens=2, lengths=(2, 129, 1, 64)),
    "bf16/128-heads": Decode("bf16", "paged", heads=128, tokens=2, lengths=(1, 130)),
    "bf16/left-padded": Decode("bf16", "dense", heads=20, left_padding=7, separate_rope=True),
    "bf16/256+32": Decode("bf16", "paged", heads=40, latent_dim=256, rope_dim=32, page_size=4, batch_invariant=True),
    "bf16/96+16": Decode("bf16", "dense", heads=3, tokens=3, latent_dim=96, rope_dim=16, causal=False),
    "fp16/indexed": Decode("fp16", "indexed", rope_dim=0, soft_cap=5.0, num_splits=7),
    "fp8/paged": Decode("fp8", "paged", page_size=16, num_splits=32),
    "fp8/fp8-query": Decode("fp8", "ragged", heads=64, lengths=(200, 63), q_dtype=torch.float8_e4m3fn),
    "fp8_block/paged": Decode("fp8_block", "paged"),
    "fp8_block/512+0": Decode("fp8_block", "ragged", heads=32, rope_dim=0, q_dtype=torch.float16),
    "fp8_block/256+64": Decode("fp8_block", "paged", heads=32, latent_dim=256),
    "mxfp4/paged": Decode("mxfp4", "paged"),
    "mxfp4/8-tokens": Decode("mxfp4", "indexed", heads=8, tokens=8, latent_dim=256, rope_dim=32, lengths=(140, 3, 5)),
}
CHECKS = [decode.case(f"decode/{name}") for name, decode in _DECODES.items()]


def configs(target: Target) -> list[CheckCase]:
    """Every storage, width and class of query rows: on NVIDIA GPUs with every addressing, and elsewhere with one.

    The query's dtype and the soft cap, which only change a kernel's ends, take turns.
    """
    cases, reached = [], set()
    modules = {"hopper": hopper, "ampere": ampere, "portable": portable}
    backends = [modules[name] for name in backends_on(target) if name in modules]
    is_tuned = len(backends) > 1
    shapes = itertools.product(STORAGE, nvidia.WIDTHS, ((16, 1), (16, 2), (40, 2)))
    for number, (storage, (latent_dim, rope_dim), (heads, tokens)) in enumerate(shapes):
        for place in ((number + step) % len(ADDRESSING) for step in range(len(ADDRESSING) if is_tuned else 1)):
            addressing = ADDRESSING[place]
            turn = number + place
            q_dtype = (None, torch.float16, None, torch.float8_e4m3fn, torch.bfloat16)[turn % 5]
            soft_cap = 5.0 if turn % 7 == 3 else None
            decode = Decode(
                storage, addressing, heads, tokens, latent_dim, rope_dim, q_dtype=q_dtype, soft_cap=soft_cap
            )
            case = decode.case(f"config/{storage}/{latent_dim}+{rope_dim}/{tokens}x{heads}/{addressing}")
            tilings = tuple(decode.tiling(target, backend) for backend in backends)
            kernels = storage, latent_dim, rope_dim, tilings
            cases.append(replace(case, variant=kernels in reached))
            reached.add(kernels)
    return cases
