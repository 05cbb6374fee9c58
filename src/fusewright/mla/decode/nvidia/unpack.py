"""Upcasts FP8 and MXFP4 codes to 16 bits in registers, exactly. Codes are held as int16.

No value moves between threads, so the columns come out permuted. The queries are permuted to match, and the epilogue
puts the output's columns back in order.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def query_order(q, FORMAT: gl.constexpr):
    """Puts the columns of q [rows, columns] in the order of the keys below."""
    ROWS: gl.constexpr = q.shape[0]
    COLUMNS: gl.constexpr = q.shape[1]
    if FORMAT != "native":
        q = q.reshape([ROWS, COLUMNS // 4, 2, 2]).permute((0, 2, 1, 3)).reshape([ROWS, COLUMNS])
    return q


@gluon.jit
def true_order(out, FORMAT: gl.constexpr):
    """Undoes the order of the values below, in out [rows, 128]."""
    ROWS: gl.constexpr = out.shape[0]
    if FORMAT != "native":
        out = out.reshape([ROWS, 2, 64]).permute((0, 2, 1)).reshape([ROWS, 128])
    return out


@gluon.jit
def upcast_keys(pairs):
    """An int16 operand [tokens, columns / 2] of e4m3 as the fp16 operand [tokens, columns]."""
    asm: gl.constexpr = """{
        .reg .b16 low, high;
        mov.b32 {low, high}, $2;
        cvt.rn.f16x2.e4m3x2 $0, low;
        cvt.rn.f16x2.e4m3x2 $1, high;
    }"""
    low, high = gl.inline_asm_elementwise(asm, "=r,=r,r", [pairs], (gl.float16, gl.float16), True, 2)
    keys = gl.join(low, high).permute((0, 2, 1)).reshape([pairs.shape[0], 2 * pairs.shape[1]])
    return gl.convert_layout(keys, pairs.type.layout, assert_trivial=True)


@gluon.jit
def convert_e4m3(pairs):
    """The low and the high bytes as fp16, from sm_89 on."""
    asm: gl.constexpr = """{
        .reg .b32 sorted; .reg .b16 even, odd;
        prmt.b32 sorted, $2, $2, 0x3120;
        mov.b32 {even, odd}, sorted;
        cvt.rn.f16x2.e4m3x2 $0, even;
        cvt.rn.f16x2.e4m3x2 $1, odd;
    }"""
    return gl.inline_asm_elementwise(asm, "=r,=r,r", [pairs], (gl.float16, gl.float16), True, 2)


@gluon.jit
def upcast_values(pairs):
    """The transpose as the operand [columns, tokens], even columns first: the hardware transposes 16 bits only."""
    even, odd = convert_e4m3(pairs)
    values = gl.join(even, odd).permute((2, 0, 1)).reshape([2 * pairs.shape[0], pairs.shape[1]])
    return gl.convert_layout(values, pairs.type.layout, assert_trivial=True)


@gluon.constexpr_function
def _spread_code(byte):
    """Moves the signs of a byte's two codes six places further from their magnitudes, for both at once."""
    shifts = ["shl.b32 signs, $2, 8; shl.b32 sizes, $2, 2;", "mov.b32 signs, $2; shr.u32 sizes, $2, 6;"][byte]
    return f"""{{
        .reg .b32 signs, sizes, both;
        {shifts}
        lop3.b32 both, signs, sizes, 0x88008800, 0xe4;
        and.b32 $1, both, 0x81c081c0;
        shl.b32 both, both, 4;
        and.b32 $0, both, 0x81c081c0;
    }}"""


@gluon.jit
def spread_e2m1(codes, BYTE: gl.constexpr):
    """A byte's low and high code, moved to a bf16's sign and lowest exponent bits: 2^-126 of their values."""
    return gl.inline_asm_elementwise(_spread_code(BYTE), "=r,=r,r", [codes], (gl.bfloat16, gl.bfloat16), True, 2)


@gluon.jit
def powers_above(peaks, LEAST: gl.constexpr):
    """The exponent of a power of two above each peak, with that power's inverse."""
    exponent = gl.minimum(gl.maximum((peaks.to(gl.int32, bitcast=True) >> 23) - 126, LEAST), 126)
    return exponent, ((127 - exponent) << 23).to(gl.float32, bitcast=True)
