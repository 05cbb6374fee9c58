"""The rule for a few tokens. A program holds BLOCK_V rows of one head's state in registers."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fusewright.device.pdl import pdl_launch_dependents, pdl_wait
from fusewright.gdn.recurrent.api import RECURRENT, Recurrent
from fusewright.gdn.recurrent.device import advance, l2norm, result, slot_of, view
from fusewright.runtime.plan import Plan
from fusewright.runtime.sizes import ceil_div, padded
from fusewright.runtime.target import Target


@triton.jit
def _head(source, row, token, head):
    return source[0] + row * source[1] + tl.cast(token, tl.int64) * source[2] + head * source[3]


@triton.jit
def _vector(source, row, token, head, columns, WIDTH: tl.constexpr):
    pointers = _head(source, row, token, head) + columns.to(tl.int64) * source[4]
    return tl.load(pointers, columns < WIDTH, other=0.0).to(tl.float32)


@triton.jit(do_not_specialize=["tokens", "pool_size"])
def recurrent_rule(
    q, k, v, g, beta, states, slots, out, tokens, pool_size, scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, V: tl.constexpr, L2NORM: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    BLOCKS: tl.constexpr = (V + BLOCK_V - 1) // BLOCK_V
    program = tl.program_id(0)
    row, head = (program // (BLOCKS * HEADS)).to(tl.int64), (program // BLOCKS % HEADS).to(tl.int64)
    rows, columns = program % BLOCKS * BLOCK_V + tl.arange(0, BLOCK_V), tl.arange(0, BLOCK_K)
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    slot = slot_of(slots, row)
    tile = states[0] + slot * states[1] + head * states[2]
    tile += rows[:, None].to(tl.int64) * states[3] + columns[None, :].to(tl.int64) * states[4]
    live = (slot >= 0) & (slot < pool_size) & (rows < V)[:, None] & (columns < K)[None, :]
    state = tl.load(tile, live, other=0.0)
    for token in range(tokens):
        query, key = (
            _vector(q, row, token, head // GROUP, columns, K),
            _vector(k, row, token, head // GROUP, columns, K),
        )
        value, decay = _vector(v, row, token, head, rows, V), tl.exp(tl.load(_head(g, row, token, head)).to(tl.float32))
        strength = tl.load(_head(beta, row, token, head)).to(tl.float32)
        if L2NORM:
            query, key = l2norm(query), l2norm(key)
        state, found = advance(state, query, key, value, decay, strength)
        found = result(found * scale, slot, pool_size).to(out.dtype.element_ty)
        tl.store(out + ((row * tokens + token) * HEADS + head) * V + rows, found, rows < V)
    tl.store(tile, state, live)


class Config(NamedTuple):
    block_k: int  # holds a whole row
    block_v: int
    num_warps: int


def unsupported(call: Recurrent, target: Target) -> str | None:
    return None


def choose(call: Recurrent, target: Target) -> Config:
    block_v = padded(call.v.shape[3]) if target.vendor == "interpreter" else 4
    return Config(padded(call.q.shape[3]), block_v, 1)


def build(plan: Plan, call: Recurrent, config: Config) -> None:
    (batch, tokens, heads, value_dim), (key_heads, key_dim) = call.v.shape, call.q.shape[2:]
    views: dict[str, Any] = {name: view(getattr(call, name)) for name in RECURRENT.tensor_names}
    plan.launch(
        recurrent_rule, (batch * heads * ceil_div(value_dim, config.block_v),),
        num_warps=config.num_warps, pdl=plan.target.has_pdl,
        **views, out=plan.outputs[0], tokens=tokens, pool_size=len(call.states), scale=call.scale,
        HEADS=heads, GROUP=heads // key_heads, K=key_dim, V=value_dim, L2NORM=call.l2norm,
        BLOCK_K=config.block_k, BLOCK_V=config.block_v, PDL=plan.target.has_pdl,
    )  # fmt: skip
