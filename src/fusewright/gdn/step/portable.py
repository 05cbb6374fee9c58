"""The decode step, for any dims. A program has one key head of one request, with its GROUP value heads.

It works in three phases, with fp32 scratch and a barrier between them: the convolution; the rule, on BLOCK_R rows of a
state at a time; and the norm.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fusewright.device.pdl import pdl_launch_dependents, pdl_wait
from fusewright.gdn.activations import activated
from fusewright.gdn.recurrent.device import advance, l2norm, result, slot_of
from fusewright.gdn.step import common
from fusewright.gdn.step.api import Step
from fusewright.runtime.plan import Plan
from fusewright.runtime.sizes import padded
from fusewright.runtime.target import Target


@triton.jit
def _convolve(
    inputs, token_stride, mixed, conv, slot, positions, row, tokens, channels, live,
    WIDTH: tl.constexpr, TAPS: tl.constexpr,
):  # fmt: skip
    """One head's channels, from pointers to its first token, into `mixed` [tokens, WIDTH]."""
    conv_states, conv_weight, conv_bias = conv
    taps = common.load_taps(conv_weight, conv_bias, channels, live, TAPS)
    window = common.load_window(conv_states, slot, channels, live, TAPS)
    for token in range(tokens):
        new = tl.load(inputs + tl.cast(token, tl.int64) * token_stride, live, other=0.0)
        found, window = common.convolved(window, new, taps, common.position_of(positions, row, token), TAPS)
        tl.store(mixed + token * WIDTH, found, live)
    tl.debug_barrier()
    common.store_window(conv_states, slot, channels, window, live, TAPS)


@triton.jit(do_not_specialize=["tokens", "pool_size"])
def step_in_phases(
    q, k, v, z, a, b, conv_states, states, slots, positions, conv_weight, conv_bias, a_log, dt_bias, norm_weight, out,
    scratch, tokens, pool_size, scale, max_beta, eps,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, V: tl.constexpr, TAPS: tl.constexpr,
    GATE: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, BLOCK_R: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    WIDTH: tl.constexpr = 2 * K + 2 * GROUP * V  # a token's scratch: q, k, each v, and each output before the norm
    program = tl.program_id(0).to(tl.int64)
    row, key_head, mixed = program // KEY_HEADS, program % KEY_HEADS, scratch + program * tokens * WIDTH
    lanes, columns = tl.arange(0, BLOCK_V).to(tl.int64), tl.arange(0, BLOCK_K).to(tl.int64)
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    slot, conv = slot_of(slots, row), (conv_states, conv_weight, conv_bias)
    in_pool = (slot >= 0) & (slot < pool_size)
    live_v, live_k = in_pool & (lanes < V), in_pool & (columns < K)

    for part in tl.static_range(2):
        source = k if part else q
        inputs, channels = common.of_head(source, row, 0, key_head) + columns * source[4], key_head * K + columns
        _convolve(
            inputs, source[2], mixed + part * K + columns, conv, slot, positions, row, tokens,
            part * KEY_HEADS * K + channels, live_k, WIDTH, TAPS,
        )  # fmt: skip
    for member in range(GROUP):
        _convolve(
            common.of_values(v, row, 0, key_head, member, lanes), v[2], mixed + 2 * K + member * V + lanes, conv, slot,
            positions, row, tokens, 2 * KEY_HEADS * K + (key_head * GROUP + member) * V + lanes, live_v, WIDTH, TAPS,
        )  # fmt: skip
    tl.debug_barrier()

    for member in range(GROUP):
        for first in range(0, V, BLOCK_R):
            rows = (first + tl.arange(0, BLOCK_R)).to(tl.int64)
            tile = states[0] + slot * states[1] + (key_head * GROUP + member) * states[2]
            tile += rows[:, None] * states[3] + columns[None, :] * states[4]
            live = in_pool & (rows < V)
            state = tl.load(tile, live[:, None] & live_k[None, :], other=0.0)
            for token in range(tokens):
                position, own = common.position_of(positions, row, token), mixed + token * WIDTH
                if position >= 0:
                    query = l2norm(tl.load(own + columns, live_k, other=0.0)) * scale
                    key = l2norm(tl.load(own + K + columns, live_k, other=0.0))
                    value = tl.load(own + 2 * K + member * V + rows, live, other=0.0)
                    loaded = common.load_gates(a, b, a_log, dt_bias, row, token, key_head, member, GROUP)
                    decay, beta = common.gates(loaded, max_beta)
                    state, found = advance(tl.where(position == 0, 0.0, state), query, key, value, decay, beta)
                    tl.store(own + 2 * K + (GROUP + member) * V + rows, found, live)
            tl.debug_barrier()  # several warps may hold one element of a small tile
            tl.store(tile, state, live[:, None] & live_k[None, :])
    tl.debug_barrier()

    gains = tl.load(norm_weight + lanes, lanes < V, other=0.0).to(tl.float32)
    for member in range(GROUP):
        for token in range(tokens):
            is_padding = common.position_of(positions, row, token) < 0
            raw = tl.load(mixed + token * WIDTH + 2 * K + (GROUP + member) * V + lanes, live_v, other=0.0)
            gate = tl.load(common.of_values(z, row, token, key_head, member, lanes), live_v, other=0.0).to(tl.float32)
            gated = raw * tl.rsqrt(tl.sum(raw * raw) * (1.0 / V) + eps) * gains * activated(gate, GATE)
            gated = result(tl.where(is_padding, 0.0, gated), slot, pool_size).to(out.dtype.element_ty)
            tl.store(
                out + (((row * tokens + token) * KEY_HEADS + key_head) * GROUP + member) * V + lanes, gated, lanes < V
            )


class Config(NamedTuple):
    block_k: int  # these two hold a whole head
    block_v: int
    block_r: int
    num_warps: int


def unsupported(call: Step, target: Target) -> str | None:
    return None


def choose(call: Step, target: Target) -> Config:
    block_v, block_k = map(padded, call.states.shape[2:])
    block_r = min(block_v, 8192 // block_k)
    return Config(block_k, block_v, block_r, min(8, max(1, block_k * block_r // 512)))


def build(plan: Plan, call: Step, config: Config) -> None:
    (batch, tokens, key_heads, key_dim), (heads, value_dim) = call.q.shape, call.states.shape[1:3]
    scratch = plan.empty((batch * tokens * 2 * (key_heads * key_dim + heads * value_dim),), torch.float32)
    plan.launch(
        step_in_phases, (batch * key_heads,), num_warps=config.num_warps,
        **common.arguments(plan, call), scratch=scratch, tokens=tokens,
        BLOCK_K=config.block_k, BLOCK_V=config.block_v, BLOCK_R=config.block_r,
    )  # fmt: skip
