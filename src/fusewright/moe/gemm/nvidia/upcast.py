"""Turns a warp's packed tile into 16-bit operands in its registers, moving nothing between threads.

One logic instruction puts two codes into the significands of two numbers, which then hold code + offset exactly.
Here a pair is two such codes, as in `layout`. All arithmetic on pairs is FMA, which alone takes bf16 before sm_90.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.constexpr_function
def _significand(dtype):
    return 7 if dtype.is_bf16() else 10


@gluon.constexpr_function
def _place(bits, lower, dtype):
    """Where two codes fit a significand, one shift serves two pairs, and the lower row's stays above the other.

    The narrowest codes lie near the top, since an offset far above them would cost the sums their precision.
    """
    lowest = _significand(dtype) - 7 if bits <= 2 else 0
    return lowest + (bits * lower if 2 * bits <= _significand(dtype) else 0)


@gluon.constexpr_function
def code_offset(bits, lower, dtype):
    return -128.0 if bits > _significand(dtype) else float(1 << _significand(dtype) - _place(bits, lower, dtype))


@gluon.constexpr_function
def _twice(half):
    """As an int32 with `half` in both its halves."""
    return half * 0x10001 - (half >> 15 << 32)


@gluon.constexpr_function
def _run(first, count):
    """A mask of `count` bits in each half. Those below bit 0 are dropped."""
    return _twice((1 << first + count) - (1 << max(first, 0)))


@gluon.constexpr_function
def _power(exponent, dtype):
    return _twice(exponent + (127 if dtype.is_bf16() else 15) << _significand(dtype))


@gluon.constexpr_function
def ones(dtype):
    """A pair of them, as an int32."""
    return _power(0, dtype)


@gluon.constexpr_function
def paired(template, dtype):
    """PTX with the type of a pair of `dtype` for each #."""
    return template.replace("#", "bf16x2" if dtype.is_bf16() else "f16x2")


@gluon.jit
def _moved(word, SOURCE: gl.constexpr, TARGET: gl.constexpr):
    if SOURCE >= TARGET:
        return word >> (SOURCE - TARGET)
    else:
        return word << (TARGET - SOURCE)


@gluon.jit
def _apply(ASM: gl.constexpr, first, second, third):
    return gl.inline_asm_elementwise(ASM, "=r,r,r,r", [first, second, third], gl.int32, True, 1)


