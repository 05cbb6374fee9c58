"""The update at the sizes of real proteins. Every call packs its weights anew."""

from dataclasses import dataclass, replace
from functools import partial

from fusewright.harness.accuracy import Expected
from fusewright.harness.cases import BenchCase, Contender, Trial, Workload
from fusewright.harness.families.trimul import checks, problems
from fusewright.harness.families.trimul.checks import BF16, FP32
from fusewright.harness.families.trimul.peers import peers
from fusewright.harness.families.trimul.problems import Layer, Problem
from fusewright.harness.inputs import BulkInputs


@dataclass(frozen=True)
class Update:
    length: int
    dim: int = 128
    hidden: int = 128
    batch: int = 1
    kind: str = "bf16"  # or "autocast", or "gpumode"
    direction: str = "outgoing"
    training: bool = False
    recompute: bool = False
    peers: tuple[str, ...] = ("cuEquivariance",)

    def problem(self, inputs: BulkInputs) -> Problem:
        shape, dtype = (self.batch, self.length, self.length, self.dim), BF16 if self.kind == "bf16" else FP32
        pair, mask = inputs.normal(*shape, dtype=dtype), (inputs.normal(*shape[:3]) > -1).to(dtype)
        if self.kind == "gpumode":
            return Problem(pair, problems.draw_task_weights(inputs, self.dim, self.hidden), mask, gating="hidden")
        weights = problems.draw_weights(inputs, self.dim, self.hidden, "output", False, dtype)
        d_out, autocast = inputs.normal(*shape) if self.training else None, BF16 if self.kind == "autocast" else None
        return Problem(pair, weights, mask, d_out, self.direction, recompute=self.recompute, autocast=autocast)

    def _expect(self, problem: Problem) -> dict[str, Expected]:
        return checks.task_expectation(problem) if self.kind == "gpumode" else problem.expect(FP32)

    def __call__(self, inputs: BulkInputs) -> Workload:
        problem = self.problem(inputs)
        others = range(inputs.copies(problem.pair.nbytes) - 1)
        copies = [problem, *(replace(problem, pair=problem.pair.clone()) for _ in others)]

        def enter(layer: Layer) -> Contender:
            calls = [partial(copy.run, layer) for copy in copies]
            return Contender(calls, Trial(calls[0], partial(self._expect, problem)))

        pairs, passes = self.batch * self.length**2, 3 if self.training else 1
        projections = self.dim * (5 * self.hidden + len(problem.weights.gate))
        return Workload(
            ours=enter(checks.as_task if self.kind == "gpumode" else problem.fused),
            nbytes=(1 + self.training) * pairs * self.dim * (problem.pair.itemsize + problem.dtype.itemsize),
            flops=2 * passes * pairs * (projections + self.hidden * self.length),
            peers=peers(self.peers, problem, enter),
        )


_TASK = (2, 256, 128), (1, 768, 128), (2, 256, 384), (1, 512, 128), (1, 1024, 128), (1, 768, 384), (1, 1024, 384)
_LENGTHS = 256, 384, 512, 700, 768, 1024, 2048
_TRAINING = Update(384, training=True, peers=("cuEquivariance", "compiled", "eager"))
_CASES = {
    **{f"gpumode/{b}x{n}x{dim}": Update(n, dim, batch=b, kind="gpumode", peers=("eager",)) for b, n, dim in _TASK},
    **{f"{kind}/{length}": Update(length, kind=kind) for kind in ("bf16", "autocast") for length in _LENGTHS},
    **{f"training/{length}": replace(_TRAINING, length=length) for length in (384, 768)},
    **{f"recompute/{length}": replace(_TRAINING, length=length, recompute=True, peers=()) for length in (384, 768)},
    "widths/64+64": Update(768, 64, 64),
    "widths/256+256": Update(512, 256, 256),
    "widths/384+128": Update(512, 384, 128),
    "training-widths/256+256": replace(_TRAINING, dim=256, hidden=256),
    **{f"lengths/{length}": Update(length, peers=()) for length in (128, 701, 704)},
    "incoming/768": Update(768, direction="incoming"),
}
BENCHMARKS = [
    *(BenchCase(name, case) for name, case in _CASES.items()),
    BenchCase("host/forward", Update(32, peers=()), "host"),
]
SMALL_BENCHMARKS = [
    BenchCase("bf16/48", Update(48, peers=())),
    BenchCase("training/32", Update(32, training=True, peers=())),
]
RATIOS = {"N = 701 over N = 704": ("lengths/701", "lengths/704")}
