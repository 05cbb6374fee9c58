"""Norms and gates, in registers. A tile is a sequence of blocks [pairs, channels], with zeros past its width."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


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
def start_moments(block, WIDTH: gl.constexpr):
    """Moments are taken about the first block's mean, which is near enough to the whole one for a single pass."""
    COUNT: gl.constexpr = min(WIDTH, block.shape[1])
    origin = gl.sum(block.to(gl.float32), 1) * (1.0 / COUNT)
    values = _within(block.to(gl.float32) - origin[:, None], WIDTH)
    return origin, gl.zeros_like(origin), gl.sum(values * values, 1)


@gluon.jit
def add_moments(moments, block, LEFT: gl.constexpr):
    """`LEFT` counts the channels from this block's first to the tile's last."""
    origin, total, squares = moments
    values = _within(block.to(gl.float32) - origin[:, None], LEFT)
    return origin, total + gl.sum(values, 1), squares + gl.sum(values * values, 1)


@gluon.jit
def statistics_of(moments, eps, WIDTH: gl.constexpr):
    """The origin, the mean's offset from it in deviations, and 1 / deviation."""
    origin, total, squares = moments
    offset = total * (1.0 / WIDTH)
    reciprocal = gl.rsqrt(squares * (1.0 / WIDTH) - offset * offset + eps)
    return origin, offset * reciprocal, reciprocal


@gluon.jit
def standardise(block, statistics, LEFT: gl.constexpr):
    origin, offset, reciprocal = statistics
    return _within((block.to(gl.float32) - origin[:, None]) * reciprocal[:, None] - offset[:, None], LEFT)
