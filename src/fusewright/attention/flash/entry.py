"""The arguments that every attention kernel takes, and the one entry point that hands them to a kernel's body."""

from collections.abc import Callable
from typing import Any, NamedTuple

import triton.language as tl


class Spec(NamedTuple):
    """What a kernel is compiled for. The Hopper kernels have more fields."""

    dim: int
    value_dim: int
    width: int
    value_width: int
    capped: bool
    large_cap: bool
    keeps_keys: bool
    block_m: int
    block_n: int
    pdl: bool  # whether it may start up before the kernel ahead has ended


class Tensors(NamedTuple):
    """Those that a kernel does not use are None. Only the first four may have gaps."""

    q: Any = None
    k: Any = None
    v: Any = None
    d_out: Any = None
    out: Any = None
    lse: Any = None
    d_lse: Any = None
    lse_log2: Any = None  # this and the next are [batch, heads, queries rounded up to whole tiles]
    delta: Any = None
    dq: Any = None
    dk: Any = None
    dv: Any = None
    dq_sums: Any = None
    d_scores: Any = None
    sinks: Any = None  # this and the next three are empty where `Sizes` says that there are none
    bounds: Any = None
    by_query: Any = None
    by_key: Any = None
    counter: Any = None  # of the blocks that have been taken
    query_marks: Any = None  # this and the next say which blocks are not finite; see `common.mark_place`
    key_marks: Any = None


class Strides(NamedTuple):
    """Each is (batch, token, head) in bytes: always multiples of 16, so that Triton compiles once for all."""

    q: Any = None
    k: Any = None
    v: Any = None
    d_out: Any = None


class Sizes(NamedTuple):
    """Kernels take these one by one, since Triton would compile anew for 1 or a multiple of 16 inside a tuple."""

    heads: int
    group: int  # query heads for each KV head
    queries: int
    keys: int
    diagonal: int  # row r sees no key after r + diagonal
    masked: int
    mask_batch_step: int  # between the masks of two sequences, in masks
    mask_group: int  # query heads for each mask head
    with_sinks: int
    sm_scale: float
    cap_scale: float  # turns q · k into log2(exp(2x)), for the soft cap's tanh(x)
    scale_log2: float  # turns q · k, or that tanh, into a score in base 2
    first_head: int  # of a launch, counting the heads of all sequences; KV heads in a kernel that keeps keys
    head_count: int
    blocks: int  # of each head
    section: int  # heads whose blocks are dealt out together, the longest first


class Descriptors(NamedTuple):
    """TMA descriptors. Each matrix has one for each part of its columns, or None in its place."""

    q: Any
    k: Any
    v: Any
    d_out: Any
    lse_log2: Any
    delta: Any
    d_scores: Any


class Call(NamedTuple):
    tensors: Any
    strides: Any
    descs: Any
    sizes: Any


SHARED_FIELDS = Spec._fields[: Spec._fields.index("keeps_keys")]
DESCRIPTOR_NAMES = tuple(f"{name}_desc" for name in "q q_tail k k_tail v d_out lse delta scores".split())


def _enter(
    tensors, strides, q_desc, q_tail_desc, k_desc, k_tail_desc, v_desc, d_out_desc, lse_desc, delta_desc, scores_desc,
    heads, group, queries, keys, diagonal, masked, mask_batch_step, mask_group, with_sinks,
    sm_scale, cap_scale, scale_log2, first_head, head_count, blocks, section, SPEC: tl.constexpr, BODY: tl.constexpr,
):  # fmt: skip
    sizes = Sizes(
        heads, group, queries, keys, diagonal, masked, mask_batch_step, mask_group, with_sinks,
        sm_scale, cap_scale, scale_log2, first_head, head_count, blocks, section,
    )  # fmt: skip
    if k_tail_desc is None:
        descs = Descriptors((q_desc,), (k_desc,), (v_desc,), (d_out_desc,), lse_desc, delta_desc, scores_desc)
    else:
        descs = Descriptors(
            (q_desc, q_tail_desc), (k_desc, k_tail_desc), (v_desc,), (d_out_desc,), lse_desc, delta_desc, scores_desc
        )
    BODY(Call(tensors, strides, descs, sizes), SPEC)


def entry_point(jit: Callable[..., Any]) -> Any:
    """`jit` is Triton's or Gluon's. Profilers show a launch under the name of its BODY."""
    return jit(_enter, do_not_specialize=Sizes._fields, repr=lambda launch: launch.constants["BODY"].__name__)
