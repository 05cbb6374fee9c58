"""The decode step at dims of 128. A program has one key head of one request, with its GROUP value heads.

A small batch would leave most SMs idle, so with CLUSTER a program has one value head, and a cluster one key head.

Tile: BLOCK_V rows of a state, in registers. Eight threads share a row, so a sum over it takes three shuffles. The loads
    of DEPTH tiles are under way at a time.
Warps: all alike. They make q, k, v and the gates with a thread for each channel, then stream the tiles, and last take a
    head each for the norm.
Shared memory: for each token, q and k; and each row's v, decay, beta and output. 72 KiB at the most.
Barriers: the block's, between shared memory's stores and loads. The cluster's lies between its programs' reads of the
    convolution's state for q and k, and the last program's write.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fusewright.device.cluster import cluster_arrive, cluster_size, cluster_wait
from fusewright.device.pdl import pdl_launch_dependents, pdl_wait
from fusewright.device.prefetch import prefetch_l2
from fusewright.device.versions import barrier
from fusewright.gdn.activations import activated
from fusewright.gdn.chunk.common import inverse_norm
from fusewright.gdn.recurrent.device import result, slot_of
from fusewright.gdn.step import common


@gluon.jit
def _shared(TOKENS: gl.constexpr, WIDTH: gl.constexpr):
    return gl.allocate_shared_memory(gl.float32, [TOKENS, WIDTH], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def _prefetch_conv(conv_states, conv_weight, slot, in_pool, channels, TAPS: gl.constexpr):
    prefetch_l2(conv_weight + channels * TAPS, channels % 8 == 0)
    for column in gl.static_range(TAPS - 1):
        prefetch_l2(common.in_window(conv_states, slot, channels, column), in_pool & (channels % 8 == 0))


@gluon.jit
def _query_and_key(memory, scale, K: gl.constexpr, COLUMNS: gl.constexpr):
    """With the factors that normalise and scale them."""
    query, key = memory.slice(0, K).load(COLUMNS), memory.slice(K, K).load(COLUMNS)
    return query, key, scale * inverse_norm(gl.sum(query * query, 0)), inverse_norm(gl.sum(key * key, 0))


@gluon.jit
def _heads(
    inputs, pools, weights, numbers, out, request_head, first, HEADS: gl.constexpr, BLOCK_H: gl.constexpr,
    TOKENS: gl.constexpr, KEY_HEADS: gl.constexpr, GROUP: gl.constexpr, K: gl.constexpr, V: gl.constexpr,
    TAPS: gl.constexpr, GATE: gl.constexpr, BLOCK_V: gl.constexpr, DEPTH: gl.constexpr, EARLY: gl.constexpr,
    PREFETCH: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    """HEADS of a key head's value heads, from `first` on. Heads past them, up to BLOCK_H, repeat the last."""
    WARPS: gl.constexpr = gl.num_warps()
    FLAT: gl.constexpr = gl.BlockedLayout([1], [32], [WARPS], [0])
    TILE: gl.constexpr = gl.BlockedLayout([1, 4], [4, 8], [WARPS, 1], [1, 0])
    ROWS: gl.constexpr = gl.SliceLayout(1, TILE)
    COLUMNS: gl.constexpr = gl.SliceLayout(0, TILE)
    BY_HEAD: gl.constexpr = gl.BlockedLayout([4], [32], [WARPS], [0])
    TILES: gl.constexpr = HEADS * V // BLOCK_V
    q, k, v, z, a, b, slots, positions = inputs
    conv_states, states, pool_size = pools
    conv_weight, conv_bias, a_log, dt_bias, norm_weight = weights
    scale, max_beta, eps = numbers
    row, key_head = (request_head // KEY_HEADS).to(gl.int64), (request_head % KEY_HEADS).to(gl.int64)
    pair, rows, places = gl.arange(0, 2 * K, FLAT), gl.arange(0, BLOCK_H * V, FLAT), gl.arange(0, BLOCK_H * V, BY_HEAD)
    members, first_head = first + gl.minimum(rows // V, HEADS - 1), key_head * GROUP + first
    qk_channels = (pair // K * KEY_HEADS + key_head) * K + pair % K
    v_channels = 2 * KEY_HEADS * K + (key_head * GROUP + members) * V + rows % V
    own_states = states[0] + first_head * (V * K)

    if PREFETCH:  # the slot may yet change, which would only waste this
        likely = slot_of(slots, row)
        is_likely, lines = (likely >= 0) & (likely < pool_size), gl.arange(0, BLOCK_H * V * K // 32, FLAT) * 32
        _prefetch_conv(conv_states, conv_weight, likely, is_likely, qk_channels, TAPS)
        _prefetch_conv(conv_states, conv_weight, likely, is_likely, v_channels, TAPS)
        prefetch_l2(a_log + key_head * GROUP + members, rows % V == 0)
        prefetch_l2(dt_bias + key_head * GROUP + members, rows % V == 0)
        prefetch_l2(norm_weight + rows % V, rows % 16 == 0)
        prefetch_l2(own_states + likely * states[1] * 4 + lines, is_likely & (lines < HEADS * V * K))
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)

    slot, loaded, tiles = slot_of(slots, row), (), ()
    in_pool = (slot >= 0) & (slot < pool_size)
    tile = own_states + slot * states[1] * 4
    tile += gl.arange(0, BLOCK_V, ROWS)[:, None] * K + gl.arange(0, K, COLUMNS)[None, :]
    for number in gl.static_range(EARLY):
        tiles += (gl.load(tile + number * BLOCK_V * K, in_pool, other=0.0),)
    if EARLY > 0:
        barrier()  # or the assembler holds those loads back until the small ones have come
    gate_members = first + gl.minimum(places // V, HEADS - 1)
    for token in gl.static_range(TOKENS):
        q_head, k_head = common.of_head(q, row, token, key_head), common.of_head(k, row, token, key_head)
        qk = gl.load(gl.where(pair < K, q_head + pair.to(gl.int64) * q[4], k_head + (pair - K).to(gl.int64) * k[4]))
        value = gl.load(common.of_values(v, row, token, key_head, members, rows % V))
        gate = gl.load(common.of_values(z, row, token, key_head, gate_members, places % V))
        raw_gates = common.load_gates(a, b, a_log, dt_bias, row, token, key_head, members, GROUP)
        loaded += ((qk, value, gate, raw_gates, common.position_of(positions, row, token)),)
    qk_taps = common.load_taps(conv_weight, conv_bias, qk_channels, True, TAPS)
    v_taps = common.load_taps(conv_weight, conv_bias, v_channels, True, TAPS)
    gains = gl.load(norm_weight + places % V)
    qk_window = common.load_window(conv_states, slot, qk_channels, in_pool, TAPS)
    v_window = common.load_window(conv_states, slot, v_channels, in_pool, TAPS)
    for number in gl.static_range(EARLY, min(DEPTH, TILES)):
        tiles += (gl.load(tile + number * BLOCK_V * K, in_pool, other=0.0),)

    # Padding gets a decay of 1 and zeros, and a first token a decay of 0.
    queries_and_keys, values = _shared(TOKENS, 2 * K), _shared(TOKENS, BLOCK_H * V)
    decays, betas = _shared(TOKENS, BLOCK_H * V), _shared(TOKENS, BLOCK_H * V)
    for token in gl.static_range(TOKENS):
        qk, value, gate, raw_gates, position = loaded[token]
        qk, qk_window = common.convolved(qk_window, qk, qk_taps, position, TAPS)
        value, v_window = common.convolved(v_window, value, v_taps, position, TAPS)
        decay, beta = common.gates(raw_gates, max_beta)
        queries_and_keys.index(token).store(gl.where(position < 0, 0.0, qk))
        values.index(token).store(gl.where(position < 0, 0.0, value))
        decays.index(token).store(gl.where(position < 0, 1.0, gl.where(position == 0, 0.0, decay)))
        betas.index(token).store(gl.where(position < 0, 0.0, beta))
    barrier()
    common.store_window(conv_states, slot, v_channels, v_window, in_pool & (rows < HEADS * V), TAPS)
    if HEADS < GROUP:
        cluster_arrive()
    else:
        common.store_window(conv_states, slot, qk_channels, qk_window, in_pool, TAPS)

    if TOKENS == 1:
        query, key, q_factor, k_factor = _query_and_key(queries_and_keys.index(0), scale, K, COLUMNS)
    outputs = _shared(TOKENS, BLOCK_H * V)
    for number in gl.static_range(TILES):
        state = tiles[number]
        if number + DEPTH < TILES:
            tiles += (gl.load(tile + (number + DEPTH) * BLOCK_V * K, in_pool, other=0.0),)
        for at in range(TOKENS):
            if TOKENS > 1:
                query, key, q_factor, k_factor = _query_and_key(queries_and_keys.index(at), scale, K, COLUMNS)
            own_value = values.index(at).slice(number * BLOCK_V, BLOCK_V).load(ROWS)
            own_beta = betas.index(at).slice(number * BLOCK_V, BLOCK_V).load(ROWS)
            own_decay = decays.index(at).slice(number * BLOCK_V, BLOCK_V).load(ROWS)[:, None]
            state = state * own_decay if positions is None else gl.where(own_decay == 0, 0.0, state * own_decay)
            update = own_beta * k_factor * (own_value - k_factor * gl.sum(state * key[None, :], 1))
            state += update[:, None] * key[None, :]
            if TOKENS == 1:  # ahead of the next line's barrier
                gl.store(tile + number * BLOCK_V * K, state, in_pool)
            outputs.index(at).slice(number * BLOCK_V, BLOCK_V).store(q_factor * gl.sum(state * query[None, :], 1))
        if TOKENS > 1:
            gl.store(tile + number * BLOCK_V * K, state, in_pool)

    if HEADS < GROUP:
        cluster_wait()
        common.store_window(conv_states, slot, qk_channels, qk_window, in_pool & (first + HEADS == GROUP), TAPS)
    for token in gl.static_range(TOKENS):
        found = outputs.index(token).load(BY_HEAD).reshape([BLOCK_H, V])
        unit = found * gl.rsqrt(gl.sum(found * found, 1) * (1.0 / V) + eps)[:, None]
        gated = gl.convert_layout(unit.reshape([BLOCK_H * V]), BY_HEAD) * gains.to(gl.float32)
        gated = gl.where(loaded[token][4] < 0, 0.0, gated * activated(loaded[token][2].to(gl.float32), GATE))
        target = out + ((row * TOKENS + token) * (KEY_HEADS * GROUP) + first_head) * V + places
        gl.store(target, result(gated, slot, pool_size).to(out.dtype.element_ty), places < HEADS * V)


@gluon.jit(do_not_specialize=["pool_size"])
def step_streamed(
    q, k, v, z, a, b, conv_states, states, slots, positions, conv_weight, conv_bias, a_log, dt_bias, norm_weight, out,
    pool_size, scale, max_beta, eps,
    TOKENS: gl.constexpr, KEY_HEADS: gl.constexpr, GROUP: gl.constexpr, K: gl.constexpr, V: gl.constexpr,
    TAPS: gl.constexpr, GATE: gl.constexpr, BLOCK_G: gl.constexpr, BLOCK_V: gl.constexpr, DEPTH: gl.constexpr,
    EARLY: gl.constexpr, PREFETCH: gl.constexpr, CLUSTER: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    """`states` is a pointer, and the stride between slots in fours."""
    PROGRAMS: gl.constexpr = GROUP if CLUSTER else 1  # of a key head
    inputs, pools = (q, k, v, z, a, b, slots, positions), (conv_states, states, pool_size)
    weights, numbers = (conv_weight, conv_bias, a_log, dt_bias, norm_weight), (scale, max_beta, eps)
    request_head, member = gl.program_id(0) // PROGRAMS, gl.program_id(0) % PROGRAMS
    takes_group = member == 0  # unless the launch has made the cluster
    if CLUSTER:  # noqa: SIM102
        if cluster_size() == GROUP:
            takes_group = member < 0
            _heads(
                inputs, pools, weights, numbers, out, request_head, member, 1, 1,
                TOKENS, KEY_HEADS, GROUP, K, V, TAPS, GATE, BLOCK_V, DEPTH, EARLY, PREFETCH, PDL,
            )  # fmt: skip
    if takes_group:
        _heads(
            inputs, pools, weights, numbers, out, request_head, 0, GROUP, BLOCK_G,
            TOKENS, KEY_HEADS, GROUP, K, V, TAPS, GATE, BLOCK_V, DEPTH, EARLY, PREFETCH, PDL,
        )  # fmt: skip
