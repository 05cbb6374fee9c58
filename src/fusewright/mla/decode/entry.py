"""The arguments that every decode kernel takes, the entry point that hands them to its body, and the launches."""

from collections import namedtuple
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton.language as tl

from fusewright.device.split_kv_config import Schedule
from fusewright.mla.decode.api import Decode
from fusewright.runtime.plan import Plan, Tma
from fusewright.runtime.target import Target


class Spec(NamedTuple):
    """What a kernel is compiled for."""

    format: str
    latent: int
    value_dim: int  # the same, under split_kv's name
    rope: int
    row_bytes: int  # without the scales of "mxfp4"
    page_size: int
    capped: bool
    block_m: int
    block_n: int
    stages: int
    partial_scales: int  # for each row of a partial result. An average of e4m3 numbers fits fp16 with none
    registers: tuple[int, ...]  # of each warp role but the first
    column_groups: int  # of warps, in the ampere kernel
    pdl: bool
    has_fp8: bool
    fnuz_keys: bool  # whether they came as float8_e4m3fnuz
    fnuz_queries: bool


Tensors = namedtuple(
    "Tensors", "q data rope scale q_scale table lengths starts qo_indptr last_page_lengths out lse partials"
)  # the first ten are those of `Decode`
Descriptors = namedtuple("Descriptors", "latent rope scales")  # TMA descriptors with a row for each token, or None
Call = namedtuple("Call", "tensors descriptors strides sizes")  # what a kernel's body gets


class Strides(NamedTuple):
    """Those between a cache's pages and tokens are in bytes; the others are in elements."""

    q_request: int
    q_token: int
    q_head: int
    data_page: int
    data_token: int
    data_column: int
    rope_page: int
    rope_token: int
    rope_column: int
    scale_token: int
    scale_column: int
    table_column: int


class Sizes(NamedTuple):
    """Kernels take these one by one, since Triton would compile anew for 1 or a multiple of 16 inside a tuple."""

    requests: int
    capacity: int
    pages: int
    queries: int  # the tokens of one request, or of a whole ragged batch
    heads: int
    table_row: int  # a stride, like the next two
    page_rows: int  # of the descriptors, between pages
    scale_page: int
    causal: int
    with_lse: int
    min_split_size: int  # this and the next three are as in `Schedule`
    stream_k: int
    splits: int
    requests_each: int
    first_request: int
    sm_scale: float
    soft_cap: float


def _enter(
    tensors, latent_desc, rope_desc, scale_desc, strides,
    requests, capacity, pages, queries, heads, table_row, page_rows, scale_page, causal, with_lse,
    min_split_size, stream_k, splits, requests_each, first_request, sm_scale, soft_cap,
    SPEC: tl.constexpr, BODY: tl.constexpr,
):  # fmt: skip
    sizes = Sizes(
        requests, capacity, pages, queries, heads, table_row, page_rows, scale_page, causal, with_lse,
        min_split_size, stream_k, splits, requests_each, first_request, sm_scale, soft_cap,
    )  # fmt: skip
    BODY(Call(tensors, Descriptors(latent_desc, rope_desc, scale_desc), strides, sizes), SPEC)


def entry_point(jit: Callable[..., Any]) -> Any:
    """`jit` is Triton's or Gluon's. Profilers show a launch under the name of its BODY."""
    return jit(_enter, do_not_specialize=Sizes._fields, repr=lambda launch: launch.constants["BODY"].__name__)


def specialize(call: Decode, target: Target, *, block_m: int, block_n: int, stages: int) -> Spec:
    return Spec(
        format=call.format,
        latent=call.latent_dim,
        value_dim=call.latent_dim,
        rope=call.q.shape[-1] - call.latent_dim,
        row_bytes=sum(part.shape[-1] * part.itemsize for part in (call.data, call.rope) if part is not None),
        page_size=call.page_size,
        capped=call.soft_cap > 0,
        block_m=block_m,
        block_n=block_n,
        stages=stages,
        partial_scales=0 if call.format == "fp8" else 1,
        registers=(),
        column_groups=1,
        pdl=target.has_pdl,
        has_fp8=target.has_fp8,
        fnuz_keys=call.data.dtype == torch.float8_e4m3fnuz,
        fnuz_queries=call.q.dtype == torch.float8_e4m3fnuz,
    )


