"""The last stage for C = H = 128 and AlphaFold's gate. One persistent block runs on each SM.

Tile: 128 pairs, so that each read of a plane is 256 bytes long. The gate's WGMMA overlaps the norm of t, and that of t
    overlaps the gate's sigmoid.
Roles: none. Two warpgroups run in step, with 64 pairs each.
Shared memory: 64 KiB of weights, and tiles of 32 KiB for t, the pair (64 in fp32) and two outbox slots.
Barriers: all threads wait on each inbox's, and once on `loaded` for the weights.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma, warpgroup_mma_wait

from fusewright.device.hopper import make_barriers, opaque_zero, plain_layout, tile_layout, upcast
from fusewright.device.pdl import pdl_launch_dependents, pdl_wait
from fusewright.device.versions import barrier, tma_load
from fusewright.trimul.update import call
from fusewright.trimul.update.hopper import config, tile_io
from fusewright.trimul.update.hopper.norms import measure, standardise, tanh
from fusewright.trimul.update.packing import GATE_UNIT, OUT_EPS, OUT_UNIT, TILE_COUNTER

WIDTH, PAIRS = gl.constexpr(call.FUSED_WIDTH), gl.constexpr(config.LOCKSTEP_PAIRS)
ACC = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [8, 1], [16, 128, 16]))
OPERAND = gl.constexpr(gl.DotOperandLayout(0, ACC.value, 2))


@gluon.jit
def _per_channel(table, row):
    return table.index(row).load(gl.SliceLayout(0, ACC))[None, :]


@gluon.jit
def _start_gemm(block, centres, eps, weights):
    """Of a standardised tile, which is returned too: its registers are in use until the GEMM ends."""
    values = standardise(block, measure((block,), eps, WIDTH), centres, WIDTH).to(weights.dtype)
    operand, sums = gl.convert_layout(values, OPERAND, assert_trivial=True), gl.zeros([PAIRS, WIDTH], gl.float32, ACC)
    return warpgroup_mma(operand, weights.permute((1, 0)), sums, use_acc=False, is_async=True), operand


@gluon.jit(do_not_specialize=["tiles", "rows", "across"])
def trimul_finish_lockstep(
    pair, t, out, inner, outer, vectors, tiles, rows, across, eps, W: gl.constexpr, RESIDUAL: gl.constexpr
):
    pairs, planes, outbox = tile_io.make_inbox(pair, 1), tile_io.make_inbox(t, 1), tile_io.allocate(out, 2)
    weights = gl.allocate_shared_memory(outer.dtype, [2, WIDTH, WIDTH], tile_layout(128))
    table = gl.allocate_shared_memory(gl.float32, [2 + 2 * W.biased, WIDTH], plain_layout(1))
    schedule, loaded = tile_io.make_schedule(tiles, rows, across, 0, 1, False, PAIRS), make_barriers(1, 1).index(0)
    barrier()

    # Only t comes from the kernel ahead. The rest was complete before that one began.
    tile_io.fill(pairs, schedule, 1, False)
    mbarrier.expect(loaded, 2 * outer.block_type.nbytes)
    tma_load(inner, [W.gate_row, 0], loaded, weights.index(0))
    tma_load(outer, [0, 0], loaded, weights.index(1))
    starts, found = (W.centres, W.t_centres, W.gate_row, W.outer_row), ()
    for row in gl.static_range(2 + 2 * W.biased):
        found += (gl.load(vectors + starts[row] + gl.arange(0, WIDTH, gl.BlockedLayout([1], [32], [8], [0]))),)
    scalars, wave = vectors + W.scalars, 0
    gate_unit, unit, t_eps = gl.load(scalars + GATE_UNIT), gl.load(scalars + OUT_UNIT), gl.load(scalars + OUT_EPS)
    pdl_wait(True)
    pdl_launch_dependents(True)
    tile_io.fill(planes, schedule, 1, True)
    for row in gl.static_range(len(found)):
        table.index(row).store(found[row])
    mbarrier.wait(loaded, 0)

    while wave < schedule.waves:
        schedule = tile_io.claim(schedule, wave, scalars + TILE_COUNTER)
        if outer.dtype.is_fp16():
            t_eps = tile_io.load_for_item(vectors + W.end, schedule, wave)
        zero, block = (
            opaque_zero(wave + schedule.tiles),
            tile_io.receive(pairs, schedule, wave, ACC, 1, False, False)[0],
        )
        if RESIDUAL:  # it waits in the slot that the result leaves through
            tile_io.matrix(outbox, tile_io.free_slot(outbox, wave)).store(block)
        logits, x = _start_gemm(block, _per_channel(table, zero), eps, weights.index(zero))
        block = tile_io.receive(planes, schedule, wave, ACC, 1, True, True)[0]
        values, u = _start_gemm(block, _per_channel(table, zero + 1), t_eps, weights.index(zero + 1))
        logits = warpgroup_mma_wait(1, deps=[logits, x])[0]
        if W.biased:
            logits = logits * gate_unit + _per_channel(table, zero + 2)
        gate = 0.5 * tanh(logits) + 0.5
        values, slot = warpgroup_mma_wait(0, deps=[values, u])[0], tile_io.free_slot(outbox, wave)
        if W.biased:
            values = values * unit + _per_channel(table, zero + 3)
        values *= gate
        if RESIDUAL:
            values += upcast(tile_io.matrix(outbox, slot).load(ACC))
        tile_io.send(out, outbox, slot, values, tile_io.tile_at(schedule, wave), 0, False)
        wave += 1
    tma.store_wait(0)
