"""The forward for head dims of 128, in one kernel. docs/design/gdn.md has the formulas.

Tile: a program has one segment of a sequence, one value head, and 64 or 128 rows of its state S [V, K]. Chunks of 64
    tokens stream past. The state stays in registers, so every product that needs it gives a transposed result.
Warp roles: `_load` is one warp, which fetches Q and K by TMA and activates the gates. `_prepare` is one warpgroup, or
    two that take turns, and makes what does not need the state: the two [64, 64] matrices that turn a chunk's errors
    E = V − K Sᵀ into its updates and into its outputs. `_scan` is a warpgroup for each 64 rows of the state. It fetches
    its own columns of V, and stores its own of the output.
Shared memory: 221 KiB. Four stages of Q and K; two or three slots of the two matrices; an eliminator tile for each
    `_prepare`; two tiles of V and one of the output for each `_scan`.
Barriers: three rings of four, by chunk. `loaded` goes from `_load` to `_prepare`, `prepared` on to `_scan`, and `done`
    back to both others. Each `_scan` has two more for V.

Without `SPEC.outputs` it only finds each segment's affine map S → S M + B, as a state of 256 rows: B starts from
zero, and M starts from the identity and sees values of zero. The first segment has no M, and its B starts from the
initial state.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from fusewright.device.hopper import make_barriers, opaque_zero, plain_layout, tile_layout, wgmma_layout
from fusewright.device.pdl import pdl_launch_dependents, pdl_wait
from fusewright.device.versions import barrier, reinterpret, tma_load, tma_store
from fusewright.gdn.chunk import common
from fusewright.gdn.chunk.hopper import inverse
from fusewright.gdn.chunk.tiles import (
    as_operand,
    clear_rows,
    diagonals,
    narrow,
    remainder,
    row_layout,
    start_product,
    widen,
)

CHUNK, DIM, SLOTS = gl.constexpr(64), gl.constexpr(128), gl.constexpr(2)


class Work(NamedTuple):
    """A program's segment."""

    batch: Any
    head: Any
    column: Any  # its first of V, which is its first row of the state
    start: Any
    end: Any
    chunks: Any
    silent: Any  # how many of them come first only to bring the state up to date


class Buffers(NamedTuple):
    q: Any  # this and the next seven have a stage for each chunk
    k: Any
    v: Any  # a tile of 64 columns for each `_scan`
    sums: Any  # the running sum of g, in base 2
    totals: Any  # its last element, for every token
    betas: Any
    k_factors: Any  # of K Sᵀ
    q_factors: Any  # of Q Sᵀ
    to_updates: Any  # this and the next have two slots
    to_outputs: Any
    eliminators: Any
    staging: Any  # of the output, for each `_scan`
    loaded: Any
    prepared: Any
    done: Any


@gluon.jit
def _stage(turn, SPEC: gl.constexpr):
    return (gl.to_tensor(turn).to(gl.uint32) % SPEC.stages).to(gl.int32)