def _steps(tensor: torch.Tensor) -> list[int]:
    """Its strides, with 0 for the arbitrary ones of dimensions that hold one element."""
    return [stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]


def _cache_strides(tensor: torch.Tensor | None, paged: bool) -> tuple[int, int, int]:
    """Between pages and tokens in bytes, and between columns in elements."""
    if tensor is None:
        return 0, 0, 0
    rows = [step * tensor.itemsize for step in _steps(tensor)[:-1]]
    page, token = rows if len(rows) == 2 else (rows[0], 0) if paged else (0, rows[0])
    return page, token, tensor.stride(-1)


def _strides_and_sizes(call: Decode, schedule: Schedule) -> tuple[Strides, Sizes]:
    q, table, paged = call.q, call.table, call.table is not None
    scale_page, *scale_strides = _cache_strides(call.scale if call.format == "mxfp4" else None, paged)
    strides = Strides._make([
        *[0, *_steps(q)][-4:-1],
        *_cache_strides(call.data, paged),
        *_cache_strides(call.data if call.rope is None else call.rope, paged),
        *scale_strides,
        0 if table is None else table.stride(-1),
    ])  # fmt: skip
    return strides, Sizes(
        requests=call.requests, capacity=call.capacity, pages=len(call.data), queries=q.shape[-3], heads=q.shape[-2],
        table_row=0 if table is None or call.ragged else table.stride(0),
        page_rows=strides.data_page // max(1, strides.data_token), scale_page=scale_page,
        causal=int(call.causal), with_lse=int(call.return_lse), sm_scale=call.sm_scale, soft_cap=call.soft_cap,
        min_split_size=schedule.min_split_size, stream_k=int(schedule.stream_k), splits=schedule.splits,
        requests_each=schedule.requests_each, first_request=0,
    )  # fmt: skip


def launch(
    plan: Plan, call: Decode, schedule: Schedule, spec: Spec, entry: Any,
    decode: dict[str, Any], combine: dict[str, Any], descriptors: tuple[Tma | None, ...] = (None, None, None),
) -> None:  # fmt: skip
    """Adds the decode and, if requests may be split, the combine. Each is given as a BODY and its compiler options."""
    if not call.q.numel():
        return
    names = "lengths", "starts", "qo_indptr", "last_page_lengths"
    indices = {name: plan.contiguous(t) for name in names if (t := getattr(call, name)) is not None}
    partials = plan.empty((schedule.workspace_bytes // 4,), torch.float32)
    lse = plan.outputs[1] if call.return_lse else partials  # then it is never written
    tensors = Tensors._make((*call[:10], plan.outputs[0], lse, partials))._replace(**indices)
    strides, sizes = _strides_and_sizes(call, schedule)
    decode = dict(decode, latent_desc=descriptors[0], rope_desc=descriptors[1], scale_desc=descriptors[2])
    combine = dict(combine, latent_desc=None, rope_desc=None, scale_desc=None)

    rounds = {0: schedule.partitions}  # by first request. A batch that outgrows the workspace takes several
    if not schedule.stream_k:
        step = schedule.partitions // schedule.splits
        rounds = {first: min(step, call.requests - first) * schedule.splits for first in range(0, call.requests, step)}
    for first, partitions in rounds.items():
        scalars = sizes._replace(first_request=first)._asdict()
        for body in (decode, combine) if schedule.workspace_bytes else (decode,):
            grid = schedule.m_blocks, partitions
            plan.launch(entry, grid, tensors=tensors, strides=strides, **scalars, SPEC=spec, **body, pdl=spec.pdl)
