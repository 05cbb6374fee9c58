"""The gradients of q and k, and the dot products that give those of the gates. Every tile is independent.

Tile: 128 tokens of one key head. Its value heads follow each other, in three phases each: the queries' reads, the keys'
    reads, and the keys' writes. The writes compute their scores transposed, so all scores feed WGMMAs from registers.
Warp roles: two consumer warpgroups own 64 tokens each, and a producer starts the TMA copies. Blocks are persistent.
Shared memory: 226 KiB, for one each of q, k, the errors, dv, the output's gradient, the state and its gradient. Nothing
    has two slots. Each is refilled as soon as its last phase has read it.
Barriers: a pipeline for each of those seven, and one that joins the consumers before they read what either has
    cleared of a short tile.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from fusewright.device.hopper import (
    make_barriers,
    store_layout,
    upcast,
    wgmma_layout,
)
from fusewright.device.pdl import pdl_launch_dependents, pdl_wait
from fusewright.device.versions import barrier
from fusewright.gdn.chunk.backward import common
from fusewright.gdn.chunk.backward.common import CHUNK, TILE, tile_at
from fusewright.gdn.chunk.backward.hopper.qk_producer import (
    Inputs,
    await_tile,
    by_name,
    in_slot,
    make_buffer,
    produce,
    release_tile,
)
from fusewright.gdn.chunk.backward.hopper.slots import DIM, matrix
from fusewright.gdn.chunk.common import L2NORM_EPS
from fusewright.gdn.chunk.tiles import (
    as_operand,
    clear_rows,
    diagonals,
    fresh_zero,
    narrow,
    remainder,
    start_product,
)


@gluon.jit
def _whole(buffer):
    return matrix(buffer.tile, buffer.slot + fresh_zero())


@gluon.jit
def _half(buffer, HALF: gl.constexpr):
    return _whole(buffer).slice(HALF * CHUNK, CHUNK)


@gluon.jit
def _values(buffer, HALF: gl.constexpr):
    return upcast(_half(buffer, HALF).load(wgmma_layout(DIM)))


@gluon.jit
def _level(buffers, row, HALF: gl.constexpr, AXIS: gl.constexpr, COLUMNS: gl.constexpr):
    """64 tokens' levels, along that axis of a product with so many columns."""
    vector = buffers.levels.index(row).slice(HALF * CHUNK, CHUNK)
    return gl.expand_dims(vector.load(gl.SliceLayout(1 - AXIS, wgmma_layout(COLUMNS))), 1 - AXIS)


@gluon.jit
def _start_scores(left, right, HALF: gl.constexpr, OTHER: gl.constexpr):
    return start_product(_half(left, HALF), _half(right, OTHER).permute((1, 0)))


@gluon.jit
def _weigh(scores, buffers, keys, sign, READER: gl.constexpr, WRITER: gl.constexpr, TRANSPOSED: gl.constexpr):
    """Both ways round must give the same bits but for beta's power, so that they cancel in the gradient of g."""
    AXIS: gl.constexpr = 1 if TRANSPOSED else 0  # of the readers
    exponents = _level(buffers, keys, READER, AXIS, CHUNK)
    exponents -= _level(buffers, common.WRITE_LEVEL, WRITER, 1 - AXIS, CHUNK)
    if READER == WRITER:
        own, fixed = diagonals()  # a query also reads its own token's write, and a key does not
        exponents = gl.where(own + keys <= fixed if TRANSPOSED else own - keys >= fixed, exponents, float("-inf"))
    scores *= gl.exp2(exponents)
    scores *= sign if TRANSPOSED else _level(buffers, common.POWER, WRITER, 1, CHUNK) * sign
    DTYPE: gl.constexpr = buffers.k.tile.dtype
    operands = (as_operand(narrow(scores, DTYPE), wgmma_layout(DIM)),)
    if READER != WRITER and DTYPE == gl.bfloat16:  # so that a tile is as accurate as a chunk
        operands += (as_operand(narrow(remainder(scores), DTYPE), wgmma_layout(DIM)),)  # type: ignore[assignment]
    return operands


