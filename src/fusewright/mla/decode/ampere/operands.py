"""Makes the operands of mma.sync from stored rows and from queries, in registers.

A row is held as 16-bit words, of 1, 2 or 4 columns each. A thread has 8 neighbouring columns out of every 32, so that
it reads queries and writes outputs 16 bytes at a time. mma.sync wants them in pairs. No number moves between threads
for that: the columns are only renamed, in the keys and the queries alike, and `true_order` undoes it in the output.

    stored    (block of 32, lane, pair of words, word, column of a word)
    operand   (block of 32, pair of words, column of a word, lane, word)
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fusewright.device import split_kv
from fusewright.formats.device import decode_e4m3, decode_e4m3fnuz
from fusewright.mla.decode import common
from fusewright.mla.decode.ampere import layouts
from fusewright.mla.decode.nvidia import unpack

LATENT, ROPE = gl.constexpr(0), gl.constexpr(1)  # the parts of a row


@gluon.constexpr_function
def part_format(format, part):
    return "native" if part == ROPE.value and format == "fp8_block" else format


@gluon.constexpr_function
def packing(format):
    """The columns in a word."""
    return {"native": 1, "mxfp4": 4}.get(format, 2)


@gluon.constexpr_function
def gain(format, has_fp8):
    """What `unpacked` multiplies the stored numbers by."""
    return 144.0 if packing(format) == 2 and not has_fp8 else 1.0


@gluon.jit
def _times(left, right):
    """Before sm_90, bf16 pairs have only fma. Adding -0 changes nothing."""
    asm: gl.constexpr = "{ .reg .b32 zero; mov.b32 zero, 0x80008000; fma.rn.bf16x2 $0, $1, $2, zero; }"
    return gl.inline_asm_elementwise(asm, "=r,r,r", [left, right], gl.bfloat16, True, 2)


@gluon.jit
def _from_e2m1(words, scales, BYTE: gl.constexpr):
    """It takes two multiplications, since 2^126 times a scale may not fit bf16."""
    low, high = unpack.spread_e2m1(words, BYTE)
    back = gl.full_like(low, 2.0**126)
    return _times(_times(low, back), scales), _times(_times(high, back), scales)


@gluon.jit
def _from_e4m3(words):
    """The low and the high bytes as fp16, times 144, without a conversion instruction.

    A byte is sign-extended and moved to where fp16 has its fields, which gives 1/256 of its value. The NaN code would
    pass for 480. Times 144 that alone overflows, to infinity, and every other number stays exact.
    """
    asm: gl.constexpr = """{
        .reg .b32 low, high, factor;
        mov.b32 factor, 0x78807880;
        prmt.b32 low, $2, 0, 0xA280; shl.b32 low, low, 7; and.b32 low, low, 0xBF80BF80;
        prmt.b32 high, $2, 0, 0xB391; shl.b32 high, high, 7; and.b32 high, high, 0xBF80BF80;
        mul.f16x2 $0, low, factor;
        mul.f16x2 $1, high, factor;
    }"""
    return gl.inline_asm_elementwise(asm, "=r,=r,r", [words], (gl.float16, gl.float16), True, 2)


@gluon.jit
def _operand_order(stored, PACKING: gl.constexpr):
    ROWS: gl.constexpr = stored.shape[0]
    BLOCKS: gl.constexpr = stored.shape[1] // 32
    stored = stored.reshape([ROWS, BLOCKS, 4, 4 // PACKING, 2, PACKING])
    return stored.permute((0, 1, 3, 5, 2, 4)).reshape([ROWS, 32 * BLOCKS])


@gluon.jit
def unpacked(words, scales, FORMAT: gl.constexpr, HAS_FP8: gl.constexpr):
    """[tokens, words] as [tokens, columns], exactly, times `gain`. Only MXFP4's scales are applied here."""
    if FORMAT == "native":
        columns = words
    elif FORMAT == "mxfp4":
        first, second = _from_e2m1(words, scales, 0)
        third, fourth = _from_e2m1(words, scales, 1)
        columns = gl.join(gl.join(first, third), gl.join(second, fourth))
    elif HAS_FP8:
        columns = gl.join(*unpack.convert_e4m3(words))
    else:
        columns = gl.join(*_from_e4m3(words))
    return _operand_order(columns.reshape([words.shape[0], words.shape[1] * packing(FORMAT)]), packing(FORMAT))


