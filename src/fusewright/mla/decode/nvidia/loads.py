"""Reads indices, cached rows and their scales from global memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fusewright.device import split_kv
from fusewright.device.versions import cp_async


@gluon.jit
def scan_lanes():
    """Each warp holds every lane, so that a scan needs no barrier."""
    return gl.arange(0, split_kv.SCAN, gl.BlockedLayout([split_kv.SCAN // 32], [32], [gl.num_warps()], [0]))


@gluon.jit
def page_lanes(SPEC: gl.constexpr):
    """For checking a segment's pages: each warp reads the same 32, or they divide a longer run of small ones."""
    return gl.arange(0, 32 if SPEC.page_size >= 16 else 1024, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))


@gluon.jit
def copy_rows(tile, rows, live, SPEC: gl.constexpr):
    # Two fp32 scales leave the rows of a 256-column "fp8_block" cache aligned to 8 bytes only.
    ALIGNMENT: gl.constexpr = 8 if SPEC.format == "fp8_block" and SPEC.latent == 256 else 16
    rows = gl.multiple_of(rows.to(gl.pointer_type(tile.dtype)), ALIGNMENT)
    elements = gl.arange(0, tile.shape[1], gl.SliceLayout(0, rows.type.layout.parent))
    cp_async(tile, rows[:, None] + elements[None, :], live[:, None])


@gluon.jit
def load_scales(call, rows, live, FIRST: gl.constexpr, BLOCKS: gl.constexpr, layout: gl.constexpr):
    """Byte by byte, since scales have no alignment. `gl.load` would spend twice the instructions, on zero-extension."""
    rows = gl.convert_layout(rows, gl.SliceLayout(1, layout), assert_trivial=True)[:, None]
    live = gl.convert_layout(live, gl.SliceLayout(1, layout), assert_trivial=True)[:, None]
    blocks = FIRST + gl.arange(0, BLOCKS, gl.SliceLayout(0, layout))[None, :]
    asm: gl.constexpr = "{ .reg .pred live; setp.ne.b32 live, $2, 0; mov.b32 $0, 127; @live ld.global.u8 $0, [$1]; }"
    operands = [rows + blocks.to(gl.int64) * call.strides.scale_column, live.to(gl.int32)]
    return gl.inline_asm_elementwise(asm, "=&r,l,r", operands, gl.uint32, False, 1)