@gluon.jit
def _start_adding(total, operands, vectors):
    for part in gl.static_range(len(operands)):
        total = warpgroup_mma(operands[part], vectors, total, is_async=True)
    return total


@gluon.jit
def _store_dot(dots, row, products):
    sums = gl.sum(products, 1)
    gl.store(dots + row * TILE + gl.arange(0, CHUNK, sums.type.layout), sums)


@gluon.jit
def _pack(values, DTYPE: gl.constexpr):
    """Two numbers to a register. A 16-bit tensor that a loop carries would take a register for each."""
    low, high = gl.split(values.reshape([CHUNK, DIM // 2, 2]))
    ASM: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;" if DTYPE == gl.bfloat16 else "cvt.rn.f16x2.f32 $0, $2, $1;"
    pairs = gl.inline_asm_elementwise(ASM, "=r,r,r", [low, high], gl.int32, True, 1)
    # The assembler would put the rounding off, and spill, were it not for this store. No grid makes it happen.
    PIN: gl.constexpr = """{
        .reg .pred never; .reg .b32 height;
        mov.u32 height, %nctaid.y;
        setp.eq.u32 never, height, 2;
        @never st.shared.v4.b32 [height], {$0, $1, $2, $3};
    }"""
    return gl.inline_asm_elementwise(PIN, "=r,=r,=r,=r,0,1,2,3", [pairs], gl.int32, False, 4)


@gluon.jit
def _unpack(pairs, DTYPE: gl.constexpr):
    if DTYPE == gl.bfloat16:
        low, high = (pairs << 16).to(gl.float32, bitcast=True), (pairs & -65536).to(gl.float32, bitcast=True)
    else:
        low = pairs.to(gl.int16).to(DTYPE, bitcast=True).to(gl.float32)
        high = (pairs >> 16).to(gl.int16).to(DTYPE, bitcast=True).to(gl.float32)
    return gl.convert_layout(gl.join(low, high).reshape([CHUNK, DIM]), wgmma_layout(DIM), assert_trivial=True)


@gluon.jit
def _reads(buffers, dots, round, turn, keys, HALF: gl.constexpr, SPEC: gl.constexpr):
    """The gradient of the queries, or with `keys` 1 that of the keys where they read the state.

    `keys` is also the slot of their tiles, and the row of their levels and of their dot products.
    """
    upstream, own, sign = in_slot(buffers.d_out, keys), in_slot(buffers.q, keys), gl.where(keys == 1, -1.0, SPEC.sign)
    if keys == 1:
        await_tile(buffers.d_state, turn)
        _store_dot(dots, common.STATE_DOT, _values(buffers.state, HALF) * _values(buffers.d_state, HALF))
    await_tile(upstream, turn)
    total = start_product(_half(upstream, HALF), _whole(buffers.state))
    await_tile(buffers.errors, turn)
    pending = _start_scores(upstream, buffers.errors, HALF, HALF)
    factors = gl.exp2(_level(buffers, keys, HALF, 0, DIM)) * sign
    total = warpgroup_mma_wait(1, deps=[total]) * factors
    scores = warpgroup_mma_wait(0, deps=[pending])
    if keys == 1:
        release_tile(buffers.state)
        own_part, fixed = diagonals()
        _store_dot(dots, common.ERROR_DOT, gl.where(own_part == fixed, scores, 0.0))
    operands = _weigh(scores, buffers, keys, sign, HALF, HALF, False)
    if HALF == 1:
        pending = _start_scores(upstream, buffers.errors, 1, 0)
    await_tile(buffers.k, round)
    total = _start_adding(total, operands, _half(buffers.k, HALF))
    if HALF == 1:
        earlier = _weigh(warpgroup_mma_wait(1, deps=[pending]), buffers, keys, sign, 1, 0, False)
        total, operands = _start_adding(total, earlier, _half(buffers.k, 0)), operands + earlier
    total = warpgroup_mma_wait(0, deps=(total,) + operands)[0]
    await_tile(buffers.q, round)
    _store_dot(dots, keys, total * _values(own, HALF))
    return total


@gluon.jit
def _writes(buffers, dots, last_level, HALF: gl.constexpr, SPEC: gl.constexpr):
    """The gradient of the keys where they write. It takes the queries that read them, and then the keys."""
    CHUNKS: gl.constexpr = 2 - HALF  # of readers
    total = start_product(_half(buffers.errors, HALF), _whole(buffers.d_state))
    pending = _start_scores(buffers.errors, buffers.d_out, HALF, HALF)
    factors = gl.exp2(last_level - _level(buffers, common.WRITE_LEVEL, HALF, 0, DIM))
    powers = _level(buffers, common.POWER, HALF, 0, DIM)
    total = warpgroup_mma_wait(1, deps=[total]) * factors
    release_tile(buffers.d_state)
    _store_dot(dots, common.LATER_DOT, total * _values(buffers.k, HALF))
    running = ()
    for part in gl.static_range(2 * CHUNKS):
        scores = warpgroup_mma_wait(len(running), deps=[pending])
        if part == CHUNKS - 1:
            release_tile(buffers.d_out)
        if part < CHUNKS:
            operands = _weigh(scores, buffers, 0, SPEC.sign, HALF + part, HALF, True)
        else:
            operands = _weigh(scores, buffers, 1, -1.0, HALF + part - CHUNKS, HALF, True)
        if part > 0:
            total = warpgroup_mma_wait(0, deps=(total,) + running)[0]
        if part + 1 < 2 * CHUNKS:
            upstream = buffers.d_out if part + 1 < CHUNKS else buffers.dv
            pending = _start_scores(buffers.errors, upstream, HALF, HALF + (part + 1) % CHUNKS)
        readers = _half(buffers.q if part < CHUNKS else buffers.k, HALF + part % CHUNKS)
        total, running = _start_adding(total, operands, readers), operands
    release_tile(buffers.errors)
    mbarrier.arrive(buffers.dv.pipeline.free.index(buffers.dv.slot))
    total = warpgroup_mma_wait(0, deps=(total,) + running)[0]
    _store_dot(dots, common.WRITE_DOT, total * _values(buffers.k, HALF))
    return total * powers


@gluon.jit
def _join(joined, joins):
    """Waits for the other consumer, and counts."""
    barrier()
    mbarrier.arrive(joined.index(0))
    mbarrier.wait(joined.index(0), joins & 1)
    return joins + 1


@gluon.jit
def _clear(buffer, turn, count, HALF: gl.constexpr):
    await_tile(buffer, turn)
    clear_rows(_half(buffer, HALF), count - HALF * CHUNK)


@gluon.jit
def _finish(pairs, buffer, HALF: gl.constexpr, SPEC: gl.constexpr):
    """An l2norm takes away the part of the gradient that lies along the vector."""
    DTYPE: gl.constexpr = buffer.tile.dtype
    gradient = _unpack(pairs, DTYPE)
    if SPEC.l2norm:
        own = _values(buffer, HALF)
        gradient -= own * (gl.sum(own * gradient, 1) / (gl.sum(own * own, 1) + L2NORM_EPS))[:, None]
    return narrow(gradient, DTYPE)


@gluon.jit
def _store(target, gradient, row, count, key_head, SPEC: gl.constexpr):
    LAYOUT: gl.constexpr = store_layout(DIM)
    rows, columns = gl.arange(0, CHUNK, gl.SliceLayout(1, LAYOUT)), gl.arange(0, DIM, gl.SliceLayout(0, LAYOUT))
    rows, columns = rows ^ fresh_zero(), columns + fresh_zero() * 8
    start = target + (row.to(gl.int64) * SPEC.key_heads + key_head) * DIM
    pointers = start + rows[:, None] * (SPEC.key_heads * DIM) + columns[None, :]
    gl.store(pointers, gl.convert_layout(gradient, LAYOUT), rows[:, None] < count)


@gluon.jit
def _consume(shared, joined, tensors, work, HALF: gl.constexpr, SPEC: gl.constexpr):
    buffers = by_name(shared)
    dq, dk, all_dots, last_levels = tensors
    table, tokens, items = work
    GROUP: gl.constexpr = SPEC.heads // SPEC.key_heads
    DTYPE: gl.constexpr = buffers.k.tile.dtype
    round, joins = 0, 0
    for item in range(gl.program_id(0), items, gl.num_programs(0)):
        slot, key_head = item // SPEC.key_heads, item % SPEC.key_heads
        row, count = tile_at(table, slot, tokens)
        if count > 0:
            dq_sum = _pack(gl.zeros([CHUNK, DIM], gl.float32, wgmma_layout(DIM)), DTYPE)
            # Not a second name for dq_sum: Triton would then take that for unchanged by the loop, and not carry it.
            dk_sum = _pack(gl.zeros([CHUNK, DIM], gl.float32, wgmma_layout(DIM)), DTYPE)
            for member in range(GROUP):
                entry, turn = slot * SPEC.heads + key_head * GROUP + member, round * GROUP + member
                dots = all_dots + gl.cast(entry, gl.int64) * (common.DOTS * TILE) + HALF * CHUNK
                last_level = gl.load(last_levels + entry)
                if count < TILE:
                    _clear(buffers.d_out, turn, count, HALF)
                    _clear(buffers.errors, turn, count, HALF)
                    _clear(buffers.dv, turn, count, HALF)
                    if member == 0:
                        _clear(buffers.k, round, count, HALF)
                        _clear(buffers.q, round, count, HALF)
                    fence_async_shared()
                    joins = _join(joined, joins)
                await_tile(buffers.state, turn)
                for keys in range(2 + fresh_zero()):  # unrolled, the kernel would outgrow the instruction cache
                    gradient = _reads(buffers, dots, round, turn, keys, HALF, SPEC) + _unpack(dq_sum, DTYPE)
                    dq_sum, dk_sum = dk_sum, _pack(gradient, DTYPE)  # they trade places twice
                dk_sum = _pack(_writes(buffers, dots, last_level, HALF, SPEC) + _unpack(dk_sum, DTYPE), DTYPE)
            for keys in range(1, fresh_zero() - 1, -1):
                own = in_slot(buffers.q, keys)
                gradient = _finish(dk_sum, own, HALF, SPEC)
                release_tile(own)
                _store(dk if keys == 1 else dq, gradient, row + HALF * CHUNK, count - HALF * CHUNK, key_head, SPEC)
                dk_sum = dq_sum
            round += 1


@gluon.jit(do_not_specialize=["tokens", "items"])
def gdn_backward_qk(
    q_desc,
    k_desc,
    errors_desc,
    dv_desc,
    d_out_desc,
    states_desc,
    d_states_desc,
    levels_desc,
    dq,
    dk,
    dots,
    last_levels,
    table,
    tokens,
    items,
    SPEC: gl.constexpr,
):
    """An item is a tile's slot and a key head."""
    sources = Inputs(q_desc, k_desc, errors_desc, dv_desc, d_out_desc, states_desc, d_states_desc, levels_desc)
    levels = gl.allocate_shared_memory(gl.float32, [4, TILE], levels_desc.layout)
    buffers = (
        make_buffer(q_desc, 2),
        make_buffer(dv_desc, 2),
        make_buffer(errors_desc),
        make_buffer(states_desc),
        make_buffer(states_desc),
        levels,
    )
    joined = make_barriers(1, 2)
    fence_async_shared()
    pdl_wait(SPEC.pdl)
    pdl_launch_dependents(SPEC.pdl)
    gl.warp_specialize(
        [
            (_consume, (buffers, joined, (dq, dk, dots, last_levels), (table, tokens, items), 0, SPEC)),
            (_consume, (buffers, joined, (dq, dk, dots, last_levels), (table, tokens, items), 1, SPEC)),
            (produce, (sources, buffers, (table, tokens, items), SPEC)),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[240, 24],
    )
