"""Norms and gates, in registers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def tanh(values):
    return gl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [values], gl.float32, True, 1)


@gluon.jit
def pinned(values):
    """Computes them here. The compiler would put that off until their use, and spill what they are made from."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [values], gl.float32, False, 1)


@gluon.jit
def standardise(blocks, eps, WIDTH: gl.constexpr):
    """Blocks of [pairs, channels], with zeros past `WIDTH`. Gives them in fp32, and 1 / deviation for each pair."""
    STEP: gl.constexpr = blocks[0].shape[1]
    total = gl.sum(blocks[0].to(gl.float32), 1)
    for part in gl.static_range(1, len(blocks)):
        total += gl.sum(blocks[part].to(gl.float32), 1)
    mean, squares = total * (1.0 / WIDTH), gl.zeros_like(total)
    centred, scaled = (), ()
    for part in gl.static_range(len(blocks)):
        values = blocks[part].to(gl.float32) - mean[:, None]
        if (part + 1) * STEP > WIDTH:
            channels = gl.arange(0, STEP, gl.SliceLayout(0, values.type.layout))
            values = gl.where((channels < WIDTH - part * STEP)[None, :], values, 0.0)
        squares += gl.sum(values * values, 1)
        centred += (values,)
    reciprocal = gl.rsqrt(squares * (1.0 / WIDTH) + eps)
    for part in gl.static_range(len(blocks)):
        scaled += (centred[part] * reciprocal[:, None],)
    return scaled, reciprocal
