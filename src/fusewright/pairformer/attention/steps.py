"""The steps of a plan that all backends share. Importing this needs Triton."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewright.pairformer.attention import packing, statistics, tiles
from fusewright.pairformer.attention.call import Call, Gradients, as_given, width_of
from fusewright.runtime.plan import Plan
from fusewright.runtime.sizes import ceil_div

MAX_WAVES = 8  # of the programs that sum the bias's gradient, if it is split. This bounds the partial sums' memory
START_UP_ROWS = 16  # what such a program's start and end cost, counted in rows


class Widths(NamedTuple):
    dim: int
    width: int


def _sum_splits(d_bias: Tensor, parts: Tensor) -> None:
    d_bias.copy_(parts.sum(1, keepdim=True))


class Steps:
    """Making one copies the tensors that the kernels cannot address, and packs the mask."""

    def __init__(self, plan: Plan, call: Call) -> None:
        self.plan, self.call, self.mask = plan, call, packing.pack_mask(plan, call)
        self.q, self.k, self.v = (tiles.addressable(plan, t) for t in (call.q, call.k, call.v))
        self.widths = Widths(call.q.shape[4], width_of(call))
        batch, rows, heads, queries, _ = call.q.shape
        fits_l2 = 3 * call.bias.numel() * packing.packed_dtype(call.bias).itemsize <= batch * plan.target.l2_bytes
        self.sizes = tiles.Sizes(rows, heads, queries, call.k.shape[3], heads if fits_l2 else 1)

    def result(self, number: int) -> tiles.Strided:
        return tiles.strided(as_given(self.plan.outputs[number], self.call.by_columns))

    def count(self, rows: int, blocks: int) -> int:
        """Of the tiles, where each has that many rows."""
        return self.call.q.shape[0] * self.sizes.heads * ceil_div(self.sizes.rows, rows) * blocks


class BackwardSteps(Steps):
    """Making one also computes the statistics."""

    def __init__(self, plan: Plan, call: Gradients) -> None:
        super().__init__(plan, call)
        out, self.d_out = (tiles.addressable(plan, as_given(t, call.by_columns)) for t in (call.out, call.d_out))
        blocks = ceil_div(self.sizes.queries, statistics.PADDING.value)
        shape = (self.count(1, blocks) * statistics.PADDING.value,)
        self.statistics = statistics.Statistics(plan.empty(shape, torch.float32), plan.empty(shape, torch.float32))
        plan.launch(
            statistics.triangle_attention_statistics, (self.count(1, blocks),), out=tiles.strided(out),
            lse=plan.contiguous(call.lse), d_out=tiles.strided(self.d_out), statistics=self.statistics,
            **self.sizes._asdict(), SPEC=self.widths,
        )  # fmt: skip

    def sum_bias_gradient(self, launch: Callable[..., Any], programs: int, at_once: int) -> None:
        """Splits the rows so that whole waves of `at_once` programs end soonest, and adds the splits in their order."""
        d_bias, rows = self.plan.outputs[3], self.sizes.rows
        splits = min(
            range(1, max(1, min(rows, MAX_WAVES * at_once // programs)) + 1),
            key=lambda count: ceil_div(programs * count, at_once) * (ceil_div(rows, count) + START_UP_ROWS),
        )
        parts = d_bias if splits == 1 else self.plan.empty((len(d_bias), splits, *d_bias.shape[2:]), torch.float32)
        launch((programs * splits,), d_bias=parts, splits=splits)
        if splits > 1:
            self.plan.torch(_sum_splits, d_bias, parts)

    def finish_empty_rows(self) -> None:
        if self.mask is not None:
            self.plan.launch(
                statistics.triangle_attention_empty_rows, (self.count(1, 1),), mask=self.mask,
                d_out=tiles.strided(self.d_out), dv=self.result(2), **self.sizes._asdict(), SPEC=self.widths,
            )  # fmt: skip
