"""Checks of `attention.decode`. All that no query may see holds NaN, and unused table entries are far out of range."""

import itertools
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fusewright import attention
from fusewright.formats import fp8
from fusewright.harness.accuracy import PRODUCT, SINGLE_PRECISION, Expected, absolute_error
from fusewright.harness.cases import CheckCase, Trial
from fusewright.harness.drawing import Dice, draw
from fusewright.harness.inputs import Inputs
from fusewright.harness.layouts import laid_out
from fusewright.runtime.sizes import ceil_div
from fusewright.runtime.target import Target

FP8 = torch.float8_e4m3fn


def exact(
    q: Tensor, keys: Tensor, values: Tensor, sm_scale: float, *, window: int | None = None, causal: bool = True,
    soft_cap: float | None = None, sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """One request in fp64: q [Sq, H, D] and its own keys and values [length, KV heads, D] give out and LSE [H, Sq]."""
    (queries, heads, _), (length, kv_heads, _) = q.shape, keys.shape
    scores = torch.einsum("qhgd,khd->hgqk", q.double().unflatten(1, (kv_heads, -1)), keys.double()) * sm_scale
    scores = scores if soft_cap is None else soft_cap * (scores / soft_cap).tanh()
    seen = scores.new_ones(queries, length, dtype=torch.bool)
    seen = seen.tril(length - queries) if causal else seen
    seen = seen if window is None else seen.triu(length - queries - window + 1)
    sinks = q.new_full((heads,), -torch.inf) if sinks is None else sinks
    column = sinks.double().view(kv_heads, -1, 1, 1).expand(-1, -1, queries, 1)
    scores = torch.cat([scores.masked_fill(~seen, -torch.inf), column], -1)
    out = torch.einsum("hgqk,khd->qhgd", scores.softmax(-1)[..., :-1].nan_to_num(0), values.double())
    return out.flatten(1, 2), scores.logsumexp(-1).flatten(0, 1)


@dataclass(frozen=True)
class Decode:
    lengths: tuple[int, ...] = (600, 0, 1, 65)
    queries: int = 1
    heads: int = 6
    kv_heads: int = 2
    dim: int = 64
    page_size: int | None = 16  # None for a dense cache
    dtype: torch.dtype = torch.bfloat16
    is_fp8: bool = False
    window: int | None = None
    ring: bool = False
    sinks: bool = False
    soft_cap: float | None = None
    causal: bool = True
    layout: str = "contiguous"
    given_out: bool = False
    q_size: float = 1.0  # `sm_scale` undoes it

    def case(self, name: str) -> CheckCase:
        return CheckCase(name, "attention.decode", self, tuned=self.layout not in ("shifted", "spread"))

    def _stored(self, inputs: Inputs, tokens: list[Tensor]) -> tuple[Tensor, Tensor | None]:
        """The keys and values [2, pages, page_size, KV heads, D], and the page table."""
        reach = max(self.lengths) if self.window is None else self.window + self.queries - 1
        capacity = (reach if self.ring else max(self.lengths)) + 3 * (not self.ring)
        page_size = self.page_size or capacity
        columns = ceil_div(capacity, page_size)
        order = inputs.permutation(len(tokens) * columns + 1)[1:] if self.page_size else torch.arange(len(tokens))
        order = order.to(inputs.device).view(len(tokens), columns)
        table = torch.full_like(order, 2**30, dtype=torch.int32)
        cache = tokens[0].new_full((2, order.numel() + 1, page_size, self.kv_heads, self.dim), torch.nan)
        for request, length in enumerate(self.lengths):
            visible = torch.arange(max(0, length - reach), length, device=inputs.device)
            places = visible % (columns * page_size)
            pages = order[request, places // page_size]
            cache[:, pages, places % page_size] = tokens[request][:, visible]
            table[request, places // page_size] = pages.int()
        return cache.to(FP8 if self.is_fp8 else self.dtype), table if self.page_size else None

    def __call__(self, inputs: Inputs) -> Trial:
        shape = len(self.lengths), self.queries, self.heads, self.dim
        q = laid_out(inputs.with_outliers(*shape, dtype=self.dtype, std=2 * self.q_size), self.layout)
        tokens = [
            inputs.normal(2, length, self.kv_heads, self.dim, dtype=self.dtype).float() for length in self.lengths
        ]
        scales, named = torch.ones(2, self.kv_heads, device=inputs.device), {}
        if self.is_fp8:
            scales = (inputs.integers(8, 2, self.kv_heads) + 4) / 512
            scales[1] = scales[1, 0].clone()
            named = dict(k_scale=scales[0], v_scale=scales[1, 0])
            tokens = [fp8.encode(each, scales[:, None, :, None]).float() for each in tokens]
        cache, table = self._stored(inputs, tokens)
        k_cache, v_cache = (laid_out(each, self.layout) for each in cache)
        lengths = torch.tensor(self.lengths, dtype=torch.int32, device=inputs.device)
        sinks = inputs.normal(self.heads, std=5) if self.sinks else None
        sm_scale = self.dim**-0.5 / self.q_size

        def call() -> dict[str, Tensor]:
            given = laid_out(torch.full_like(q, torch.nan), self.layout) if self.given_out else None
            out, lse = attention.decode(
                q, k_cache, v_cache, lengths, page_table=table, sm_scale=sm_scale, window=self.window, sinks=sinks,
                soft_cap=self.soft_cap, return_lse=True, ring=self.ring, causal=self.causal, out=given, **named,
            )  # fmt: skip
            return {"out": out if given is None else given, "lse": lse}

        def expect() -> dict[str, Expected]:
            results = []
            for own, stored in zip(q, tokens, strict=True):
                keys, values = stored.double() * scales[:, None, :, None]
                results.append(
                    exact(own, keys, values, sm_scale, window=self.window, causal=self.causal, soft_cap=self.soft_cap,
                          sinks=sinks)
                )  # fmt: skip
            out, lse = map(torch.stack, zip(*results, strict=True))
            limit = SINGLE_PRECISION if self.dtype == torch.float32 else PRODUCT
            return {"out": Expected(out, self.dtype, limit), "lse": Expected(lse, torch.float32, 1e-3, absolute_error)}

        return Trial(call, expect)


CASES = {
    "paged": Decode(),
    "dense": Decode((330,), heads=16, dim=128, page_size=None, layout="transposed"),
    "short": Decode((40, 7, 0), dim=80, page_size=None, dtype=torch.float16, given_out=True),
    "speculative": Decode((600, 2, 65), queries=3, page_size=3, window=550, sinks=True, layout="padded"),
    "many-rows": Decode((260, 9), queries=8, heads=10, kv_heads=1, dim=32, page_size=1, causal=False),
    "ring": Decode((700, 30, 251), queries=2, page_size=None, window=250, ring=True, soft_cap=5.0),
    "paged-ring": Decode((100, 0, 33), page_size=8, window=32, ring=True, sinks=True),
    "fp8": Decode((300, 5), heads=16, dim=128, is_fp8=True, q_size=2.0**20),
    "512": Decode((70, 17), heads=4, kv_heads=1, dim=512, page_size=64),
    "fp32-spread": Decode((280, 3), dim=20, dtype=torch.float32, layout="spread", given_out=True),
}
CHECKS = [each.case(f"decode/{name}") for name, each in CASES.items()]


def configs(target: Target) -> list[CheckCase]:
    """Each tile with each kind of cache, and each way to share out a batch."""
    named = {}
    for dim, queries, is_fp8 in itertools.product((64, 128, 256, 512), (1, 2, 4, 8), (False, True)):
        name = f"dim{dim}-{8 * queries}rows-{'fp8' if is_fp8 else 'bf16'}"
        named[name] = Decode((700, 0, 130), queries, 16, 2, dim, is_fp8=is_fp8)
    for requests in 1, 8, 32, 128, 1024, 1025:
        lengths = (1500, *(index * 7 % 50 for index in range(1, requests)))
        named[f"{requests}-requests"] = Decode(lengths, heads=2, kv_heads=1, dim=16, page_size=4)
    return [each.case(f"config/decode/{name}") for name, each in named.items()]


_POOL = [
    *(CASES[name] for name in ("paged", "dense", "speculative", "ring", "paged-ring", "fp8")),
    Decode(heads=4, kv_heads=4, dim=96, page_size=48, dtype=torch.float16, is_fp8=True),
    Decode(queries=2, heads=4, dim=256, page_size=64, soft_cap=50.0, window=1),
]


def _draw(dice: Dice, name: str) -> CheckCase:
    base = dice.choice(_POOL)
    lengths = tuple(dice.size(0, 3000) for _ in range(dice.size(1, 24)))
    queries, window = base.queries > 1 and dice.randint(2, 8), base.window and dice.size(1, 1000)
    drawn = replace(base, lengths=lengths, queries=queries or 1, window=window, layout=dice.layout())
    return replace(drawn, causal=dice.chance(0.8), given_out=dice.chance(0.3)).case(f"{name}/decode")


def drawn(target: Target, seed: int) -> list[CheckCase]:
    return draw(_draw, 60, target, seed)
