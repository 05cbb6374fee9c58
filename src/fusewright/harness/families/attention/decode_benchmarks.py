"""`attention.decode` and `attention.append` at serving sizes, beside vLLM's FlashAttention-3."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from fusewright import attention
from fusewright.harness.accuracy import PRODUCT
from fusewright.harness.benchmarking import fastest
from fusewright.harness.cases import BenchCase, Contender, Peer, Workload, sampled
from fusewright.harness.families.attention import append_checks, decode_checks
from fusewright.harness.inputs import BulkInputs, random_rotations
from fusewright.runtime.sizes import ceil_div

PAGE_SIZE = 16
Call = Callable[[Tensor, Tensor], Tensor]  # of the two caches


@dataclass(frozen=True)
class Decode:
    lengths: tuple[int, ...]
    heads: int = 32
    kv_heads: int = 4
    dim: int = 128
    queries: int = 1
    window: int | None = None
    is_fp8: bool = False

    def _flash_attention(self, q: Tensor, lengths: Tensor, table: Tensor, splits: int) -> Call:
        """Its schedule is made once, as vLLM makes one for all layers, and is not timed."""
        from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

        starts = torch.arange(len(q) + 1, dtype=torch.int32, device=q.device) * self.queries
        window = (-1, -1) if self.window is None else (self.window - 1, 0)
        longest, shared = max(self.lengths), dict(causal=True, num_splits=splits, window_size=window)
        schedule = get_scheduler_metadata(
            len(q), self.queries, longest, self.heads, self.kv_heads, self.dim, lengths, cu_seqlens_q=starts,
            page_size=PAGE_SIZE, **shared,
        )  # fmt: skip
        return lambda keys, values: flash_attn_varlen_func(
            q.flatten(0, 1), keys, values, self.queries, starts, longest, seqused_k=lengths, block_table=table,
            fa_version=3, scheduler_metadata=schedule, **shared,
        ).view(q.shape)  # fmt: skip

    def __call__(self, inputs: BulkInputs) -> Workload:
        counts = [ceil_div(length, PAGE_SIZE) for length in self.lengths]
        table = torch.nn.utils.rnn.pad_sequence(list(inputs.permutation(sum(counts)).int().split(counts)), True)
        lengths = torch.tensor(self.lengths, dtype=torch.int32, device=inputs.device)
        q = inputs.normal(len(counts), self.queries, self.heads, self.dim, std=2)
        keys = sum(min(length, (self.window or length) + self.queries - 1) for length in self.lengths)
        nbytes = 2 * keys * self.kv_heads * self.dim * (1 if self.is_fp8 else 2)
        shape = 2, sum(counts), PAGE_SIZE, self.kv_heads, self.dim
        wide = [inputs.normal(*shape) for _ in range(inputs.copies(nbytes))]
        narrow = [each.to(decode_checks.FP8) for each in wide] if self.is_fp8 else wide

        def contender(call: Call, caches: list[Tensor]) -> Contender:
            def exact(request: int) -> Tensor:
                own = caches[-1].view(torch.uint8)[:, table[request, : counts[request]]].view(caches[-1].dtype)
                own = own.flatten(1, 2)[:, : self.lengths[request]]
                return decode_checks.exact(q[request], own[0], own[1], self.dim**-0.5, window=self.window)[0]

            calls = [partial(call, *each) for each in caches]
            return sampled(calls, len(q), lambda sample: torch.stack([*map(exact, sample)]), PRODUCT)

        def with_splits(splits: int) -> Contender:
            return contender(self._flash_attention(q, lengths, table, splits), wide)

        # Its own choice of splits, or vLLM's under CUDA graphs. Its FP8 kernel would round q and the weights to FP8.
        best = partial(fastest, [partial(with_splits, splits) for splits in (0, 32)], inputs.device)
        is_hopper = inputs.device.type == "cuda" and torch.cuda.get_device_capability(inputs.device) == (9, 0)
        return Workload(
            ours=contender(partial(attention.decode, q, lengths=lengths, page_table=table, window=self.window), narrow),
            nbytes=nbytes,
            flops=4 * keys * self.queries * self.heads * self.dim,
            ceilings=("read",) if nbytes < 2**31 else (),  # it takes as much memory again
            peers=[Peer("FlashAttention-3 bf16", "vllm", best)] if is_hopper and self.dim <= 256 else [],
        )


@dataclass(frozen=True)
class Append:
    """Qwen3-30B's heads, with both norms. A prompt also takes its keys back."""

    tokens: int

    def __call__(self, inputs: BulkInputs) -> Workload:
        tokens, is_prompt = self.tokens, self.tokens > 256
        nbytes = tokens * (2 * 40 + 4 * is_prompt) * 256
        projected = [inputs.normal(tokens, 40, 128) for _ in range(inputs.copies(nbytes))]
        caches = inputs.normal(2, ceil_div(tokens, PAGE_SIZE), PAGE_SIZE, 4, 128)
        positions, table = torch.arange(tokens, device=inputs.device), random_rotations(inputs, tokens, 128)
        weight = inputs.normal(128)

        def call(x: Tensor) -> Tensor:
            q, k, v = x.split([32, 4, 4], 1)
            new = attention.append(
                q, k, v, caches[0], caches[1], positions, positions, table, q_weight=weight, k_weight=weight,
                return_kv=is_prompt,
            )  # fmt: skip
            return new[0] if is_prompt else new

        def exact(sample: list[int]) -> Tensor:
            return append_checks.exact(projected[-1][sample, :32], weight, table[sample], "halves")

        return Workload(sampled([partial(call, x) for x in projected], tokens, exact, PRODUCT), nbytes, 0, ("copy",))


def _even(name: str, batch: int, length: int, base: Decode) -> BenchCase:
    return BenchCase(f"decode/{name}/{batch}x{length}", replace(base, lengths=(length,) * batch))


_QWEN3 = Decode(())
_OTHERS = {
    "fp8": replace(_QWEN3, is_fp8=True),
    "4-tokens": replace(_QWEN3, queries=4),
    "8-tokens": replace(_QWEN3, queries=8),
    "32-on-8": replace(_QWEN3, kv_heads=8),
    "dim-64": Decode((), 64, 8, 64),
    "dim-64-window-128": Decode((), 64, 8, 64, window=128),
    "dim-256": Decode((), 16, 8, 256),
    "dim-512": Decode((), 16, 2, 512),
}
BENCHMARKS = [
    *(_even("bf16", *size, _QWEN3) for size in ((1, 1024), (1, 32768), (16, 1024), (64, 1024), (64, 32768))),
    *(_even(name, *size, base) for name, base in _OTHERS.items() for size in ((1, 1024), (32, 4096))),
    *(_even("between", *size, _QWEN3) for size in ((1, 4100), (5, 3000), (16, 1030), (40, 1500), (100, 700))),
    BenchCase("decode/skewed/64-requests", Decode((1024,) * 32 + (65536,) + (1024,) * 31)),
    *(BenchCase(f"append/{tokens}-tokens", Append(tokens)) for tokens in (1, 64, 8192)),
]
SMALL_BENCHMARKS = [_even("bf16", 2, 1024, _QWEN3)]
