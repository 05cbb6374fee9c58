"""The forward.

Tile: 128 queries stay, and keys stream past 128 at a time (64 at head dim 256).
Warp roles: two consumer warpgroups own 64 queries each, and `kv_producer` feeds them. A consumer computes the softmax
    of one step while the tensor cores multiply the weights of the step before by their values.
Shared memory: 128 to 208 KiB, for one or two slots of Q and two or three each of K and V.
Barriers: the producer's three pipelines, for Q, K and V. A consumer releases K once it has the scores and the mask's
    bits, and V a step later. The consumers never wait for each other.

A value that is not finite reaches every row of a block, hidden or not. The first consumer marks such blocks, and
`attention_forward_redo` computes them again, in the same order and so to the same bits. It is a launch of its own,
since as part of the first kernel it makes the main loops miss the instruction cache.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from fusewright.attention.flash import common
from fusewright.attention.flash.hopper import consumer
from fusewright.attention.flash.hopper.consumer import await_work, kept_rows, tiles
from fusewright.attention.flash.hopper.producer import DONE, allocate, kv_producer, mask_words
from fusewright.device import softmax
from fusewright.device.hopper import consumer_release, consumer_wait, plain_layout, tile_layout, wgmma_layout
from fusewright.device.pdl import pdl_launch_dependents, pdl_wait
from fusewright.device.versions import barrier

STAGED_ROWS = gl.constexpr(16)  # that the second pass takes through its registers at a time


@gluon.jit
def _start_scores(buffers, q_slot, turn, HALF: gl.constexpr):
    slot = consumer_wait(buffers.first.pipeline, turn)
    q = kept_rows(buffers.kept.first, q_slot, turn, 64 * HALF)
    return consumer.start_gemm_nt(q, tiles(buffers.first.tiles, slot)), slot


@gluon.jit
def _hide(scores, buffers, slot, HALF: gl.constexpr):
    return consumer.hide_from_rows(scores, buffers.words.index(slot).slice(2 * HALF, 2))


@gluon.jit
def _softmax_step(call, scores, row_max):
    new_max = gl.maximum(row_max, gl.max(scores, 1) * call.sizes.scale_log2)
    return new_max, gl.exp2(scores * call.sizes.scale_log2 - new_max[:, None])


@gluon.jit
def _attend(call, buffers, work, q_slot, first_turn, out, row_max, HALF: gl.constexpr, SPEC: gl.constexpr):
    """There must be at least one step."""
    DTYPE: gl.constexpr = buffers.first.tiles[0].dtype
    keys, values = buffers.first, buffers.second
    pending_scores, slot = _start_scores(buffers, q_slot, first_turn, HALF)
    scores = common.apply_cap(call, warpgroup_mma_wait(0, deps=[pending_scores]), SPEC)
    if work.partial > 0:
        scores = _hide(scores, buffers, slot, HALF)
    consumer_release(keys.pipeline, slot)
    row_max, weights = _softmax_step(call, scores, row_max)
    row_sum = gl.sum(weights, 1)

    first_full, end = first_turn + gl.maximum(work.partial, 1), first_turn + work.steps
    for full in gl.static_range(2):
        for turn in range(first_full if full else first_turn + 1, end if full else first_full):
            # Weights cross iterations in fp32: 16-bit ones would be unpacked and packed again in each.
            operand = consumer.as_operand(weights.to(DTYPE), out)
            pending_scores, slot = _start_scores(buffers, q_slot, turn, HALF)
            value_slot = consumer_wait(values.pipeline, turn - 1)
            pending_out = warpgroup_mma(operand, tiles(values.tiles, value_slot)[0], out, is_async=True)

            scores = warpgroup_mma_wait(1, deps=[pending_scores])
            if full:
                consumer_release(keys.pipeline, slot)
            scores = common.apply_cap(call, scores, SPEC)
            if not full:
                scores = _hide(scores, buffers, slot, HALF)
                consumer_release(keys.pipeline, slot)
            new_max, weights = _softmax_step(call, scores, row_max)
            decay = gl.exp2(row_max - new_max)
            row_max, row_sum = new_max, row_sum * decay + gl.sum(weights, 1)

            consumer.delay_wait(values.pipeline, turn - 1, SPEC)
            # Naming the operand keeps its registers untouched until the WGMMA has read them.
            out, operand = warpgroup_mma_wait(0, deps=[pending_out, operand])
            consumer_release(values.pipeline, value_slot)
            out *= gl.convert_layout(decay, gl.SliceLayout(1, out.type.layout), assert_trivial=True)[:, None]

    consumer_release(buffers.kept.pipeline, q_slot)
    value_slot = consumer_wait(values.pipeline, end - 1)
    out = warpgroup_mma(consumer.as_operand(weights.to(DTYPE), out), tiles(values.tiles, value_slot)[0], out)
    consumer_release(values.pipeline, value_slot)
    return out, row_max, row_sum


@gluon.jit
def _epilogue(call, block, out, row_max, row_sum, HALF: gl.constexpr, SPEC: gl.constexpr):
    """Returns the LSE."""
    factor, lse = common.finalize_softmax(call, block.head, row_max, row_sum)
    factor = gl.convert_layout(factor, gl.SliceLayout(1, out.type.layout), assert_trivial=True)[:, None]
    queries, heads = call.sizes.queries, call.sizes.heads
    consumer.store(call.tensors.out, block, (out,), factor, queries, heads, 64 * HALF, SPEC.value_dim)
    return lse


@gluon.jit
def _mark(call, block, out):
    """Testing the block's first row is enough. Every block's mark is written, so they need not start as zeros."""
    half, _ = gl.split(out.reshape([4, 2, 8, out.shape[1]]).permute([0, 2, 3, 1]))
    sums = gl.sum(gl.sum(half.reshape([32, 4, out.shape[1] // 4]), 1), 1)  # as four short chains
    rows = gl.arange(0, 32, sums.type.layout)
    mark = call.tensors.query_marks + common.mark_place(block, call.sizes.heads, call.sizes.queries)
    gl.store(mark + rows, common.nonfinite(sums).to(gl.int32), rows == 0)


@gluon.jit
def forward_consumer(call, buffers, HALF: gl.constexpr, SPEC: gl.constexpr):
    BY_ROW: gl.constexpr = gl.SliceLayout(1, wgmma_layout(SPEC.block_n))
    round, turn = 0, 0
    work, q_slot = await_work(buffers.kept, round)
    while work.steps != DONE:
        out, block = consumer.zeros(SPEC.value_width), work.block
        row_max, row_sum = gl.full([64], softmax.LOWEST, gl.float32, BY_ROW), gl.zeros([64], gl.float32, BY_ROW)
        if work.steps > 0:
            out, row_max, row_sum = _attend(call, buffers, work, q_slot, turn, out, row_max, HALF, SPEC)
        else:
            consumer_release(buffers.kept.pipeline, q_slot)
        lse = _epilogue(call, block, out, row_max, row_sum, HALF, SPEC)
        common.store_lse(call, block, block.first + 64 * HALF + gl.arange(0, 64, BY_ROW), lse)
        if HALF == 0:
            _mark(call, block, out)
        round, turn = round + 1, turn + work.steps
        work, q_slot = await_work(buffers.kept, round)


@gluon.jit
def attention_clear(counter):
    """In a CUDA graph, a memset in its place would cost 3 µs more."""
    gl.store(counter, 0)


@gluon.jit
def attention_forward(call, SPEC: gl.constexpr):
    buffers = allocate(call, SPEC)
    gl.warp_specialize(
        [
            (forward_consumer, (call, buffers, 0, SPEC)),
            (forward_consumer, (call, buffers, 1, SPEC)),
            (kv_producer, (call, buffers, SPEC)),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=SPEC.registers,
    )


# The second pass: one warpgroup, with plain loads, which spare the host three more TMA descriptors.
@gluon.jit
def _allocate_matrix(DTYPE: gl.constexpr, ROWS: gl.constexpr, WIDTH: gl.constexpr):
    MAIN: gl.constexpr = 128 if WIDTH == 192 else WIDTH
    parts = (gl.allocate_shared_memory(DTYPE, [ROWS, MAIN], tile_layout(MAIN)),)
    if WIDTH > MAIN:
        parts += (gl.allocate_shared_memory(DTYPE, [ROWS, WIDTH - MAIN], tile_layout(WIDTH - MAIN)),)
    return parts


@gluon.jit
def _load_part(tensor, strides, batch, head, first, length, matrix, PART: gl.constexpr, DIM: gl.constexpr):
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    rows = first + gl.arange(0, STAGED_ROWS, gl.SliceLayout(1, layout))
    columns = PART * matrix[0].shape[1] + gl.arange(0, matrix[PART].shape[1], gl.SliceLayout(0, layout))
    return common.load_rows(tensor, strides, batch, head, rows, columns, length, DIM)


@gluon.jit
def _stage_q(call, q, block, SPEC: gl.constexpr):
    source, strides, length = call.tensors.q, call.strides.q, call.sizes.queries
    for row in gl.static_range(0, 64, STAGED_ROWS):
        for part in gl.static_range(len(q)):
            some = _load_part(source, strides, block.batch, block.head, block.first + row, length, q, part, SPEC.dim)
            q[part].slice(row, STAGED_ROWS).store(some)


@gluon.jit
def _stage_kv(call, k, v, batch, head, first, SPEC: gl.constexpr):
    """A value that is not finite becomes 0 and its key NaN, which the mask can hide as a score."""
    tensors, strides, length = call.tensors, call.strides, call.sizes.keys
    for row in gl.static_range(0, SPEC.block_n, STAGED_ROWS):
        values = _load_part(tensors.v, strides.v, batch, head, first + row, length, v, 0, SPEC.value_dim)
        bad = common.nonfinite_rows(values)[:, None]
        v[0].slice(row, STAGED_ROWS).store(gl.where(bad, gl.zeros_like(values), values))
        for part in gl.static_range(len(k)):
            keys = _load_part(tensors.k, strides.k, batch, head, first + row, length, k, part, SPEC.dim)
            k[part].slice(row, STAGED_ROWS).store(gl.where(bad, float("nan"), keys.to(gl.float32)).to(keys.dtype))
        barrier()  # so that ptxas does not start every load at once, and spill


@gluon.jit
def _redo_rows(call, q, k, v, words, block, SPEC: gl.constexpr):
    """The 64 rows from `block.first` on."""
    BY_ROW: gl.constexpr = gl.SliceLayout(1, wgmma_layout(SPEC.block_n))
    mask, out = common.mask_number(call, block.batch, block.head), consumer.zeros(SPEC.value_width)
    loop = common.mainloop(call, block, mask, SPEC)
    row_max, row_sum = gl.full([64], softmax.LOWEST, gl.float32, BY_ROW), gl.zeros([64], gl.float32, BY_ROW)
    _stage_q(call, q, block, SPEC)
    for step in range(loop.steps):
        first_key = common.step_start(call, loop, step, SPEC)
        words.store(mask_words(call, mask, block.first, first_key, SPEC))
        _stage_kv(call, k, v, block.batch, block.head // call.sizes.group, first_key, SPEC)
        fence_async_shared()  # the tensor cores read what ordinary stores just wrote
        barrier()

        scores = common.apply_cap(call, warpgroup_mma_wait(0, deps=[consumer.start_gemm_nt(q, k)]), SPEC)
        new_max, weights = _softmax_step(call, consumer.hide_from_rows(scores, words.slice(0, 2)), row_max)
        decay = gl.exp2(row_max - new_max)
        row_max, row_sum = new_max, row_sum * decay + gl.sum(weights, 1)
        out *= gl.convert_layout(decay, gl.SliceLayout(1, out.type.layout), assert_trivial=True)[:, None]
        out = warpgroup_mma(consumer.as_operand(weights.to(v[0].dtype), out), v[0], out)
        barrier()  # every warp has read the tiles
    _epilogue(call, block, out, row_max, row_sum, 0, SPEC)


@gluon.jit
def attention_forward_redo(call, SPEC: gl.constexpr):
    """The programs take the marked blocks in turn. If there are none, they only read the marks."""
    DTYPE: gl.constexpr = call.tensors.q.dtype.element_ty
    q, k = _allocate_matrix(DTYPE, 64, SPEC.width), _allocate_matrix(DTYPE, SPEC.block_n, SPEC.width)
    v = _allocate_matrix(DTYPE, SPEC.block_n, SPEC.value_width)
    words = gl.allocate_shared_memory(gl.int32, [SPEC.block_m // common.WORD, SPEC.block_n], plain_layout(2))
    pdl_wait(True)
    pdl_launch_dependents(True)
    count, programs = common.block_count(call), gl.num_programs(0)
    for first in range(gl.program_id(0), count, programs * common.MARK_SCAN):
        numbers = first + programs * gl.arange(0, common.MARK_SCAN, gl.BlockedLayout([1], [32], [4], [0]))
        waiting = gl.where(gl.load(call.tensors.query_marks + numbers, numbers < count, 0) != 0, numbers, count)
        number = gl.min(waiting, 0)
        while number < count:
            block = common.block_at(number, call.sizes.heads, call.sizes.blocks, SPEC.block_m)
            for offset in range(0, SPEC.block_m, 64):
                _redo_rows(call, q, k, v, words, common.Block(block.batch, block.head, block.first + offset), SPEC)
            number = gl.min(gl.where(waiting > number, waiting, count), 0)
