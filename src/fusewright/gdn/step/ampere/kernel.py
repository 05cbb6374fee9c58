"""The decode step for one token. A program has one key head of one request, with its GROUP value heads.

Tile: BLOCK_V rows of a state, in registers. Eight threads share a row, so a sum over it takes three shuffles. The
    loads of DEPTH tiles are under way at a time.
Warps: all alike. They make q, k, v and the gates with a thread for each channel, then stream the tiles, and last
    take a head each for the norm.
Shared memory: q and k; and v, the decay, beta and the output of each row. 17 KiB at the most.
Barriers: only the block's, which the compiler puts between shared memory's stores and loads.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fusewright.device.pdl import pdl_launch_dependents, pdl_wait
from fusewright.device.prefetch import prefetch_l2
from fusewright.device.versions import barrier
from fusewright.gdn.activations import activated
from fusewright.gdn.chunk.common import inverse_norm
from fusewright.gdn.recurrent.device import result, slot_of
from fusewright.gdn.step import common


@gluon.jit
def _to_shared(values):
    return gl.allocate_shared_memory(gl.float32, values.shape, gl.SwizzledSharedLayout(1, 1, 1, [0]), values)


@gluon.jit
def _prefetch_conv(conv_states, conv_weight, slot, in_pool, channels, TAPS: gl.constexpr):
    prefetch_l2(conv_weight + channels * TAPS, channels % 8 == 0)
    for column in gl.static_range(TAPS - 1):
        prefetch_l2(common.in_window(conv_states, slot, channels, column), in_pool & (channels % 8 == 0))


@gluon.jit(do_not_specialize=["pool_size"])
def step_one_token(
    q, k, v, z, a, b, conv_states, states, slots, positions, conv_weight, conv_bias, a_log, dt_bias, norm_weight, out,
    pool_size, scale, max_beta, eps,
    KEY_HEADS: gl.constexpr, GROUP: gl.constexpr, K: gl.constexpr, V: gl.constexpr, TAPS: gl.constexpr,
    GATE: gl.constexpr, BLOCK_G: gl.constexpr, BLOCK_V: gl.constexpr, DEPTH: gl.constexpr, PREFETCH: gl.constexpr,
    PDL: gl.constexpr,
):  # fmt: skip
    """`states` is a pointer, and the stride between slots in fours."""
    WARPS: gl.constexpr = gl.num_warps()
    FLAT: gl.constexpr = gl.BlockedLayout([1], [32], [WARPS], [0])
    TILE: gl.constexpr = gl.BlockedLayout([1, 4], [4, 8], [WARPS, 1], [1, 0])
    ROWS: gl.constexpr = gl.SliceLayout(1, TILE)
    COLUMNS: gl.constexpr = gl.SliceLayout(0, TILE)
    HEAD: gl.constexpr = gl.BlockedLayout([4], [32], [WARPS], [0])
    TILES: gl.constexpr = GROUP * V // BLOCK_V
    row, key_head = (gl.program_id(0) // KEY_HEADS).to(gl.int64), (gl.program_id(0) % KEY_HEADS).to(gl.int64)

    # Rows past the group's, where that is no power of two, repeat its last.
    pair, rows = gl.arange(0, 2 * K, FLAT), gl.arange(0, BLOCK_G * V, FLAT)
    qk_channels = (pair // K * KEY_HEADS + key_head) * K + pair % K
    members = gl.minimum(rows // V, GROUP - 1)
    v_channels = 2 * KEY_HEADS * K + (key_head * GROUP + members) * V + rows % V
    own_states = states[0] + key_head * (GROUP * V * K)

    if PREFETCH:  # the slot may yet change, which would only waste this
        likely = slot_of(slots, row)
        is_likely, lines = (likely >= 0) & (likely < pool_size), gl.arange(0, BLOCK_G * V * K // 32, FLAT) * 32
        prefetch_l2(own_states + likely * states[1] * 4 + lines, is_likely & (lines < GROUP * V * K))
        _prefetch_conv(conv_states, conv_weight, likely, is_likely, qk_channels, TAPS)
        _prefetch_conv(conv_states, conv_weight, likely, is_likely, v_channels, TAPS)
        prefetch_l2(a_log + key_head * GROUP + members, rows % V == 0)
        prefetch_l2(dt_bias + key_head * GROUP + members, rows % V == 0)
        prefetch_l2(norm_weight + rows % V, rows % 16 == 0)
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)

    # The small loads come first, or they would queue behind the tiles.
    slot, position = slot_of(slots, row), common.position_of(positions, row, 0)
    q_head, k_head = common.of_head(q, row, 0, key_head), common.of_head(k, row, 0, key_head)
    qk = gl.load(gl.where(pair < K, q_head + pair.to(gl.int64) * q[4], k_head + (pair - K).to(gl.int64) * k[4]))
    value = gl.load(common.of_values(v, row, 0, key_head, members, rows % V))
    qk_taps = common.load_taps(conv_weight, conv_bias, qk_channels, True, TAPS)
    v_taps = common.load_taps(conv_weight, conv_bias, v_channels, True, TAPS)
    raw_gates = common.load_gates(a, b, a_log, dt_bias, row, 0, key_head, members, GROUP)
    places = gl.arange(0, BLOCK_G * V, HEAD)
    gate = gl.load(common.of_values(z, row, 0, key_head, gl.minimum(places // V, GROUP - 1), places % V))
    gains = gl.load(norm_weight + places % V)
    writes = (slot >= 0) & (slot < pool_size) & (position >= 0)
    reads = writes & (position != 0)
    qk_window = common.load_window(conv_states, slot, qk_channels, reads, TAPS)
    v_window = common.load_window(conv_states, slot, v_channels, reads, TAPS)
    tile = own_states + slot * states[1] * 4
    tile += gl.arange(0, BLOCK_V, ROWS)[:, None] * K + gl.arange(0, K, COLUMNS)[None, :]
    loaded = ()
    for first in gl.static_range(min(DEPTH, TILES)):
        loaded += (gl.load(tile + first * BLOCK_V * K, reads, other=0.0),)

    qk, qk_window = common.convolved(qk_window, qk, qk_taps, 1, TAPS)
    value, v_window = common.convolved(v_window, value, v_taps, 1, TAPS)
    decay, beta = common.gates(raw_gates, max_beta)
    qk_shared, v_shared, decays, betas = _to_shared(qk), _to_shared(value), _to_shared(decay), _to_shared(beta)
    query, key = qk_shared.slice(0, K).load(COLUMNS), qk_shared.slice(K, K).load(COLUMNS)
    q_factor = scale * inverse_norm(gl.sum(query * query, 0))
    k_factor = inverse_norm(gl.sum(key * key, 0))
    outputs = ()
    for number in gl.static_range(TILES):
        if number + DEPTH < TILES:
            loaded += (gl.load(tile + (number + DEPTH) * BLOCK_V * K, reads, other=0.0),)
        own_v = v_shared.slice(number * BLOCK_V, BLOCK_V).load(ROWS)
        own_beta = betas.slice(number * BLOCK_V, BLOCK_V).load(ROWS)
        state = loaded[number] * decays.slice(number * BLOCK_V, BLOCK_V).load(ROWS)[:, None]
        update = own_beta * k_factor * (own_v - k_factor * gl.sum(state * key[None, :], 1))
        state += update[:, None] * key[None, :]
        gl.store(tile + number * BLOCK_V * K, state, writes)
        outputs += (q_factor * gl.sum(state * query[None, :], 1),)

    shared = gl.allocate_shared_memory(gl.float32, [BLOCK_G * V], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    for part in gl.static_range(TILES):
        shared.slice(part * BLOCK_V, BLOCK_V).store(outputs[part])
    barrier()
    common.store_window(conv_states, slot, qk_channels, qk_window, writes, TAPS)
    common.store_window(conv_states, slot, v_channels, v_window, writes & (rows < GROUP * V), TAPS)
    found = shared.load(HEAD).reshape([BLOCK_G, V])
    unit = found * gl.rsqrt(gl.sum(found * found, 1) * (1.0 / V) + eps)[:, None]
    found = (
        gl.convert_layout(unit.reshape([BLOCK_G * V]), HEAD)
        * gains.to(gl.float32)
        * activated(gate.to(gl.float32), GATE)
    )
    found = result(gl.where(position < 0, 0.0, found), slot, pool_size).to(out.dtype.element_ty)
    gl.store(out + (row * KEY_HEADS + key_head) * (GROUP * V) + places, found, places < GROUP * V)
