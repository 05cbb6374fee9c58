"""Turns the shapes of a decode call into its launches."""

import math
from collections.abc import Callable
from typing import Any

import torch

from fusewright.mla import call, config, reference
from fusewright.mla.cache import LatentCache
from fusewright.mla.call import Inputs, Options
from fusewright.runtime import backends
from fusewright.runtime.plans import Plan
from fusewright.runtime.target import Target, target_of

OPERATOR = "mla.decode"
WORKSPACE_BYTES = 64 * 2**20
MOST_WORKERS = 65_535  # a grid's second dimension


def _is_aligned(tensor: torch.Tensor, unit: int = 16) -> bool:
    """Whether rows are contiguous and start at multiples of `unit` bytes."""
    steps = [stride * tensor.itemsize for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
    return tensor.stride(-1) == 1 and all(step % unit == 0 for step in (tensor.data_ptr(), *steps[:-1]))


def _hopper_obstacle(cache: LatentCache) -> str | None:
    if (cache.latent_dim, cache.rope_dim) not in config.HOPPER_WIDTHS:
        accepted = ", ".join(f"{latent}+{rope}" for latent, rope in config.HOPPER_WIDTHS)
        return f"the cache has {cache.latent_dim}+{cache.rope_dim} columns; accepted: {accepted}"
    unit = 8 if (cache.format, cache.latent_dim) == ("fp8_block", 256) else 16  # its two scales take 8 bytes
    if not _is_aligned(cache.data, unit) or (cache.rope is not None and cache.rope_dim and not _is_aligned(cache.rope)):
        return f"the cache's rows must be contiguous and start at multiples of {unit} bytes"
    return None


def _shape(inputs: Inputs, options: Options, cache: LatentCache) -> config.Shape:
    q = inputs.q
    tokens = q.shape[1] if not inputs.ragged else options.max_seqlen_q or -(-len(q) // max(1, inputs.requests))
    keys = {"native": cache.data.dtype, "fp8": inputs.out_dtype}.get(cache.format, torch.bfloat16)
    return config.Shape(
        format=cache.format,
        latent=cache.latent_dim,
        rope=cache.rope_dim,
        query_rows=tokens * q.shape[-2],
        mixed=keys != inputs.out_dtype,
        requests=inputs.requests,
        capacity=inputs.capacity,
        ragged=inputs.ragged,
        batch_invariant=options.batch_invariant,
        num_splits=options.num_splits,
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


def _preparation(inputs: Inputs, target: Target, hopper: bool) -> Callable[[Inputs], Inputs] | None:
    """Copies the small tensors that the kernels cannot read in place. None if there is nothing to do."""
    changes: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {}
    for name in ("lengths", "starts", "qo_indptr", "last_page_lengths"):
        if (tensor := getattr(inputs, name)) is not None and not tensor.is_contiguous():
            changes[name] = torch.Tensor.contiguous
    if not _is_aligned(inputs.q) and (hopper or inputs.q.stride(-1) != 1):
        changes["q"] = lambda q: q.clone(memory_format=torch.contiguous_format)
    # A kernel that names e4m3 does not compile for a GPU without it.
    as_bytes = [name for name in ("q", "data", "rope") if getattr(getattr(inputs, name), "itemsize", 0) == 1]

    def prepare(inputs: Inputs) -> Inputs:
        inputs = inputs._replace(**{name: change(getattr(inputs, name)) for name, change in changes.items()})
        if hopper:
            return inputs
        return inputs._replace(**{name: getattr(inputs, name).view(torch.uint8) for name in as_bytes})

    return prepare if changes or (as_bytes and not hopper) else None


def _kernels(tiling: config.Tiling, latent: int) -> tuple[Any, list[tuple[Any, dict[str, int]]]]:
    """The entry point, and the bodies of the decode and of the merge with their compiler options."""
    if tiling.kernel == "portable":
        from fusewright.mla import portable

        options = dict(num_warps=4 if tiling.rows * latent <= 8192 else 8, num_stages=tiling.stages)
        return portable.entry, [(portable.mla_decode_portable, options), (portable.mla_merge_portable, dict(num_warps=8))]

    from fusewright.mla.hopper import entry, merge, narrow, wide

    body = wide.mla_decode_wide if tiling.kernel == "wide" else narrow.mla_decode_narrow
    # With 16 rows the decode leaves a quarter of the registers free, so that the merge can start up beside it.
    return entry, [(body, dict(maxnreg=168 if tiling.rows == 32 else 128)), (merge.mla_merge, dict(maxnreg=config.X.mr, num_warps=config.X.mw))]


def _launches(
    inputs: Inputs, options: Options, shape: config.Shape, chosen: config.Config, target: Target, slot_bytes: int
) -> tuple[list[Any], int]:
    """The launches in order, and how many slots of partial results they need."""
    from fusewright.mla.entry import Sizes, Spec, Strides
    from fusewright.runtime.launch import Launch

    q, table, tiling, paged = inputs.q, inputs.table, chosen.tiling, inputs.table is not None
    overlap = target.has_dependent_launch and config.X.pdl > 0
    spec = Spec(
        shape.format, shape.latent, shape.rope, inputs.page_size, options.soft_cap > 0, tiling.rows, tiling.tokens, tiling.stages,
        overlap, target.has_fp8, config.X,
    ).wrapped()  # fmt: skip
    scale_page, *scale_strides = _cache_strides(inputs.scale if shape.format == "mxfp4" else None, paged)
    strides = Strides(
        *[0, *_steps(q)][-4:-1],
        *_cache_strides(inputs.data, paged),
        *_cache_strides(inputs.data if inputs.rope is None else inputs.rope, paged),
        *scale_strides,
        0 if table is None else table.stride(-1),
    )
    sizes = Sizes(
        requests=shape.requests,
        capacity=shape.capacity,
        pages=len(inputs.data),
        queries=q.shape[-3],
        heads=q.shape[-2],
        table_row=0 if table is None or shape.ragged else table.stride(0),
        scale_page=scale_page,
        causal=int(options.causal),
        least_span=chosen.least_span,
        pieces=chosen.pieces,
        first_request=0,
        sm_scale=float(options.sm_scale),
        soft_cap=float(options.soft_cap),
    )

    if chosen.pieces:  # requests are independent, so a batch too large for the workspace goes in several rounds
        most = MOST_WORKERS if chosen.pieces == 1 else min(MOST_WORKERS, WORKSPACE_BYTES // slot_bytes)
        step = max(1, most // chosen.pieces)
        rounds = {first: min(step, shape.requests - first) * chosen.pieces for first in range(0, shape.requests, step)}
        slots = rounds[0] if chosen.pieces > 1 else 0
    else:
        rounds, slots = {0: chosen.workers}, 2 * chosen.workers if chosen.workers > 1 else 0

    entry, bodies = _kernels(tiling, shape.latent)
    launches = [
        Launch(
            entry, q.device, (chosen.groups, workers), strides, *sizes._replace(first_request=first), spec, body,
            launch_pdl=overlap, **compiler_options,
        )
        for first, workers in rounds.items()
        for body, compiler_options in bodies[: 2 if slots and config.X.merge else 1]
    ]  # fmt: skip
    return launches, slots


def make_plan(inputs: Inputs, options: Options) -> Plan:
    cache = call.validate(inputs, options)
    device = inputs.q.device
    backend = backends.select(OPERATOR, device, tuned=True, obstacle=_hopper_obstacle(cache))
    target = target_of(device)
    if backend == "reference" or target is None:
        dispatch = backends.Dispatch(OPERATOR, backend, "reference")
        return Plan(dispatch, lambda *tensors: reference.decode(Inputs(*tensors), options))

    from fusewright.mla.entry import Tensors

    shape = _shape(inputs, options, cache)
    chosen = config.choose(shape, target, backend == "hopper")
    prepare = _preparation(inputs, target, backend == "hopper")
    # An average of e4m3 numbers fits fp16 with bits to spare.
    partial_dtype = torch.float16 if cache.format == "fp8" and config.X.half else torch.float32
    slot_size = chosen.groups * chosen.tiling.rows * (cache.latent_dim + 4)
    lse_shape, out_dtype = tuple(inputs.q.shape[:-1]), inputs.out_dtype
    out_shape = (*lse_shape, cache.latent_dim)
    launches, slots = [], 0
    if math.prod(lse_shape):
        prepared = prepare(inputs) if prepare else inputs
        launches, slots = _launches(prepared, options, shape, chosen, target, slot_size * partial_dtype.itemsize)

    def run(*tensors: Any) -> tuple[torch.Tensor, torch.Tensor]:
        out = torch.empty(out_shape, dtype=out_dtype, device=device)
        lse = torch.empty(lse_shape, dtype=torch.float32, device=device)
        partials = torch.empty(slots * slot_size, dtype=partial_dtype, device=device)
        arguments = Tensors(*(prepare(Inputs(*tensors)) if prepare else tensors), out, lse, partials)
        for launch in launches:
            launch(arguments)
        return out, lse

    return Plan(backends.Dispatch(OPERATOR, backend, chosen.tiling.kernel, chosen), run)