@gluon.jit
def as_values(keys, SPEC: gl.constexpr):
    """The same numbers, with tokens in pairs: each warp transposes its 8 × 8 matrices. That beats unpacking twice."""
    LAYOUT: gl.constexpr = layouts.keys(SPEC.block_n, SPEC.latent, 2, SPEC.column_groups, SPEC.block_m, gl.num_warps())
    keys = gl.convert_layout(keys, LAYOUT, assert_trivial=True)  # whose neighbouring columns share a register
    matrices = keys.reshape([SPEC.block_n // 8, 8, SPEC.latent // 8, 8]).permute((0, 2, 1, 3))
    asm: gl.constexpr = "movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;"
    matrices = gl.inline_asm_elementwise(asm, "=r,r", [matrices], keys.dtype, True, 2)
    return matrices.permute((0, 3, 1, 2)).reshape([SPEC.block_n, SPEC.latent])


@gluon.jit
def load_queries(call, segment, PART: gl.constexpr, SPEC: gl.constexpr):
    """[column groups, rows, columns of a group], in the order of `unpacked`."""
    COLUMNS: gl.constexpr = SPEC.rope if PART == ROPE else SPEC.latent
    GROUPS: gl.constexpr = 1 if PART == ROPE else SPEC.column_groups
    PACKING: gl.constexpr = packing(part_format(SPEC.format, PART))
    LAYOUT: gl.constexpr = layouts.query_rows(SPEC.block_m, COLUMNS, GROUPS, gl.num_warps())
    rows = gl.arange(0, SPEC.block_m, gl.SliceLayout(1, LAYOUT))
    columns = (SPEC.latent if PART == ROPE else 0) + gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))
    source, real = common.query_rows(call, segment, rows), rows < split_kv.row_count(call, segment)
    q = gl.load(source[:, None] + columns[None, :], real[:, None], 0)
    return _operand_order(q, PACKING).reshape([SPEC.block_m, GROUPS, COLUMNS // GROUPS]).permute((1, 0, 2))


@gluon.jit
def _copied(q):
    """Through an xor with a 0 that ptxas cannot know. It would keep q as loaded, and regroup it for every product."""
    asm: gl.constexpr = "{ .reg .b32 zero; mov.b32 zero, %nctaid.z; shr.u32 zero, zero, 1; xor.b32 $0, $1, zero; }"
    return gl.inline_asm_elementwise(asm, "=r,r", [q], q.dtype, True, 2)


@gluon.jit
def query_terms(q, buffer, PART: gl.constexpr, SPEC: gl.constexpr):
    """Operands in the type that the buffer's keys unpack to, and what the sum of their products must be multiplied by.

    bf16 outranges fp16, so a group's row is brought to just under 2^15. Two bf16 terms hold an fp16 exactly.
    """
    FORMAT: gl.constexpr = part_format(SPEC.format, PART)
    DTYPE: gl.constexpr = buffer.dtype if FORMAT == "native" else gl.bfloat16 if FORMAT == "mxfp4" else gl.float16
    PRODUCT: gl.constexpr = layouts.product(q.shape[0], SPEC.block_m, gl.num_warps())
    if q.dtype == gl.uint8:
        q = (decode_e4m3fnuz(q) if SPEC.fnuz_queries else decode_e4m3(q, SPEC.has_fp8)).to(gl.float32).to(DTYPE)
    q = gl.convert_layout(q, gl.DotOperandLayout(0, PRODUCT, 2), assert_trivial=True)
    terms, scale = (q,), 1 / gain(FORMAT, SPEC.has_fp8)
    if q.dtype.is_bf16() and DTYPE.is_fp16():
        wide = q.to(gl.float32)
        inverse = unpack.powers_above(gl.max(gl.abs(wide), 2), -100)[1] * 32768.0
        terms = ((wide * inverse[:, :, None]).to(DTYPE),)
        scale = gl.convert_layout(scale / inverse, gl.SliceLayout(2, PRODUCT), assert_trivial=True)[:, :, None]
    elif q.dtype != DTYPE:
        high = q.to(gl.float32).to(DTYPE)
        terms = high, (q.to(gl.float32) - high.to(gl.float32)).to(DTYPE)
    elif FORMAT == "native":
        terms = (_copied(q),)
    return terms, scale


@gluon.jit
def true_order(out, SPEC: gl.constexpr):
    """The output [column groups, rows, columns of a group] as [rows, columns]."""
    GROUPS: gl.constexpr = SPEC.column_groups
    PACKING: gl.constexpr = packing(SPEC.format)
    out = out.permute((1, 0, 2)).reshape([SPEC.block_m, SPEC.latent // 32, 4 // PACKING, PACKING, 4, 2])
    out = out.permute((0, 1, 4, 2, 5, 3)).reshape([SPEC.block_m, SPEC.latent])
    LAYOUT: gl.constexpr = layouts.query_rows(SPEC.block_m, SPEC.latent, GROUPS, gl.num_warps())
    return gl.convert_layout(out, LAYOUT, assert_trivial=True)
