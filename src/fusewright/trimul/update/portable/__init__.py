"""The backend for any GPU, in plain Triton. Importing it needs Triton."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from fusewright.runtime import checks
from fusewright.runtime.plan import Plan
from fusewright.runtime.target import Target
from fusewright.trimul.update.call import BLOCK, Call, Shape, blocks
from fusewright.trimul.update.portable import forward, views
from fusewright.trimul.update.portable.chunked import ChunkedPasses
from fusewright.trimul.update.stages import Passes, Stages

MAX_RESIDUAL_BYTES = 1536  # of one pair, in a whole tile


@dataclass(frozen=True)
class Tiling:
    pairs: int
    channels: int  # of a result
    depth: int  # of a step of a GEMM
    warps: int
    stages: int
    held: bool = False  # whether the standardised tile stays on the chip


@dataclass(frozen=True)
class Config:
    project: Tiling
    finish: Tiling


def unsupported(call: Call, target: Target) -> None:
    checks.dtype("on the portable backend, pair", call.pair, checks.FLOAT_DTYPES)


def _for_mma_sync(shape: Shape) -> Config:
    """For 16-bit GEMMs in 99 KB of shared memory, which a held tile shares with a block of each matrix's rows."""
    dim, hidden = BLOCK * blocks(shape.dim), BLOCK * blocks(shape.hidden)
    project = finish = Tiling(64, 64, 64, 4, 3)
    if dim <= 384:
        project = Tiling(128 if dim <= 128 else 64, 32 if dim <= 256 else 16, 64, 4, 2, held=True)
    if max(dim, hidden) <= 128:
        finish = Tiling(64, 64, 64, 4, 2, held=True)
    elif max(dim, hidden) <= 256 and not shape.hidden_gate:
        finish = Tiling(64, 32 if dim + hidden <= 384 else 16, 64, 4, 2, held=True)
    elif shape.hidden_gate and hidden == 128 and dim % 128 == 0:  # all the gate at once, so the pair is read less
        finish = Tiling(64, 128, 32, 4, 3)
    return Config(project, finish)


def choose(call: Call, target: Target) -> Config:
    shape = Shape.of(call)
    if shape.inner_bytes == 4:
        project = finish = Tiling(32, 64, 16, 4, 2)
    elif target.vendor == "hip":
        project = finish = Tiling(64, 64, 32, 4, 2)
    elif target.vendor == "cuda" and 90 <= int(target.arch) < 120:  # Triton uses WGMMA or tcgen05 there
        project, finish = Tiling(128, 64, 64, 8, 2), Tiling(128, 64, 32, 8, 2)
    else:
        return _for_mma_sync(shape)
    # The last stage runs out of registers with all of a tile's hidden channels, or with a wide fp32 residual.
    wide_residual = shape.residual and shape.dim * shape.pair_bytes > MAX_RESIDUAL_BYTES
    if wide_residual or (shape.hidden_gate and shape.hidden > 2 * BLOCK):
        finish = replace(finish, pairs=finish.pairs // 2, warps=8)
    return Config(project, finish)


class PortableStages(Stages[Config]):
    def _launch(self, kernel: Any, tiling: Tiling, tile_rows: int, /, **arguments: Any) -> None:
        shape, pdl = self.shape, self.plan.target.has_pdl
        across = blocks(shape.length, tiling.pairs)
        self.plan.launch(
            kernel, (shape.batch * tile_rows * across,), packed=self.packed, pair=views.of_pair(self.pair), **arguments,
            rows=shape.rows, length=shape.length, padded_length=shape.planes[3], across=across, eps=self.call.eps,
            W=self.widths, PAIRS=tiling.pairs, CHANNELS=tiling.channels, DEPTH=tiling.depth, HELD=tiling.held,
            PDL=pdl, num_warps=tiling.warps, num_stages=tiling.stages, pdl=pdl,
        )  # fmt: skip

    def project(self, planes: Tensor, sides: range, out: Tensor | None = None) -> None:
        batch, _, padded_rows, _ = self.shape.planes
        self._launch(
            forward.trimul_project, self.config.project, padded_rows, mask=self.mask, planes=views.of_planes(planes),
            first_side=sides.start, batch=batch, padded_rows=padded_rows, SIDES=len(sides),
        )  # fmt: skip

    def finish(self, t: Tensor, out: Tensor) -> None:
        tensors = dict(t=views.of_planes(t), out=views.of_pair(out))
        self._launch(
            forward.trimul_finish, self.config.finish, self.shape.rows, **tensors, RESIDUAL=self.shape.residual
        )

    def passes(self) -> Passes:
        return ChunkedPasses(self)


def build(plan: Plan, call: Call, config: Config) -> None:
    PortableStages(plan, call, config).build()
