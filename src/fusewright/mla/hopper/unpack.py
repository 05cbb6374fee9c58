"""Widens packed rows to 16 bits in registers, exactly.

No value moves between threads, so columns come out in an order of each format's own. A product does not care, as
long as the queries are given the same order and the output is given back the true one.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.constexpr_function
def operand_layout(product):
    return gl.DotOperandLayout(0, product, 2)


@gluon.jit
def query_order(q, FORMAT: gl.constexpr):
    """Puts the columns of q [rows, columns] in the order of the keys below."""
    ROWS: gl.constexpr = q.shape[0]
    COLUMNS: gl.constexpr = q.shape[1]
    if FORMAT == "mxfp4":  # (quarter, word, half, nibble) becomes (nibble, word, quarter, half)
        q = q.reshape([ROWS, 4, COLUMNS // 32, 2, 4]).permute((0, 4, 2, 1, 3)).reshape([ROWS, COLUMNS])
    elif FORMAT != "native":
        q = q.reshape([ROWS, COLUMNS // 4, 2, 2]).permute((0, 2, 1, 3)).reshape([ROWS, COLUMNS])
    return q


@gluon.jit
def true_order(out, FORMAT: gl.constexpr):
    """Undoes the order of the values below, in out [rows, 128]."""
    ROWS: gl.constexpr = out.shape[0]
    if FORMAT == "mxfp4":
        out = out.reshape([ROWS, 2, 4, 2, 4, 2]).permute((0, 2, 1, 3, 5, 4)).reshape([ROWS, 128])
    elif FORMAT != "native":
        out = out.reshape([ROWS, 2, 64]).permute((0, 2, 1)).reshape([ROWS, 128])
    return out


@gluon.jit
def fp8_keys(pairs):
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
def fp8_values(pairs):
    """Its transpose as the operand [columns, tokens], even columns first: the hardware transposes 16 bits only."""
    asm: gl.constexpr = """{
        .reg .b32 sorted; .reg .b16 even, odd;
        prmt.b32 sorted, $2, $2, 0x3120;
        mov.b32 {even, odd}, sorted;
        cvt.rn.f16x2.e4m3x2 $0, even;
        cvt.rn.f16x2.e4m3x2 $1, odd;
    }"""
    even, odd = gl.inline_asm_elementwise(asm, "=r,=r,r", [pairs], (gl.float16, gl.float16), True, 2)
    values = gl.join(even, odd).permute((2, 0, 1)).reshape([2 * pairs.shape[0], pairs.shape[1]])
    return gl.convert_layout(values, pairs.type.layout, assert_trivial=True)


@gluon.constexpr_function
def _quarter_layout(elements):
    """[token, quarter, element]: a thread has the tokens it has in a product, and one whole quarter of each."""
    registers = [[0, 0, 1 << bit] for bit in range(elements.bit_length() - 1)] + [[8, 0, 0]]
    lanes = [[0, 1, 0], [0, 2, 0], [1, 0, 0], [2, 0, 0], [4, 0, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0, 0], [32, 0, 0]], [], [64, 4, elements])


@gluon.jit
def load_mxfp4(tile, scales):
    """An int16 tile of e2m1, and the scale of each element."""
    QUARTER: gl.constexpr = tile.shape[1] // 4
    scales = scales.load(gl.SliceLayout(2, _quarter_layout(QUARTER)))
    scales = scales[:, :, None].broadcast_to([64, 4, QUARTER]).reshape(tile.shape)
    return tile.load(scales.type.layout), scales


@gluon.jit
def expand_mxfp4(codes, scales):
    """As bf16 [token, quarter, word, half, nibble], which is the true order."""
    # One product copies a nibble to the sign and to the lowest exponent bits of a bf16, where it means
    # 2^-126 of its value. Multiplying that back before the scale keeps every e8m0 scale in range.
    asm: gl.constexpr = """{
        .reg .b32 upper, x0, x1, x2, x3, back;
        mov.b32 back, 0x7e807e80;
        shr.u32 upper, $4, 8;
        and.b32 x0, $4, 0x000f000f;     and.b32 x1, $4, 0x00f000f0;
        and.b32 x2, upper, 0x000f000f;  and.b32 x3, upper, 0x00f000f0;
        mul.lo.u32 x0, x0, 0x1040;      mul.lo.u32 x1, x1, 0x104;
        mul.lo.u32 x2, x2, 0x1040;      mul.lo.u32 x3, x3, 0x104;
        and.b32 x0, x0, 0x81c081c0;     and.b32 x1, x1, 0x81c081c0;
        and.b32 x2, x2, 0x81c081c0;     and.b32 x3, x3, 0x81c081c0;
        mul.bf16x2 x0, x0, back;        mul.bf16x2 x1, x1, back;
        mul.bf16x2 x2, x2, back;        mul.bf16x2 x3, x3, back;
        mul.bf16x2 x0, x0, $5;          mul.bf16x2 x1, x1, $5;
        mul.bf16x2 x2, x2, $5;          mul.bf16x2 x3, x3, $5;
        mov.b32 $0, x0; mov.b32 $1, x1; mov.b32 $2, x2; mov.b32 $3, x3;
    }"""
    x0, x1, x2, x3 = gl.inline_asm_elementwise(
        asm, "=r,=r,=r,=r,r,r", [codes, scales], (gl.bfloat16, gl.bfloat16, gl.bfloat16, gl.bfloat16), True, 2
    )
    return gl.join(gl.join(x0, x2), gl.join(x1, x3)).reshape([64, 4, codes.shape[1] // 8, 2, 4])


@gluon.jit
def mxfp4_keys(expanded, PRODUCT: gl.constexpr):
    keys = expanded.permute((0, 4, 2, 1, 3)).reshape([64, 32 * expanded.shape[2]])
    return gl.convert_layout(keys, operand_layout(PRODUCT), assert_trivial=True)


@gluon.jit
def mxfp4_values(expanded):
    """[tokens, 128], in an order that threads store 16 bytes at a time without bank conflicts."""
    return expanded.reshape([64, 4, 2, 2, 2, 4]).permute((0, 2, 1, 3, 5, 4)).reshape([64, 128])
