"""The cache's writers and reader, and the merging of partial results."""

import itertools
from functools import partial

import torch

from fusewright import mla
from fusewright.harness.accuracy import CHAIN, Expected, absolute_error, exactly
from fusewright.harness.cases import BenchCase, CheckCase, Contender, Trial, Workload
from fusewright.harness.families.mla.batches import FP8_SCALE, PAGE_SIZE, STORAGE, row_bytes
from fusewright.harness.inputs import BulkInputs, Inputs, random_rotations
from fusewright.mla.rows import reference

LATENT_DIM, ROPE_DIM, WIDTH = 512, 64, 576
STEP_HEADS = 16


def _holding(values: torch.Tensor, storage: str) -> mla.LatentCache:
    format = "native" if storage == "bf16" else storage
    return mla.LatentCache.quantize(values, format, scale=FP8_SCALE if storage == "fp8" else None)


def _copy_of(cache: mla.LatentCache) -> mla.LatentCache:
    return cache[torch.arange(cache.shape[0], device=cache.device)]


def _append_trial(cache: mla.LatentCache, kv: torch.Tensor, slots: torch.Tensor) -> Trial:
    """The whole cache is compared, so a write to any other row fails too."""

    def call() -> dict[str, torch.Tensor]:
        mla.append(cache, kv, slots)
        return {"cache": cache.dequantize()}

    def expect() -> dict[str, Expected]:
        reference.append(written := _copy_of(cache), kv, slots)
        return {"cache": exactly(written.dequantize())}

    return Trial(call, expect)


def _step(inputs: Inputs | BulkInputs, cache: mla.LatentCache, slots: torch.Tensor) -> Contender:
    """q is the tail of a decode query, and the latent and key are the two parts of one projection."""
    draw, tokens = partial(inputs.normal, dtype=torch.bfloat16), len(slots)
    q = draw(tokens, STEP_HEADS, WIDTH)[..., LATENT_DIM:]
    latent, key = draw(tokens, WIDTH).split([LATENT_DIM, ROPE_DIM], dim=-1)
    tensors = q, latent, key, slots, inputs.permutation(4096)[:tokens], random_rotations(inputs, 4096, ROPE_DIM)
    weight = draw(LATENT_DIM)
    step = partial(mla.rope_append, cache, *tensors, style="interleaved", norm_weight=weight)

    def expect() -> dict[str, Expected]:
        rotated = reference.rope_append(written := _copy_of(cache), *tensors, style="interleaved", norm_weight=weight)
        return {"q": Expected(rotated, q.dtype), "cache": Expected(written.dequantize(), torch.float32, CHAIN)}

    return Contender([step], Trial(lambda: {"q": step(), "cache": cache.dequantize()}, expect))


def _small_cache(inputs: Inputs, storage: str, tokens: int) -> tuple[mla.LatentCache, torch.Tensor]:
    """A cache, and slots of which one is to be skipped."""
    slots = inputs.permutation(5 * 16)[:tokens]
    slots[1] = -1
    return _holding(inputs.with_outliers(5, 16, WIDTH), storage), slots


def _check_append(storage: str, inputs: Inputs) -> Trial:
    cache, slots = _small_cache(inputs, storage, 19)
    return _append_trial(cache, inputs.with_outliers(len(slots), WIDTH, dtype=torch.bfloat16), slots)


def _check_gather(storage: str, inputs: Inputs) -> Trial:
    cache, slots = _small_cache(inputs, storage, 19)
    return Trial(
        lambda: {"rows": mla.gather(cache, slots, torch.bfloat16)},
        lambda: {"rows": exactly(reference.gather(cache, slots, torch.bfloat16))},
    )


def _check_step(storage: str, inputs: Inputs) -> Trial:
    return _step(inputs, *_small_cache(inputs, storage, 5)).trial


def _check_merge(inputs: Inputs) -> Trial:
    outs, lses = inputs.with_outliers(3, 5, 4, LATENT_DIM, dtype=torch.bfloat16), inputs.normal(3, 5, 4, std=3)
    lses[0, 1] = lses[:, 2] = -torch.inf
    weights = lses.double().softmax(0).nan_to_num()
    expected = {
        "out": Expected((weights[..., None] * outs).sum(0), outs.dtype),
        "lse": Expected(lses.double().logsumexp(0), torch.float32, measure=absolute_error),
    }
    outs[lses.isneginf()] = torch.nan
    return Trial(lambda: dict(zip(("out", "lse"), mla.merge(outs, lses), strict=True)), lambda: expected)


def _large_cache(inputs: BulkInputs, storage: str, rows: int) -> mla.LatentCache:
    return _holding(inputs.normal(rows // PAGE_SIZE, PAGE_SIZE, WIDTH), storage)


def _bench_append(storage: str, tokens: int, inputs: BulkInputs) -> Workload:
    """Whole pages in shuffled order, as in a prefill."""
    pages = inputs.permutation(tokens // PAGE_SIZE)
    slots = (pages[:, None] * PAGE_SIZE + torch.arange(PAGE_SIZE, device=inputs.device)).flatten()
    first = _large_cache(inputs, storage, tokens)
    nbytes = tokens * (2 * WIDTH + row_bytes(first))
    sets = [(_copy_of(first), inputs.normal(tokens, WIDTH), slots) for _ in range(inputs.copies(nbytes))]
    ours = Contender([partial(mla.append, *arguments) for arguments in sets], _append_trial(*sets[-1]))
    return Workload(ours, nbytes, ceilings=("copy",))


def _bench_step(storage: str, tokens: int, inputs: BulkInputs) -> Workload:
    """One set of inputs serves every call: in a model, the projection has only just written them."""
    cache = _large_cache(inputs, storage, 4096)
    step = _step(inputs, cache, inputs.permutation(4096)[:tokens])
    nbytes = tokens * (4 * STEP_HEADS * ROPE_DIM + 2 * WIDTH + row_bytes(cache))
    return Workload(Contender([*step.calls] * 64, step.trial), nbytes)


CHECKS = [
    *(
        CheckCase(f"{name}/{storage}", f"mla.{name}", partial(build, storage))
        for name, build in {"append": _check_append, "gather": _check_gather, "rope_append": _check_step}.items()
        for storage in STORAGE
    ),
    CheckCase("merge/bf16", "mla.merge", _check_merge),
]
BENCHMARKS = [
    *(BenchCase(f"append/8192/{storage}", partial(_bench_append, storage, 8192)) for storage in STORAGE),
    *(
        BenchCase(f"rope_append/{storage}/{tokens}", partial(_bench_step, storage, tokens))
        for storage, tokens in itertools.product(STORAGE, (1, 16, 64))
    ),
]
