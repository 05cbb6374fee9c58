"""Multiplying by the inverse of I + A, for a strictly lower triangular A [64, 64] in one warpgroup's registers.

Each warp has 16 rows of A. It inverts its diagonal block with mma.sync, by block substitution as in
portable/inverse.py, and multiplies its rows by that inverse. With those rows Z in shared memory, M · inverse(I + A)
takes four steps of Gauss-Jordan elimination, each one WGMMA: M += M[:, block] · Z[block, :], from the last block back.

The operands are fp16. A *fragment* is an 8 × 8 matrix in one register of a warp, as mma.sync takes it: lane 4 g + t has
row g, columns 2 t and 2 t + 1. Here it is an int32 tensor with an element for each thread.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from fusewright.device.hopper import wgmma_layout
from fusewright.gdn.chunk.tiles import as_operand, fresh_zero, narrow

FP16_ONE = gl.constexpr(0x3C00)


@gluon.constexpr_function
def _by_thread():
    return gl.BlockedLayout([1], [32], [4], [0])


@gluon.jit
def _pack(low, high):
    return gl.inline_asm_elementwise("cvt.rn.f16x2.f32 $0, $2, $1;", "=r,f,f", [low, high], gl.int32, True, 1)


@gluon.jit
def _transposed(fragment):
    asm: gl.constexpr = "movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;"
    return gl.inline_asm_elementwise(asm, "=r,r", [fragment], gl.int32, True, 1)


@gluon.jit
def _mma(left, right, total):
    """[16, 16] × [16, 8] + [16, 8]. `left` has its fragments by columns, and `right` has its two transposed."""
    asm: gl.constexpr = (
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {$0,$1,$2,$3}, {$4,$5,$6,$7}, {$8,$9}, {$10,$11,$12,$13};"
    )
    operands = [left[0], left[1], left[2], left[3], right[0], right[1], total[0], total[1], total[0], total[1]]
    return gl.inline_asm_elementwise(
        asm, "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f", operands, (gl.float32, gl.float32, gl.float32, gl.float32), True, 1
    )


@gluon.jit
def _two_products(left, right, total):
    """left[i] × right[i]ᵀ + total for two pairs of fragments."""
    nothing = gl.zeros_like(left[0])
    sums = _mma((left[0], nothing, nothing, left[1]), right, total)
    return _pack(sums[0], sums[1]), _pack(sums[2], sums[3])


@gluon.jit
def _fragments(matrix):
    """Of a warp's rows of an fp32 [64, 64]: number 2 c + r is at row 8 r and column 8 c."""
    # Rows split into (warp, register, lane), columns into (three registers, lane, register).
    split = matrix.reshape([4, 2, 8, 2, 2, 2, 4, 2]).permute([0, 2, 6, 1, 5, 4, 3, 7]).reshape([128, 2, 2, 2, 2, 2])
    low, high = gl.split(split)
    parts = (_pack(low, high),)
    for _ in gl.static_range(4):
        halves = ()
        for place in gl.static_range(len(parts)):
            first, second = gl.split(parts[place])
            halves += (first, second)
        parts = halves
    fragments = ()
    for place in gl.static_range(16):
        fragments += (gl.convert_layout(parts[place], _by_thread(), assert_trivial=True),)
    return fragments


