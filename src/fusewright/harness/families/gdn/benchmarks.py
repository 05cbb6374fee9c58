"""The gated delta net at the sizes of Qwen3-Next and Qwen3.5: 16 key heads, and dims of 128."""

import functools
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from fusewright.harness.accuracy import CHAIN, Expected
from fusewright.harness.cases import BenchCase, Contender, Peer, Trial, Workload
from fusewright.harness.families.gdn import peers, problems
from fusewright.harness.families.gdn.chunks import Chunk
from fusewright.harness.families.gdn.layers import Conv, Norm
from fusewright.harness.families.gdn.problems import Differentiable, Tensors
from fusewright.harness.families.gdn.steps import Recurrent, Step
from fusewright.harness.inputs import BulkInputs

KEY_HEADS = 16
CHUNK = 64  # for counting arithmetic
DOCUMENTS = 3000, 17, 1200, 640, 2, 2111, 300, 922  # 8,192 tokens
Function = Callable[..., Tensors]


def _copies(problem: Differentiable, inputs: BulkInputs, nbytes: int) -> list[Differentiable]:
    return [problem, *(problem.copy() for _ in range(inputs.copies(nbytes) - 1))]


def _entering(
    copies: list[Differentiable], sample: Callable[[Tensors], Tensors], expect: Callable[[], dict[str, Expected]]
) -> Callable[[Function], Contender]:
    """All contenders are judged on the same `sample` of their results."""
    expect = functools.cache(expect)

    def enter(function: Function) -> Contender:
        calls = [partial(copy.run, function) for copy in copies]
        return Contender(calls, Trial(lambda: sample(calls[0]()), expect))

    return enter


def _chunk(case: Chunk, inputs: BulkInputs) -> Workload:
    problem, cu_seqlens = case.problem(inputs), problems.boundaries(inputs, case.lengths)
    group, tokens = case.heads // case.key_heads, case.batch * case.total

    def last_key_head(tensors: Tensors) -> Tensors:
        """Heads are independent, so one key head with its value heads stands for all."""
        dims = {name: 1 if "state" in name else 2 if t.dim() > 1 else 0 for name, t in tensors.items()}
        return {name: t.chunk(case.key_heads, dims[name])[-1] for name, t in tensors.items()}

    def expect() -> dict[str, Expected]:
        return case.expect(Differentiable(last_key_head(problem.tensors), last_key_head(problem.incoming)), cu_seqlens)

    read, written = sum(t.nbytes for t in problem.tensors.values()), problem.tensors["v"].nbytes
    nbytes = 3 * read + 2 * written if case.training else read + written
    per_head = 6 * case.key_dim * case.value_dim + 4 * CHUNK * case.value_dim + 4 * CHUNK * case.key_dim // group
    enter = _entering(_copies(problem, inputs, nbytes), last_key_head, expect)
    rivals = [Peer(*peers.FLA, lambda: enter(peers.fla_chunk(cu_seqlens)))]
    if case.key_dim == case.value_dim == 128 and not case.fused:
        rivals.append(Peer(*peers.FLASH_QLA, lambda: enter(peers.flash_qla_chunk(cu_seqlens))))
        if not case.training:
            rivals.append(Peer(*peers.FLASHINFER, lambda: enter(peers.flashinfer_chunk(problem.tensors))))
    flops = (3 if case.training else 1) * tokens * case.heads * per_head
    return Workload(enter(case.ours(cu_seqlens)), nbytes, flops, peers=rivals)


def _conv(case: Conv, inputs: BulkInputs) -> Workload:
    problem, cu_seqlens = case.problem(inputs), problems.boundaries(inputs, case.lengths)

    def last_channels(tensors: Tensors) -> Tensors:
        return {name: t[-256:] if "weight" in name else t[..., -256:] for name, t in tensors.items() if name != "state"}

    def expect() -> dict[str, Expected]:
        expected = case.expect(
            Differentiable(last_channels(problem.tensors), last_channels(problem.incoming)), cu_seqlens
        )
        return {name: replace(each, limit=CHAIN) for name, each in expected.items() if name != "state"}

    nbytes = (5 if case.training else 2) * problem.tensors["x"].nbytes
    enter = _entering(_copies(problem, inputs, nbytes), last_channels, expect)
    rival = Peer(*peers.FLA, lambda: enter(peers.fla_conv(cu_seqlens)))
    return Workload(enter(case.ours(cu_seqlens)), nbytes, ceilings=("copy",), peers=[rival])


