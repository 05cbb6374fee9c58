"""The residual sum and RMSNorm in one kernel. A program has one whole row."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fusewright.device.norm import normalized, prefetch_rows, rounded
from fusewright.device.pdl import pdl_launch_dependents, pdl_wait
from fusewright.norm.add_rms.api import AddRms
from fusewright.runtime.plan import Plan
from fusewright.runtime.sizes import padded
from fusewright.runtime.target import Target


@triton.jit
def _row(pointer, offsets, live):
    return tl.load(pointer + offsets, live, other=0.0).to(tl.float32)


@triton.jit
def add_and_normalize(
    residual, update, extra, weight, update_weight, scale, total, out, token_stride, column_stride, eps, multiplier,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, OFFSET: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    offsets, live = token * WIDTH + columns, columns < WIDTH
    if PDL and weight is not None and token == 0:
        prefetch_rows(weight, WIDTH, BLOCK)
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)

    # Every load comes before the first sum, so that their latencies overlap.
    gains = None if weight is None else _row(weight, columns, live)
    update_gains = None if update_weight is None else _row(update_weight, columns, live)
    earlier = None if residual is None else _row(residual, offsets, live)
    x = _row(update, token * token_stride + columns * column_stride, live)
    if extra is not None:
        x = rounded(x + _row(extra, offsets, live), out)
    if update_weight is not None:
        x = rounded(normalized(x, update_gains, eps, out, WIDTH, OFFSET), out)
    x = rounded(x * multiplier, out)
    if residual is not None:
        x = rounded(x + earlier, out)
    if scale is not None:
        x = rounded(x * tl.load(scale).to(tl.float32), out)
    tl.store(total + offsets, x.to(out.dtype.element_ty), live)
    tl.store(out + offsets, normalized(x, gains, eps, out, WIDTH, OFFSET).to(out.dtype.element_ty), live)


class Config(NamedTuple):
    block: int  # holds a whole row
    num_warps: int


def unsupported(call: AddRms, target: Target) -> str | None:
    return None


def choose(call: AddRms, target: Target) -> Config:
    block = padded(call.update.shape[1])
    return Config(block, num_warps=min(16, max(1, block // 256)))


def build(plan: Plan, call: AddRms, config: Config) -> None:
    (tokens, width), (total, out) = call.update.shape, plan.outputs
    rows = {name: getattr(call, name) for name in ("residual", "extra", "weight", "update_weight")}
    dense: dict[str, Any] = {name: None if each is None else plan.contiguous(each) for name, each in rows.items()}
    plan.launch(
        add_and_normalize, (tokens,), num_warps=config.num_warps, pdl=plan.target.has_pdl,
        **dense,
        update=call.update, token_stride=call.update.stride(0), column_stride=call.update.stride(1),
        scale=call.scale, total=total, out=out, eps=call.eps, multiplier=call.multiplier,
        WIDTH=width, BLOCK=config.block, OFFSET=call.offset, PDL=plan.target.has_pdl,
    )  # fmt: skip
