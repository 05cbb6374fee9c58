"""Expert layers, plain products and routing at serving sizes. A layer's case is named model/format/tokens."""

import copy
from dataclasses import dataclass
from functools import partial

import torch

from fusewright import moe
from fusewright.harness import accuracy
from fusewright.harness.cases import BenchCase, Ceiling, Contender, Peer, Workload, sampled
from fusewright.harness.families.moe import batches, marlin, peers
from fusewright.harness.families.moe.batches import Batch, Shape
from fusewright.harness.families.moe.checks import ROUTERS
from fusewright.harness.families.moe.trials import Router, routing_trial
from fusewright.harness.inputs import BulkInputs
from fusewright.moe.gemm import reference

SHAPES = {
    "qwen3-30b": Shape(128, 8, 2048, 768),
    "qwen3-next": Shape(512, 10, 2048, 512),
    "mixtral": Shape(8, 2, 4096, 14336),
    "deepseek-v2-lite": Shape(64, 6, 2048, 1408),
    "granite": Shape(32, 8, 1024, 512),
    "small": Shape(8, 2, 256, 128),
}
QWEN = "qwen3-30b", "qwen3-next"
TOKENS = 1, 16, 64, 512, 4096
SWEEP = 1, 2, 3, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096


@dataclass(frozen=True)
class Layer:
    shape: Shape
    tokens: int
    bits: int = 4
    group_size: int = 64
    skewed: bool = False
    humming_tokens: tuple[int, ...] = ()  # of all the cases that meet Humming on these weights, to compile at once
    against_dense: bool = False
    with_ceilings: bool = True

    def __call__(self, inputs: BulkInputs) -> Workload:
        shape, num_pairs = self.shape, self.tokens * self.shape.top_k
        ids = (batches.skewed_ids if self.skewed else batches.uniform_ids)(inputs, shape, self.tokens)
        x, weights = inputs.normal(self.tokens, shape.hidden), inputs.normal(*ids.shape, dtype=torch.float32).softmax(1)
        matrices = batches.latest(inputs, batches.random_layer, shape, self.bits, self.group_size)
        batch = Batch(inputs, shape, matrices, x, ids, weights)
        table_bytes = sum(matrix.nbytes for matrix in matrices)
        layers = batch.rotation(matrices, table_bytes, copy.deepcopy)
        rivals = [Peer("Humming", "humming", partial(peers.humming, batch, self.humming_tokens))]
        if (self.bits, self.group_size) == (4, 64):
            rivals.append(Peer("Marlin", "vllm", partial(marlin.with_zero_points, batch)))
            rivals.append(Peer("Marlin symmetric g128", "vllm", partial(marlin.symmetric, batch)))
        dense = [Peer("grouped_mm bf16", "torch", partial(peers.grouped_mm, batch))]
        ceilings: tuple[Ceiling, ...] = ("read", "matmul") if num_pairs > 16 * shape.experts else ("read",)
        return Workload(
            ours=batch.contender([partial(moe.experts, x, gate, up, down, ids, weights) for gate, up, down in layers]),
            nbytes=batch.bytes_read(table_bytes) + 2 * x.nbytes,
            flops=6 * num_pairs * shape.hidden * shape.inner,
            ceilings=ceilings if self.with_ceilings else (),
            peers=rivals * bool(self.humming_tokens) + dense * self.against_dense,
        )


