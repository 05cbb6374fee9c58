"""What the two forward kernels share: their constants, the start of their warp roles, and reading a normalised tile."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fusewright.trimul.hopper.arithmetic import standardise
from fusewright.trimul.hopper.feed import SUMS, as_operand
from fusewright.trimul.hopper.traffic import BLOCK, receive


class Spec(NamedTuple):
    """The first five fields are as in `config.Buffers`."""

    groups: Any
    pair_slots: Any
    plane_slots: Any
    out_slots: Any
    weight_slots: Any
    sides: Any
    stash: Any
    residual: Any

    def wrapped(self) -> "Spec":
        return Spec._make(map(gl.constexpr, self))


@gluon.jit
def receive_operands(inbox, walk, lap, eps, WIDTH: gl.constexpr, PLANAR: gl.constexpr, DTYPE: gl.constexpr):
    blocks = receive(inbox, walk, lap, SUMS, (WIDTH + BLOCK - 1) // BLOCK, PLANAR, PLANAR)
    blocks, operands = standardise(blocks, eps, WIDTH)[0], ()
    for part in gl.static_range(len(blocks)):
        operands += (as_operand(blocks[part], DTYPE),)
    return operands


@gluon.jit
def _play(ROLE: gl.constexpr, call, feed, own, GROUP: gl.constexpr, W: gl.constexpr, SPEC: gl.constexpr):
    """`warp_specialize` cannot take a function that came as a constant."""
    if GROUP is None:
        ROLE(call, feed, W, SPEC)
    else:
        ROLE(call, feed, own, GROUP, W, SPEC)


@gluon.jit
def start_roles(WORK: gl.constexpr, SUPPLY: gl.constexpr, call, feed, own, W: gl.constexpr, SPEC: gl.constexpr):
    """`own` holds each warpgroup's buffers. Weights that stay are sent by the first warpgroup."""
    if SPEC.weight_slots > 0:
        gl.warp_specialize(
            [
                (_play, (WORK, call, feed, own[0], 0, W, SPEC)),
                (_play, (WORK, call, feed, own[1], 1, W, SPEC)),
                (_play, (SUPPLY, call, feed, (), None, W, SPEC)),
            ],
            [4, 1],
            [240, 24],
        )
    elif SPEC.groups == 2:
        gl.warp_specialize(
            [(_play, (WORK, call, feed, own[0], 0, W, SPEC)), (_play, (WORK, call, feed, own[1], 1, W, SPEC))], [4], [248]
        )
    else:
        gl.warp_specialize(
            [
                (_play, (WORK, call, feed, own[0], 0, W, SPEC)),
                (_play, (WORK, call, feed, own[1], 1, W, SPEC)),
                (_play, (WORK, call, feed, own[2], 2, W, SPEC)),
            ],
            [4, 4],
            [168, 168],
        )