def _norm(case: Norm, inputs: BulkInputs) -> Workload:
    problem = case.problem(inputs)
    nbytes = (8 if case.training else 3) * problem.tensors["x"].nbytes
    enter = _entering(_copies(problem, inputs, nbytes), dict, partial(case.expect, problem))
    rival = Peer(*peers.FLA, lambda: enter(peers.fla_norm()))
    return Workload(enter(case.ours), nbytes, ceilings=("copy",), peers=[rival])


def _decode(case: Recurrent, inputs: BulkInputs) -> Workload:
    """Each copy is a layer, with weights and states of its own."""
    first = case.problem(inputs)
    nbytes = sum(t.nbytes * (2 if "states" in name else 1) for name, t in first.items()) + first["v"].nbytes
    copies = [first, *(case.problem(inputs) for _ in range(inputs.copies(nbytes // 2) - 1))]

    def enter(bind: Callable[[dict[str, Any]], Callable[[], Tensor]]) -> Contender:
        calls, out = [bind(copy) for copy in copies], replace(case.expect(first)["out"], limit=CHAIN)
        return Contender(calls, Trial(lambda: {"out": calls[0]()}, lambda: {"out": out}))

    ours = Contender([partial(case.ours, copy) for copy in copies], case.trial(first))
    rival = Peer(*peers.FLA, partial(enter, peers.fla_step if isinstance(case, Step) else peers.fla_recurrent))
    return Workload(
        ours, nbytes, ceilings=("copy",), peers=[rival] if case.tokens == 1 or type(case) is Recurrent else []
    )


_SHAPES = {
    f"{heads}h-{batch}x{tokens}": Chunk(tokens, batch, key_heads=KEY_HEADS, heads=heads)
    for heads in (32, 64)
    for batch, tokens in ((1, 8192), (8, 2048), (1, 32768))
}
_LAYER = Chunk(8192, key_heads=KEY_HEADS, heads=32, fused=True)
_CHUNKS = {
    **{f"forward/{name}": case for name, case in _SHAPES.items()},
    **{f"forward-no-decay/{name}": replace(case, kind="no-decay") for name, case in _SHAPES.items()},
    **{f"training/{name}": replace(case, training=True) for name, case in _SHAPES.items()},
    "with-gates/forward": _LAYER,
    "with-gates/training-packed": replace(_LAYER, tokens=0, lengths=DOCUMENTS, training=True),
    "96x192/forward": Chunk(8192, key_heads=30, heads=30, key_dim=96, value_dim=192),
}
_DECODES = {
    **{f"step/{h}h-{b}": Step(b, 1, KEY_HEADS, h, slots="shuffled") for h in (32, 48, 64) for b in (1, 16, 128)},
    **{f"recurrent/32h-{b}": Recurrent(b, 1, KEY_HEADS, 32, slots="shuffled") for b in (1, 16, 128)},
    "4-tokens/step-16": Step(16, 4, KEY_HEADS, 32, slots="shuffled"),
    "4-tokens/recurrent-16": Recurrent(16, 4, KEY_HEADS, 32, slots="shuffled"),
}
_CONV, _NORM = Conv(8192, channels=(8192,), layout="contiguous"), Norm((8192, 32, 128), layout="contiguous")
BENCHMARKS = [
    *(BenchCase(name, partial(_chunk, case)) for name, case in _CHUNKS.items()),
    *(BenchCase(name, partial(_decode, case)) for name, case in _DECODES.items()),
    BenchCase("conv/forward", partial(_conv, _CONV)),
    BenchCase("conv/training", partial(_conv, replace(_CONV, training=True))),
    BenchCase("conv/training-packed", partial(_conv, replace(_CONV, tokens=0, lengths=DOCUMENTS, training=True))),
    BenchCase("gated_norm/forward", partial(_norm, _NORM)),
    BenchCase("gated_norm/training", partial(_norm, replace(_NORM, training=True))),
]
SMALL_BENCHMARKS = [
    BenchCase("forward/2h-1x128", partial(_chunk, Chunk(128))),
    BenchCase("training/2h-1x128", partial(_chunk, Chunk(128, training=True))),
    BenchCase("step/2h-1", partial(_decode, Step(1, slots="shuffled"))),
    BenchCase("conv/training", partial(_conv, Conv(64, channels=(512,), training=True, layout="contiguous"))),
    BenchCase("gated_norm/training", partial(_norm, Norm((64, 2, 128), training=True, layout="contiguous"))),
]