@dataclass(frozen=True)
class Linear:
    tokens: int
    side: int = 8192

    def __call__(self, inputs: BulkInputs) -> Workload:
        x = inputs.normal(self.tokens, self.side)
        weight = batches.latest(inputs, batches.random_table, (self.side, self.side), 4, 64)

        def contender(function: partial, matrix: moe.PackedWeight | torch.Tensor) -> Contender:
            calls = [partial(function, copy.deepcopy(matrix)) for _ in range(inputs.copies(matrix.nbytes))]
            return sampled(
                calls, self.tokens, lambda sample: reference.linear(x[sample].double(), weight), accuracy.PRODUCT
            )

        def dense() -> Contender:
            return contender(partial(torch.matmul, x), weight.dequantize(torch.bfloat16).T)

        return Workload(
            ours=contender(partial(moe.linear, x), weight),
            nbytes=weight.nbytes + 2 * x.nbytes,
            flops=2 * self.tokens * self.side**2,
            ceilings=("read", "matmul") if self.tokens > 16 else ("read",),
            peers=[Peer("matmul bf16", "torch", dense)],
        )


@dataclass(frozen=True)
class Routing:
    """The logits are not rotated: in a model they have only just been written."""

    router: Router
    tokens: int

    def __call__(self, inputs: BulkInputs) -> Workload:
        router = self.router
        logits = inputs.normal(self.tokens, router.experts, dtype=router.dtype, std=2)
        bias = inputs.normal(router.experts, dtype=torch.float32, std=0.2) if router.biased else None
        call = partial(moe.route, logits, bias=bias, **router.rule._asdict())
        # Enough calls that the start of the graph is no part of a figure this small.
        ours = Contender([call] * (64 if inputs.device.type == "cuda" else 1), routing_trial(logits, bias, router.rule))
        return Workload(ours, nbytes=logits.nbytes + 8 * self.tokens * router.rule.top_k)


def _against_humming(
    model: str, counts: tuple[int, ...], bits: int = 4, group_size: int = 64, skewed: bool = False
) -> list[BenchCase]:
    label = "skewed" if skewed else f"{bits}-bit" + (f"-g{group_size}" if group_size != 64 else "")
    dense = (bits, group_size) == (4, 64)
    return [
        BenchCase(f"{model}/{label}/{tokens}", Layer(SHAPES[model], tokens, bits, group_size, skewed, counts, dense))
        for tokens in counts
    ]


def _qwen_cases(model: str) -> list[BenchCase]:
    """In an order that makes each set of weights once."""
    return [
        *_against_humming(model, TOKENS),
        *_against_humming(model, TOKENS[1:], skewed=True),
        *(BenchCase(f"{model}/sweep/{tokens}", Layer(SHAPES[model], tokens, against_dense=True)) for tokens in SWEEP),
        *(case for bits in (3, 2) for case in _against_humming(model, (16, 64), bits)),
        *(case for bits in (5, 6, 8) for case in _against_humming(model, (16,), bits)),
        *(case for group_size in (32, 128) for case in _against_humming(model, (16,), group_size=group_size)),
    ]


BENCHMARKS = [
    *(case for model in QWEN for case in _qwen_cases(model)),
    *(case for model in ("mixtral", "deepseek-v2-lite") for case in _against_humming(model, TOKENS)),
    *_against_humming("granite", TOKENS, skewed=True),
    *(BenchCase(f"linear/8192x8192/{tokens}", Linear(tokens)) for tokens in TOKENS),
    *(
        BenchCase(f"route/{name}/{tokens}", Routing(router, tokens))
        for name, router in ROUTERS.items()
        for tokens in (1, 16, 64)
    ),
    *(BenchCase(f"host/granite/{n}", Layer(SHAPES["granite"], n, with_ceilings=False), "host") for n in (1, 16)),
]
SMALL_BENCHMARKS = [
    *(BenchCase(f"small/4-bit/{tokens}", Layer(SHAPES["small"], tokens)) for tokens in (1, 16)),
    BenchCase("linear/512x512/1", Linear(1, 512)),
    BenchCase("route/qwen3/16", Routing(ROUTERS["qwen3"], 16)),
]
RATIOS = {
    f"skewed over uniform routing, {model} at {tokens} tokens": (f"{model}/skewed/{tokens}", f"{model}/4-bit/{tokens}")
    for model in QWEN
    for tokens in (512, 4096)
}