@gluon.jit
def _wait(ring, turn, SPEC: gl.constexpr):
    """A fresh barrier passes the wait for the turns just before 0."""
    turn = gl.to_tensor(turn + 2 * SPEC.stages).to(gl.uint32)
    mbarrier.wait(ring.index(_stage(turn, SPEC)), (turn // SPEC.stages & 1).to(gl.int32))


@gluon.jit
def _tile(tiles, slot):
    return tiles.index(slot).reshape([CHUNK, tiles.shape[4]])


@gluon.jit
def _by_row(vectors, stage):
    return vectors.index(stage).load(gl.SliceLayout(1, wgmma_layout(CHUNK)))


@gluon.jit
def _by_column(vectors, stage):
    return vectors.index(stage).load(gl.SliceLayout(0, wgmma_layout(CHUNK)))[None, :]


@gluon.jit
def _start(left, right):
    """Starts left × rightᵀ."""
    return start_product(left, right.permute((1, 0)))


@gluon.jit
def _product(left, right):
    return warpgroup_mma(left, right.permute((1, 0)), gl.zeros([64, 64], gl.float32, wgmma_layout(64)), use_acc=False)


@gluon.jit
def _operand(matrix, DTYPE: gl.constexpr, RESULT_COLUMNS: gl.constexpr):
    return as_operand(narrow(matrix, DTYPE), wgmma_layout(RESULT_COLUMNS))


@gluon.jit
def _add(left, right):
    return left + right


@gluon.jit
def _load(q_desc, k_desc, v_desc, gates, buffers, work, key_head, SPEC: gl.constexpr):
    rows = work.start + gl.arange(0, CHUNK, gl.BlockedLayout([2], [32], [1], [0]))
    next_g, next_beta = common.load_gates(gates, work.batch, work.head, rows, rows < work.end)
    for turn in range(work.chunks):
        g, beta = common.activate_gates(gates, work.head, next_g, next_beta, rows < work.end)
        rows += CHUNK
        next_g, next_beta = common.load_gates(gates, work.batch, work.head, rows, rows < work.end)
        g *= common.LOG2_E
        sums, totals = gl.associative_scan(g, 0, _add), gl.sum(g, 0) + gl.zeros_like(g)

        stage, first = _stage(turn, SPEC), work.start + turn * CHUNK
        loaded = buffers.loaded.index(stage)
        _wait(buffers.done, turn - SPEC.stages, SPEC)
        buffers.sums.index(stage).store(sums)
        buffers.totals.index(stage).store(totals)
        buffers.betas.index(stage).store(beta)
        barrier()
        mbarrier.expect(loaded, (SPEC.scanners + 2) * v_desc.block_type.nbytes)
        tma_load(k_desc, [work.batch, key_head, first, 0], loaded, buffers.k.index(stage))
        if SPEC.outputs and turn >= work.silent:
            mbarrier.expect(loaded, q_desc.block_type.nbytes)
            tma_load(q_desc, [work.batch, key_head, first, 0], loaded, buffers.q.index(stage))
        else:
            mbarrier.arrive(loaded)
        for which in gl.static_range(SPEC.scanners):  # columns past the end arrive as zeros, which is what M needs
            tma_load(
                v_desc, [work.batch, work.head, first, work.column + 64 * which], loaded, buffers.v[which].index(stage)
            )


@gluon.jit
def _inverse_norms(tile):
    squares = gl.zeros([CHUNK], gl.float32, gl.SliceLayout(1, wgmma_layout(64)))
    for half in gl.static_range(2):
        part = widen(tile.slice(64 * half, 64, dim=1).load(wgmma_layout(64)))
        squares += gl.sum(part * part, 1)
    return common.inverse_norm(squares)


@gluon.jit
def _prepare_chunk(buffers, eliminators, work, scale, turn, OUTPUTS: gl.constexpr, SPEC: gl.constexpr):
    DTYPE: gl.constexpr = buffers.k.dtype
    stage, slot, count = _stage(turn, SPEC), turn & 1, work.end - work.start - turn * CHUNK
    q, k = _tile(buffers.q, stage), _tile(buffers.k, stage)
    _wait(buffers.loaded, turn, SPEC)
    MAY_END: gl.constexpr = OUTPUTS == SPEC.outputs
    if MAY_END and count < CHUNK:
        clear_rows(k, count)
        fence_async_shared()
        barrier()
    pending_lower = _start(k, k)
    if OUTPUTS:
        pending_scores = _start(q, k)

    sums, weights = _by_row(buffers.sums, stage), _by_row(buffers.betas, stage)
    k_norms, q_norms = gl.full_like(sums, 1.0), gl.zeros_like(sums) + scale
    if SPEC.l2norm:
        k_norms = _inverse_norms(k)
        weights *= k_norms
        buffers.betas.index(stage).store(weights)
        if OUTPUTS:
            q_norms *= _inverse_norms(q)
        barrier()
    rows, columns = diagonals()
    decays = gl.exp2(sums[:, None] - _by_column(buffers.sums, stage)) * _by_column(buffers.betas, stage)
    decays = gl.where(rows >= columns, decays, 0.0)
    to_end = weights * gl.exp2(_by_row(buffers.totals, stage) - sums)
    buffers.k_factors.index(stage).store(gl.exp2(sums) * k_norms)
    if OUTPUTS:
        buffers.q_factors.index(stage).store(gl.exp2(sums) * q_norms)

    if OUTPUTS:
        lower, scores = warpgroup_mma_wait(0, deps=[pending_lower, pending_scores])
        scores *= decays
        # The steps take their operands in fp16, so each row goes through them with a largest element of 1.
        peaks = gl.maximum(gl.max(gl.abs(scores), 1), 1e-30)
        to_outputs, q_norms = scores * (1.0 / peaks)[:, None], q_norms * peaks
    else:
        lower = warpgroup_mma_wait(0, deps=[pending_lower])
    eliminators.store(inverse.eliminators(lower * decays * -k_norms[:, None]))
    fence_async_shared()
    barrier()

    to_updates = (rows == columns).to(gl.float32)
    for step in gl.static_range(4):
        pending_updates, first = inverse.start_step(to_updates, eliminators, 3 - step)
        if OUTPUTS:
            pending_outputs, second = inverse.start_step(to_outputs, eliminators, 3 - step)
            waited = warpgroup_mma_wait(0, deps=[pending_updates, pending_outputs, first, second])
            to_updates, to_outputs = waited[0], waited[1]
        else:
            to_updates = warpgroup_mma_wait(0, deps=[pending_updates, first])[0]
    to_updates *= to_end[:, None]
    _wait(buffers.done, turn - SLOTS, SPEC)
    buffers.to_updates.index(slot).store(narrow(to_updates, DTYPE))
    if OUTPUTS:
        buffers.to_outputs.index(slot).store(narrow(to_outputs * q_norms[:, None], DTYPE))
    if MAY_END and DTYPE == gl.bfloat16 and count <= CHUNK:  # the last chunk also gets what that rounding lost
        barrier()
        _remainders(eliminators).store(narrow(remainder(to_updates), DTYPE))
    fence_async_shared()
    barrier()
    mbarrier.arrive(buffers.prepared.index(stage))


@gluon.jit
def _remainders(eliminators):
    return reinterpret(eliminators, gl.bfloat16, [CHUNK, CHUNK], tile_layout(CHUNK))


@gluon.jit
def _prepare(buffers, work, scale, WHICH: gl.constexpr, SPEC: gl.constexpr):
    eliminators = buffers.eliminators.index(WHICH)
    if SPEC.catches_up:
        for turn in range(WHICH, work.silent, SPEC.preparers):
            _prepare_chunk(buffers, eliminators, work, scale, turn, False, SPEC)
    for turn in range(work.silent + (work.silent + WHICH) % SPEC.preparers, work.chunks, SPEC.preparers):
        _prepare_chunk(buffers, eliminators, work, scale, turn, SPEC.outputs, SPEC)


@gluon.jit
def _decayed(state, buffers, stage):
    decay = gl.exp2(_by_row(buffers.totals, stage))
    return state * gl.convert_layout(decay, gl.SliceLayout(1, state.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def _given(buffers, stage, WHICH: gl.constexpr):
    return _tile(buffers.v[WHICH], stage).permute((1, 0)).load(wgmma_layout(CHUNK))


@gluon.jit
def _scan_chunk(out_desc, buffers, work, state, turn, WHICH: gl.constexpr, OUTPUTS: gl.constexpr, SPEC: gl.constexpr):
    """Any chunk but the last. Every [64, 64] here is [values, tokens]."""
    DTYPE: gl.constexpr = buffers.k.dtype
    EARLY: gl.constexpr = OUTPUTS and SPEC.scanners == 1  # whether there are registers for both products at once
    stage, slot = _stage(turn, SPEC), turn & 1
    q, k = _tile(buffers.q, stage), _tile(buffers.k, stage)
    narrow_state = _operand(state, DTYPE, 64)
    _wait(buffers.prepared, turn, SPEC)
    pending_recalled = _start(narrow_state, k)
    if EARLY:
        pending_result = _start(narrow_state, q)
    if EARLY or not OUTPUTS:
        state = _decayed(state, buffers, stage)
    given = _given(buffers, stage, WHICH)
    if OUTPUTS:
        recalled = warpgroup_mma_wait(1 if EARLY else 0, deps=[pending_recalled])
    else:
        recalled = warpgroup_mma_wait(0, deps=[pending_recalled, narrow_state])[0]
    errors = _operand(widen(given) - recalled * _by_column(buffers.k_factors, stage), DTYPE, 64)

    if OUTPUTS and not EARLY:
        result = warpgroup_mma_wait(0, deps=[_start(narrow_state, q), narrow_state])[0]
    pending_updates = _start(errors, buffers.to_updates.index(slot))
    if EARLY:
        result = warpgroup_mma_wait(1, deps=[pending_result, narrow_state])[0]
    elif OUTPUTS:
        state = _decayed(state, buffers, stage)
    if OUTPUTS:
        result *= _by_column(buffers.q_factors, stage)
        pending_result = warpgroup_mma(errors, buffers.to_outputs.index(slot).permute((1, 0)), result, is_async=True)
        updates = warpgroup_mma_wait(1, deps=[pending_updates])
    else:
        updates = warpgroup_mma_wait(0, deps=[pending_updates, errors])[0]
    updates = _operand(updates, DTYPE, DIM)
    pending_state = warpgroup_mma(updates, k, state, is_async=True)

    if OUTPUTS:
        tma.store_wait(0)  # the last chunk's output has left the staging tile
        barrier()
        result = warpgroup_mma_wait(1, deps=[pending_result, errors])[0]
        _tile(buffers.staging[WHICH], 0).permute((1, 0)).store(narrow(result, DTYPE))
        fence_async_shared()
        barrier()
        corner = [work.batch, work.head, work.start + turn * CHUNK, work.column + 64 * WHICH]
        tma_store(out_desc, corner, buffers.staging[WHICH].index(0))
    state = warpgroup_mma_wait(0, deps=[pending_state, updates])[0]
    barrier()
    mbarrier.arrive(buffers.done.index(stage))
    return state


@gluon.jit
def _store_rows(out, staging, result, work, first, column):
    """TMA would write on into the next sequence."""
    pointer, tokens, heads = out
    tma.store_wait(0)
    barrier()
    staging.permute((1, 0)).store(narrow(result, staging.dtype))
    barrier()
    layout: gl.constexpr = row_layout(4)
    rows = first + gl.arange(0, CHUNK, gl.SliceLayout(1, layout))[:, None]
    columns = column + gl.arange(0, 64, gl.SliceLayout(0, layout))[None, :]
    starts = ((work.batch.to(gl.int64) * tokens + rows) * heads + work.head) * DIM
    gl.store(pointer + starts + columns, staging.load(layout), rows < work.end)


@gluon.jit
def _scan_last_chunk(out, buffers, work, state, WHICH: gl.constexpr, SPEC: gl.constexpr):
    """It may be short. No later token mends its rounding errors, so in bf16 its updates get twice the bits."""
    DTYPE: gl.constexpr = buffers.k.dtype
    turn = work.chunks - 1
    stage, slot, first = _stage(turn, SPEC), turn & 1, work.start + turn * CHUNK
    k, narrow_state = _tile(buffers.k, stage), _operand(state, DTYPE, 64)
    _wait(buffers.prepared, turn, SPEC)
    recalled = _product(narrow_state, k) * _by_column(buffers.k_factors, stage)
    is_present = gl.arange(0, CHUNK, gl.SliceLayout(0, wgmma_layout(CHUNK)))[None, :] < work.end - first
    errors = _operand(gl.where(is_present, widen(_given(buffers, stage, WHICH)) - recalled, 0.0), DTYPE, 64)
    if SPEC.outputs:
        result = _product(narrow_state, _tile(buffers.q, stage)) * _by_column(buffers.q_factors, stage)
        result = warpgroup_mma(errors, buffers.to_outputs.index(slot).permute((1, 0)), result)
        _store_rows(out, _tile(buffers.staging[WHICH], 0), result, work, first, work.column + 64 * WHICH)
    updates, state = _product(errors, buffers.to_updates.index(slot)), _decayed(state, buffers, stage)
    if DTYPE == gl.bfloat16:
        remainders = _remainders(buffers.eliminators.index(turn % SPEC.preparers))
        updates = warpgroup_mma(errors, remainders.permute((1, 0)), updates)
        state = warpgroup_mma(_operand(remainder(updates), DTYPE, DIM), k, state)
    return warpgroup_mma(_operand(updates, DTYPE, DIM), k, state)


@gluon.jit
def _scan(out_desc, out, states, buffers, work, WHICH: gl.constexpr, SPEC: gl.constexpr):
    source, has_source, is_valid, target, has_target = states
    rows = work.column + 64 * WHICH + gl.arange(0, 64, gl.SliceLayout(1, wgmma_layout(DIM)))[:, None]
    columns = gl.arange(0, DIM, gl.SliceLayout(0, wgmma_layout(DIM)))[None, :]
    state = gl.load(source + rows * DIM + columns, has_source, 0.0)
    if not SPEC.outputs:
        state = gl.where(rows - DIM == columns, 1.0, state)
    state = gl.where(is_valid, state, float("nan"))
    if SPEC.catches_up:
        for turn in range(work.silent):
            state = _scan_chunk(out_desc, buffers, work, state, turn, WHICH, False, SPEC)
    for turn in range(work.silent, work.chunks - 1):
        state = _scan_chunk(out_desc, buffers, work, state, turn, WHICH, SPEC.outputs, SPEC)
    if work.chunks > 0:
        state = _scan_last_chunk(out, buffers, work, state, WHICH, SPEC)
    gl.store(target + (rows + opaque_zero(work.chunks)) * DIM + columns, state, has_target)


@gluon.jit
def _tiles(desc, COUNT: gl.constexpr):
    return gl.allocate_shared_memory(desc.dtype, [COUNT, 1, 1, CHUNK, desc.block_shape[3]], desc.layout)


@gluon.jit
def _squares(DTYPE: gl.constexpr, COUNT: gl.constexpr):
    return gl.allocate_shared_memory(DTYPE, [COUNT, CHUNK, CHUNK], tile_layout(CHUNK))


@gluon.jit
def _allocate(k_desc, v_desc, SPEC: gl.constexpr):
    v, staging, vectors = (), (), ()
    for _ in gl.static_range(SPEC.scanners):
        v, staging = v + (_tiles(v_desc, SPEC.stages),), staging + (_tiles(v_desc, 1),)
    for _ in gl.static_range(5):
        vectors += (gl.allocate_shared_memory(gl.float32, [SPEC.stages, CHUNK], plain_layout(1)),)
    return Buffers(
        _tiles(k_desc, SPEC.stages), _tiles(k_desc, SPEC.stages), v,
        vectors[0], vectors[1], vectors[2], vectors[3], vectors[4],
        _squares(k_desc.dtype, SLOTS), _squares(k_desc.dtype, SLOTS), _squares(gl.float16, SPEC.preparers), staging,
        make_barriers(SPEC.stages, 2), make_barriers(SPEC.stages, 1), make_barriers(SPEC.stages, SPEC.scanners),
    )  # fmt: skip


@gluon.jit
def _as_tensors(strides):
    """A stride of 1 is a constexpr, which Triton 3.6 loses from a nested tuple on its way to a warp role."""
    return gl.to_tensor(strides[0]), gl.to_tensor(strides[1]), gl.to_tensor(strides[2])


@gluon.jit(do_not_specialize=["has_initial", "tokens", "heads", "group", "segments"])
def gdn_forward(
    q_desc, k_desc, v_desc, out_desc, out, gates, cu_seqlens, initial_state, maps, final_state, has_initial,
    scale, tokens, heads, group, segments, share, SPEC: gl.constexpr,
):  # fmt: skip
    """`maps` is [sequences × heads, segments − 1, 256, 128]. With outputs, each B is the state after its segment."""
    buffers = _allocate(k_desc, v_desc, SPEC)
    fence_async_shared()
    pdl_wait(True)
    pdl_launch_dependents(True)

    # A head's state is cut into parts of 64 rows: two for each segment, or four for each map.
    parts = 2 * segments if SPEC.outputs else 4 * segments - 6
    number, part = gl.program_id(0) * SPEC.scanners // parts, gl.program_id(0) * SPEC.scanners % parts
    if SPEC.outputs:
        segment, column = part // 2, part % 2 * 64
    else:
        part += 2 * (part >= 2).to(gl.int32)
        segment, column = part // 4, part % 4 * 64
    span = common.span_of(cu_seqlens, number // heads, tokens)
    chunks, silent = (span.end - span.start + CHUNK - 1) // CHUNK, segment * 0
    if SPEC.catches_up:
        cut = (chunks.to(gl.float32) * share).to(gl.int32)
        start, end = span.start, gl.where(segment == 0, span.start + cut * CHUNK, span.end)
        silent, starts_sequence = segment * cut, segment >= 0
    else:
        length = (chunks + segments - 1) // segments * CHUNK
        start, starts_sequence = gl.minimum(span.start + segment * length, span.end), segment == 0
        end = gl.minimum(start + length, span.end)
    work = Work(span.batch, number % heads, column, start, end, (end - start + CHUNK - 1) // CHUNK, silent)

    own = number.to(gl.int64) * (DIM * DIM)
    own_map = maps + (number.to(gl.int64) * (segments - 1) + segment) * (2 * DIM * DIM)
    has_source = starts_sequence & (has_initial != 0)
    if SPEC.outputs:
        source = gl.where(starts_sequence, initial_state + own, own_map - 2 * DIM * DIM)
        states = source, has_source | ~starts_sequence, span.is_valid, final_state + own, segment == segments - 1
    else:
        states = initial_state + own, has_source, span.is_valid, own_map, segment >= 0

    out, key_head = (out, tokens, heads), work.head // group
    strides = _as_tensors(gates.g_strides), _as_tensors(gates.beta_strides)
    gates = common.Gates(gates.g, gates.beta, strides[0], strides[1], gates.a_log, gates.dt_bias, gates.max_beta)
    if SPEC.scanners == 2:
        gl.warp_specialize(
            [
                (_scan, (out_desc, out, states, buffers, work, 0, SPEC)),
                (_scan, (out_desc, out, states, buffers, work, 1, SPEC)),
                (_prepare, (buffers, work, scale, 0, SPEC)),
                (_load, (q_desc, k_desc, v_desc, gates, buffers, work, key_head, SPEC)),
            ],
            worker_num_warps=[4, 4, 1],
            worker_num_regs=SPEC.registers,
        )
    else:
        gl.warp_specialize(
            [
                (_scan, (out_desc, out, states, buffers, work, 0, SPEC)),
                (_prepare, (buffers, work, scale, 0, SPEC)),
                (_prepare, (buffers, work, scale, 1, SPEC)),
                (_load, (q_desc, k_desc, v_desc, gates, buffers, work, key_head, SPEC)),
            ],
            worker_num_warps=[4, 4, 1],
            worker_num_regs=SPEC.registers,
        )