@gluon.jit
def _matrix(sums):
    """[64, 64] from each thread's 32 numbers, in the order in which eight `_mma` give them."""
    for _ in gl.static_range(5):
        joined = ()
        for place in gl.static_range(len(sums) // 2):
            joined += (gl.join(sums[2 * place], sums[2 * place + 1]),)
        sums = joined
    matrix = sums[0].reshape([4, 8, 4, 2, 2, 2, 2, 2]).permute([0, 4, 1, 7, 6, 5, 2, 3]).reshape([64, 64])
    return gl.convert_layout(matrix, wgmma_layout(64), assert_trivial=True)


@gluon.jit
def _bits(is_low, is_high, VALUE: gl.constexpr):
    return gl.where(is_low, VALUE, 0) | (gl.where(is_high, VALUE, 0) << 16)


@gluon.jit
def _from_lane(values, lane):
    return gl.inline_asm_elementwise(
        "shfl.sync.idx.b32 $0, $1, $2, 31, -1;", "=r,r,r", [values, lane], gl.int32, True, 1
    )


@gluon.jit
def _solved(negated, right, thread):
    """inverse(I + A) × right for 8 × 8 fragments, by forward substitution. A is strictly lower triangular."""
    for column in gl.static_range(7):
        pair = _from_lane(negated, (thread & 28) + column // 2)
        operands = [pair, _from_lane(right, (thread & 3) + 4 * column), right]
        right = gl.inline_asm_elementwise(_add_multiple_code(column % 2), "=r,r,r,r", operands, gl.int32, True, 1)
    return right


@gluon.constexpr_function
def _add_multiple_code(half):
    """$3 + $2 × one half of $1."""
    factor = ("low", "high")[half]
    spread = f".reg .b16 low, high; .reg .b32 both; mov.b32 {{low, high}}, $1; mov.b32 both, {{{factor}, {factor}}};"
    return f"{{ {spread} fma.rn.f16x2 $0, both, $2, $3; }}"


@gluon.jit
def eliminators(negated, SHUFFLES: gl.constexpr = False):
    """Z, from −A. What `negated` holds on its diagonal is ignored, and above that it must be 0.

    `SHUFFLES` inverts the 8 × 8 blocks without the tensor cores, for a kernel whose other warps keep those busy.
    """
    thread = gl.arange(0, 128, _by_thread())
    if SHUFFLES:
        thread ^= fresh_zero()  # hoisted, the lane numbers would spill
    warp, row, column = thread >> 5, thread >> 2 & 7, (thread & 3) * 2
    low, high = row ^ column, row ^ (column + 1)  # under 2^n where an element is in a diagonal block of that size
    fragments = _fragments(negated)
    upper, corner, lower = fragments[0], fragments[1], fragments[3]  # of the warp's diagonal block
    for block in gl.static_range(1, 4):
        upper = gl.where(warp == block, fragments[4 * block], upper)
        corner = gl.where(warp == block, fragments[4 * block + 1], corner)
        lower = gl.where(warp == block, fragments[4 * block + 3], lower)

    if SHUFFLES:
        ones, strict = _bits(low == 0, high == 0, FP16_ONE), _bits(low != 0, high != 0, 0xFFFF)
        zero = gl.zeros([128], gl.float32, _by_thread()), gl.zeros([128], gl.float32, _by_thread())
        inverses = _solved(upper & strict, ones, thread), _solved(lower & strict, ones, thread)
        corner, upper = _solved(lower & strict, corner, thread), _transposed(inverses[0])
        corner = _two_products((corner, corner), (upper, upper), zero)[1]
    else:
        # X inverts the diagonal blocks of size 2, then 4, then 8. With N the blocks that join two, it is (I + X N) X.
        identity = (low == 0).to(gl.float32), (high == 0).to(gl.float32)
        zero = gl.zeros_like(identity[0]), gl.zeros_like(identity[0])
        joins, ones = _bits(low == 1, high == 1, 0xFFFF), _bits(low == 0, high == 0, FP16_ONE)
        inverses = (upper & joins) | ones, (lower & joins) | ones
        upper, lower = _transposed(upper), _transposed(lower)
        for level in gl.static_range(1, 3):
            joins = _bits(low >> level == 1, high >> level == 1, 0xFFFF)
            factors = _two_products(inverses, (upper & joins, lower & joins), identity)
            inverses = _two_products(factors, (_transposed(inverses[0]), _transposed(inverses[1])), zero)
        corner, upper = _transposed(corner), _transposed(inverses[0])
        corner = _two_products(_two_products(inverses, (corner, corner), zero), (upper, upper), zero)[1]

    inverse, sums = (inverses[0], corner, gl.zeros_like(corner), inverses[1]), ()
    off_diagonal = _bits(low != 0, high != 0, 0xFFFF)
    for block in gl.static_range(4):
        kept = gl.where(warp == block, off_diagonal, -1)
        left = _transposed(fragments[4 * block] & kept), _transposed(fragments[4 * block + 1])
        right = _transposed(fragments[4 * block + 2]), _transposed(fragments[4 * block + 3] & kept)
        a, b, c, d = _mma(inverse, left, zero)
        e, f, g, h = _mma(inverse, right, zero)
        sums += (a, b, c, d, e, f, g, h)
    return narrow(_matrix(sums), gl.float16)


@gluon.jit
def start_step(matrix, shared_eliminators, BLOCK: gl.constexpr):
    """Starts one step on an fp32 matrix [64, 64]. Returns the WGMMA and its operand, for the wait."""
    halves = gl.split(matrix.reshape([64, 2, 2, 16]).permute([0, 3, 2, 1]))
    operand = narrow(as_operand(gl.split(halves[BLOCK // 2])[BLOCK % 2], wgmma_layout(64)), gl.float16)
    return warpgroup_mma(operand, shared_eliminators.slice(16 * BLOCK, 16), matrix, is_async=True), operand