@gluon.jit
def _field(words, PAIR: gl.constexpr, PLACE: gl.constexpr):
    """A word with the pair's codes at bit PLACE of its halves, among other bits."""
    BITS: gl.constexpr = len(words)
    WHOLE: gl.constexpr = 16 // BITS
    SPARE: gl.constexpr = 16 % BITS
    if PAIR < BITS * WHOLE:
        return _moved(words[PAIR // WHOLE], PAIR % WHOLE * BITS, PLACE)
    else:
        START: gl.constexpr = (PAIR - BITS * WHOLE) * BITS  # in the stream of the words' spare bits
        field = 0
        for word in gl.static_range(START // SPARE, (START + BITS - 1) // SPARE + 1):
            moved = _moved(words[word], 16 - SPARE, PLACE + word * SPARE - START)
            field |= moved & _run(PLACE + word * SPARE - START, SPARE)
        return field


@gluon.jit
def _affine_pair(words, PAIR: gl.constexpr, DTYPE: gl.constexpr):
    BITS: gl.constexpr = len(words)
    PLACE: gl.constexpr = _place(BITS, PAIR % 2, DTYPE)
    BASE: gl.constexpr = _power(_significand(DTYPE) - PLACE, DTYPE)
    MASK: gl.constexpr = _run(PLACE, min(BITS, _significand(DTYPE)))
    field = _field(words, PAIR, PLACE)
    pair = _apply("lop3.b32 $0, $1, $2, $3, 0xEA;", field, MASK, BASE)  # field & MASK | BASE
    if BITS > _significand(DTYPE):  # bf16 lacks room for the eighth bit, so that decides between taking 128 and 256 off
        taken = _apply("lop3.b32 $0, $1, $2, $3, 0xAE;", field, _run(7, 1), BASE)  # ~field & bit 7 | BASE
        pair = _apply("fma.rn.bf16x2 $0, $1, $2, $3;", taken, ones(DTYPE) | _run(15, 1), pair)
    return pair


@gluon.jit
def _mxfp4_pair(words, PAIR: gl.constexpr, DTYPE: gl.constexpr):
    """In the sign and the lowest exponent bits, a code means its value over the largest power of two but one."""
    if DTYPE.is_bf16():  # a product makes two copies of the code, and spares the busier unit that shifts
        PLACE: gl.constexpr = PAIR % 2 * 4
        code = _field(words, PAIR, PLACE) & _run(PLACE, 4)
        copies = _apply("mul.lo.u32 $0, $1, $2;", code, (1 << 6 | 1 << 12) >> PLACE, 0)
        small = copies & (_run(6, 3) | _run(15, 1))
    else:  # here the copies would overlap
        small = _field(words, PAIR, 9) & _run(9, 3) | _field(words, PAIR, 12) & _run(15, 1)
    POWER: gl.constexpr = _power(126 if DTYPE.is_bf16() else 14, DTYPE)
    return _apply(paired("fma.rn.# $0, $1, $2, $3;", DTYPE), small, POWER, _run(15, 1))  # adds -0


@gluon.jit
def mxfp4_scales(exponents):
    """As `decode_e8m0`, with less work for the unit that unpacks the codes. Infinity times 0 gives 255 its NaN."""
    scales = gl.maximum(exponents.to(gl.int32) << 23, 0x400000).to(gl.float32, bitcast=True)
    return gl.fma(scales, gl.zeros_like(scales), scales)


@gluon.jit
def upcast_pair(words, PAIR: gl.constexpr, MXFP4: gl.constexpr, DTYPE: gl.constexpr):
    return _mxfp4_pair(words, PAIR, DTYPE) if MXFP4 else _affine_pair(words, PAIR, DTYPE)


@gluon.jit
def upcast(words, PART: gl.constexpr, PARTS: gl.constexpr, MXFP4: gl.constexpr, DTYPE: gl.constexpr):
    """One of PARTS runs of a half's columns, as [warps, 16, 64 / PARTS]. Codes have their row's offset added."""
    COUNT: gl.constexpr = 16 // PARTS
    WARPS: gl.constexpr = words[0].shape[0]
    pairs = ()
    for index in gl.static_range(PART * COUNT, (PART + 1) * COUNT):
        pairs += (upcast_pair(words, index, MXFP4, DTYPE),)
    for _level in gl.static_range(4 if PARTS == 1 else 3):
        joined = ()
        for first in gl.static_range(len(pairs) // 2):
            joined += (gl.join(pairs[first], pairs[first + len(pairs) // 2]),)
        pairs = joined
    # The axis joined last lies in neighbouring registers, so each word is read as its two members.
    tile = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [gl.join(pairs[0], pairs[0])], gl.int16, True, 2)
    # (warp, quad, lane, octet, lower, member) becomes (warp, lower, quad, octet, lane, member).
    tile = tile.reshape([WARPS, 8, 4, COUNT // 2, 2, 2]).permute((0, 4, 1, 3, 2, 5))
    return tile.reshape([WARPS, 16, 4 * COUNT]).to(DTYPE, bitcast=True)


@gluon.jit
def _pick(stack, INDEX: gl.constexpr):
    """stack[:, :, INDEX], where each thread holds all of the last axis."""
    COUNT: gl.constexpr = stack.shape[2]
    if COUNT == 1:
        return stack.reshape(stack.shape[:2])
    else:
        halves = gl.split(stack.reshape([stack.shape[0], stack.shape[1], COUNT // 2, 2]))
        return _pick(halves[INDEX % 2], INDEX // 2)


@gluon.jit
def group_factors(factors, GROUP: gl.constexpr, BITS: gl.constexpr, DTYPE: gl.constexpr):
    """Each row's scale and bias in one group of the step, and the offset of its upcast codes: fp32 [warps, 16]."""
    WARPS: gl.constexpr = factors.shape[0]
    PARTS: gl.constexpr = 1 if factors.dtype.is_uint8() else 2
    stack = factors.reshape([WARPS, 8, factors.shape[1] // (16 * PARTS), 2, PARTS]).permute((0, 3, 1, 2, 4))
    stack = stack.reshape([WARPS, 16, factors.shape[1] // 16])
    if PARTS == 1:
        scale = mxfp4_scales(_pick(stack, GROUP))
        return scale, gl.zeros_like(scale), gl.zeros_like(scale)
    else:
        scale = _pick(stack, 2 * GROUP).to(gl.float32)
        bias = gl.convert_layout(_pick(stack, 2 * GROUP + 1).to(gl.float32), scale.type.layout, assert_trivial=True)
        rows = gl.arange(0, 16, gl.SliceLayout(0, scale.type.layout))[None, :]
        offset = gl.where(rows < 8, code_offset(BITS, 0, DTYPE), code_offset(BITS, 1, DTYPE))
        return scale, bias, offset.broadcast_to(scale.shape)


@gluon.jit
def _by_row(factor, codes):
    layout: gl.constexpr = gl.SliceLayout(1, codes.type.layout)
    return gl.convert_layout(factor.to(codes.dtype).reshape([codes.shape[0]]), layout, assert_trivial=True)[:, None]


@gluon.jit
def dequantize(
    words, factors, GROUP: gl.constexpr, PART: gl.constexpr, PARTS: gl.constexpr, OPERAND: gl.constexpr,
    DTYPE: gl.constexpr,
):  # fmt: skip
    """The weights of `upcast`'s run, which lies in one group: [16 × warps, 64 / PARTS], as an MMA's first operand."""
    MXFP4: gl.constexpr = factors.dtype.is_uint8()
    codes = upcast(words, PART, PARTS, MXFP4, DTYPE).reshape([16 * factors.shape[0], 64 // PARTS])
    codes = gl.convert_layout(codes, OPERAND, assert_trivial=True)
    scale, bias, offset = group_factors(factors, GROUP, len(words), DTYPE)
    # Codes count in units that make a scale as large as its weights, which keeps it in fp16's normal range.
    UNIT: gl.constexpr = 1.0 if MXFP4 or factors.dtype == DTYPE else 2.0 / (1 << len(words))
    if not MXFP4 and factors.dtype != DTYPE:
        # These factors get rounded. Counting from the code nearest zero keeps each error in proportion to its weight.
        inverse = gl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [scale], gl.float32, True, 1)
        origin = gl.minimum(gl.maximum(-bias * inverse, 0.0), (1 << len(words)) - 1.0)
        origin = origin + 8388608.0 - 8388608.0  # rounds it to a whole number
        bias, offset = gl.fma(origin, scale, bias), offset + origin
    asm: gl.constexpr = paired("{ .reg .b32 code; fma.rn.# code, $1, $2, $3; fma.rn.# $0, code, $4, $5; }", DTYPE)
    if UNIT != 1.0:  # LLVM would move a plain product of a bf16 scale into fp16, after its rounding
        scale = gl.fma(scale, gl.full_like(scale, 1 / UNIT), gl.zeros_like(scale))
    offset, scale = _by_row(offset * -UNIT, codes), _by_row(scale, codes)
    operands = [codes, gl.full_like(codes, UNIT), offset, scale, _by_row(bias, codes)]
    return gl.inline_asm_elementwise(asm, "=r,r,r,r,r,r", operands, codes.dtype, True, 2)


@gluon.jit
def dequantize_half(tile, HALF: gl.constexpr, GROUPS: gl.constexpr, OPERAND: gl.constexpr, DTYPE: gl.constexpr):
    """[64, 64]: one half of a step of four warps' tiles, from their words and factors."""
    words, factors = tile
    if GROUPS < 4:
        return dequantize(words[HALF], factors, HALF * GROUPS // 2, 0, 1, OPERAND, DTYPE)
    else:
        left = dequantize(words[HALF], factors, 2 * HALF, 0, 2, OPERAND, DTYPE)
        right = dequantize(words[HALF], factors, 2 * HALF + 1, 1, 2, OPERAND, DTYPE)
        return gl.join(left, right).permute((0, 2, 1)).reshape([64, 64])
