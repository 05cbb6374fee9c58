"""Combines partial results, in a layout that keeps a row's splits within as few threads as it can."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fusewright.device import split_kv
from fusewright.mla.decode import common
from fusewright.mla.decode.entry import entry_point
from fusewright.mla.decode.nvidia.loads import scan_lanes


@gluon.constexpr_function
def _layout(strips, all_warps):
    vector, column_lanes = 8, 8  # 16 bytes a thread
    warps = min(all_warps, strips)
    lanes = min(32 // column_lanes, strips // warps)
    threads = [lanes, 32 // column_lanes // lanes, column_lanes]
    return gl.BlockedLayout([1, 1, vector], threads, [warps, all_warps // warps, 1], [2, 1, 0])


@gluon.jit
def _axes(BLOCK_SPLITS: gl.constexpr, SPEC: gl.constexpr):
    # A block holds a partition's whole share, so one round trip to memory will do.
    STRIPS: gl.constexpr = 8 * SPEC.block_m // BLOCK_SPLITS
    layout: gl.constexpr = _layout(STRIPS, gl.num_warps())
    return (
        gl.arange(0, STRIPS, gl.SliceLayout(1, gl.SliceLayout(2, layout)))[:, None],
        gl.arange(0, BLOCK_SPLITS, gl.SliceLayout(0, gl.SliceLayout(2, layout)))[None, :],
        gl.arange(0, split_kv.STRIP, gl.SliceLayout(0, gl.SliceLayout(1, layout)))[None, :][:, None, :],
    )


@gluon.jit
def mla_combine(call, SPEC: gl.constexpr):
    split_kv.combine(call, scan_lanes(), _axes, common.value_scale, SPEC)


entry = entry_point(gluon.jit)
