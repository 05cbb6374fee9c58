"""The decode step, for any dims and up to 8 tokens.

A program has one key head of one request. It takes the value heads in turn, each with its whole state in registers.
"""

from typing import NamedTuple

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


@triton.jit(do_not_specialize=["tokens", "pool_size"])
def step_by_heads(
    q, k, v, z, a, b, conv_states, states, slots, positions, conv_weight, conv_bias, a_log, dt_bias, norm_weight, out,
    tokens, pool_size, scale, max_beta, eps,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, V: tl.constexpr, TAPS: tl.constexpr,
    GATE: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    row, key_head = (tl.program_id(0) // KEY_HEADS).to(tl.int64), (tl.program_id(0) % KEY_HEADS).to(tl.int64)
    rows, columns = tl.arange(0, BLOCK_V).to(tl.int64), tl.arange(0, BLOCK_K).to(tl.int64)
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    slot = slot_of(slots, row)
    in_pool = (slot >= 0) & (slot < pool_size)
    live_v, live_k = in_pool & (rows < V), in_pool & (columns < K)
    q_channels, k_channels = key_head * K + columns, (KEY_HEADS + key_head) * K + columns
    q_taps = common.load_taps(conv_weight, conv_bias, q_channels, live_k, TAPS)
    k_taps = common.load_taps(conv_weight, conv_bias, k_channels, live_k, TAPS)
    gains = tl.load(norm_weight + rows, rows < V, other=0.0).to(tl.float32)

    for member in range(GROUP):
        head = key_head * GROUP + member
        v_channels = 2 * KEY_HEADS * K + head * V + rows
        v_taps = common.load_taps(conv_weight, conv_bias, v_channels, live_v, TAPS)
        q_window = common.load_window(conv_states, slot, q_channels, live_k, TAPS)
        k_window = common.load_window(conv_states, slot, k_channels, live_k, TAPS)
        v_window = common.load_window(conv_states, slot, v_channels, live_v, TAPS)
        tile = (
            states[0] + slot * states[1] + head * states[2] + rows[:, None] * states[3] + columns[None, :] * states[4]
        )
        state = tl.load(tile, live_v[:, None] & live_k[None, :], other=0.0)
        for token in range(tokens):
            position = common.position_of(positions, row, token)
            query = tl.load(common.of_head(q, row, token, key_head) + columns * q[4], live_k, other=0.0)
            key = tl.load(common.of_head(k, row, token, key_head) + columns * k[4], live_k, other=0.0)
            value = tl.load(common.of_values(v, row, token, key_head, member, rows), live_v, other=0.0)
            gate = tl.load(common.of_values(z, row, token, key_head, member, rows), live_v, other=0.0)
            loaded = common.load_gates(a, b, a_log, dt_bias, row, token, key_head, member, GROUP)
            decay, beta = common.gates(loaded, max_beta)
            query, q_window = common.convolved(q_window, query, q_taps, position, TAPS)
            key, k_window = common.convolved(k_window, key, k_taps, position, TAPS)
            value, v_window = common.convolved(v_window, value, v_taps, position, TAPS)
            state, found = tl.where(position == 0, 0.0, state), tl.zeros([BLOCK_V], tl.float32)
            if position >= 0:
                state, found = advance(state, l2norm(query) * scale, l2norm(key), value, decay, beta)
                factor = tl.rsqrt(tl.sum(found * found) * (1.0 / V) + eps)
                found *= factor * gains * activated(gate.to(tl.float32), GATE)
            target = out + ((row * tokens + token) * (KEY_HEADS * GROUP) + head) * V + rows
            tl.store(target, result(found, slot, pool_size).to(out.dtype.element_ty), rows < V)
        tl.debug_barrier()
        tl.store(tile, state, live_v[:, None] & live_k[None, :])
        common.store_window(conv_states, slot, v_channels, v_window, live_v, TAPS)
        common.store_window(conv_states, slot, q_channels, q_window, live_k & (member == GROUP - 1), TAPS)
        common.store_window(conv_states, slot, k_channels, k_window, live_k & (member == GROUP - 1), TAPS)


class Config(NamedTuple):
    block_k: int  # these two hold a whole state
    block_v: int
    num_warps: int


def unsupported(call: Step, target: Target) -> str | None:
    return None


def choose(call: Step, target: Target) -> Config:
    block_v, block_k = map(padded, call.states.shape[2:])
    return Config(block_k, block_v, min(16, max(1, block_k * block_v // 1024)))


def build(plan: Plan, call: Step, config: Config) -> None:
    plan.launch(
        step_by_heads, (len(call.q) * call.q.shape[2],), num_warps=config.num_warps,
        **common.arguments(plan, call), tokens=call.q.shape[1], BLOCK_K=config.block_k, BLOCK_V=config.block_v,
    )  # fmt: skip
