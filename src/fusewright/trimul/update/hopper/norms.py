"""Norms and gates, in registers. A tile is a sequence of blocks [pairs, channels], with zeros past its width."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fusewright.device.hopper import upcast


@gluon.jit
def tanh(values):
    return gl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [values], gl.float32, True, 1)


@gluon.jit
def pinned(values):
    """Computes them here. The compiler would put that off until their use, and spill what they are made from."""
    if values.dtype == gl.float32:
        return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [values], gl.float32, False, 1)
    elif values.dtype == gl.int32:
        return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [values], gl.int32, False, 1)
    else:
        # The assembler sees through a move, but keeps a store in its place. No grid makes this one happen.
        asm: gl.constexpr = """{
            .reg .pred never; .reg .b32 height;
            mov.u32 height, %nctaid.y;
            setp.eq.u32 never, height, 2;
            @never st.shared.v4.b32 [height], {$0, $1, $2, $3};
        }"""
        return gl.inline_asm_elementwise(asm, "=r,=r,=r,=r,0,1,2,3", [values], values.dtype, False, 8)


@gluon.jit
def _within(values, LEFT: gl.constexpr):
    """Zeros all but the first `LEFT` channels."""
    STEP: gl.constexpr = values.shape[1]
    if LEFT < STEP:
        values = gl.where((gl.arange(0, STEP, gl.SliceLayout(0, values.type.layout)) < LEFT)[None, :], values, 0.0)
    return values


@gluon.jit
def measure(blocks, eps, WIDTH: gl.constexpr):
    """The mean of a tile that is all in registers, and 1 / deviation."""
    STEP: gl.constexpr = blocks[0].shape[1]
    total = gl.sum(upcast(blocks[0]), 1)
    for part in gl.static_range(1, len(blocks)):
        total += gl.sum(upcast(blocks[part]), 1)
    mean, squares = total * (1.0 / WIDTH), gl.zeros_like(total)
    for part in gl.static_range(len(blocks)):
        values = _within(upcast(blocks[part]) - mean[:, None], WIDTH - part * STEP)
        squares += gl.sum(values * values, 1)
    return mean, gl.rsqrt(squares * (1.0 / WIDTH) + eps)


@gluon.jit
def start_moments(block):
    """Of a tile that passes through. They are taken about its first block's mean, which is near the whole one."""
    origin = gl.sum(upcast(block), 1) * (1.0 / block.shape[1])
    values = upcast(block) - origin[:, None]
    return origin, gl.zeros_like(origin), pinned(gl.sum(values * values, 1))


@gluon.jit
def add_moments(moments, block, LEFT: gl.constexpr):
    """`LEFT` counts the channels from this block's first to the tile's last."""
    origin, total, squares = moments
    values = _within(upcast(block) - origin[:, None], LEFT)
    return origin, pinned(total + gl.sum(values, 1)), pinned(squares + gl.sum(values * values, 1))


@gluon.jit
def statistics_of(moments, eps, WIDTH: gl.constexpr):
    origin, total, squares = moments
    offset = total * (1.0 / WIDTH)
    return origin + offset, gl.rsqrt(squares * (1.0 / WIDTH) - offset * offset + eps)


@gluon.jit
def per_channel(vector, LAYOUT: gl.constexpr):
    """A block's part of a vector."""
    return gl.load(gl.multiple_of(vector, 16) + gl.arange(0, 64, gl.SliceLayout(0, LAYOUT)))[None, :]


@gluon.jit
def standardise(block, statistics, centres, LEFT: gl.constexpr):
    return _within((upcast(block) - statistics[0][:, None]) * statistics[1][:, None] - centres, LEFT)
