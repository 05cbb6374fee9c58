"""Times each operator's first call, in a process of its own and with an empty compiler cache.

    python benchmarks/first_call.py --json benchmarks/results/first_call.json
    python benchmarks/first_call.py --warmup -k moe.experts/64

The time includes importing Triton, but not importing torch or starting CUDA. Without a GPU the kernels are compiled for
sm_90 and not run, and the figure is CPU time.
"""

import contextlib
import json
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch
import typer
from torch import Tensor

import fusewright
from fusewright import attention, gdn, mla, moe, pairformer, rope, trimul
from fusewright.harness import cases, environment
from fusewright.runtime.target import SM_90

MAX_SECONDS = 10
EXPERTS, TOP_K, HIDDEN, INNER = 128, 8, 2048, 768  # of Qwen3-30B-A3B
PAGES, PAGE, WIDTH = 64, 64, 576
Step = Callable[[int], Any]  # from a batch size, or a length, to the result of a call

app = typer.Typer(add_completion=False)


def values(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=environment.default_device())


def indices(*shape: int, value: int = 0) -> Tensor:
    return values(*shape, dtype=torch.int32).fill_(value)


def empty_cache(format: str, *shape: int) -> mla.LatentCache:
    return mla.LatentCache.empty((*shape, WIDTH), format, device=environment.default_device())


def packed(*shape: int) -> moe.PackedWeight:
    like = moe.PackedWeight.zeros(shape)
    return moe.PackedWeight(*(values(*part.shape, dtype=part.dtype) for part in (like.codes, like.factors)), shape)


def decode(format: str, heads: int = 16) -> Step:
    cache = empty_cache(format, PAGES, PAGE)
    return lambda batch: mla.decode(
        values(batch, 1, heads, WIDTH), cache, indices(batch, value=999), sm_scale=0.1, page_table=indices(batch, PAGES)
    )


def decode_ragged() -> Step:
    cache, offsets = empty_cache("fp8", PAGES * PAGE), indices(PAGES * PAGE, value=1).cumsum(0) - 1
    return lambda batch: mla.decode_ragged(values(batch, 16, WIDTH), cache, *[offsets[: batch + 1]] * 2, sm_scale=0.1)


def cache_rows(operator: str) -> Step:
    cache, table = empty_cache("fp8", PAGES, PAGE), values(4096, 64, dtype=torch.float32)
    return {
        "append": lambda n: mla.append(cache, values(n, WIDTH), indices(n)),
        "gather": lambda n: mla.gather(cache, indices(n)),
        "rope_append": lambda n: mla.rope_append(
            cache, values(n, 16, 64), values(n, 512), values(n, 64), indices(n), indices(n), table, style="interleaved"
        ),
    }[operator]


def merge() -> Step:
    return lambda tokens: mla.merge(values(2, tokens, 16, 512), values(2, tokens, 16, dtype=torch.float32))


def rotate() -> Step:
    table = values(4096, 128, dtype=torch.float32)
    return lambda tokens: rope.rotate(values(tokens, 32, 128), indices(tokens), table, style="halves")


def dense_weight(operator: str) -> Step:
    weight = packed(4096, HIDDEN)
    return {
        "linear": lambda tokens: moe.linear(values(tokens, HIDDEN), weight),
        "embedding": lambda tokens: moe.embedding(indices(tokens), weight),
    }[operator]


def expert_layer(operator: str, training: bool = False) -> Step:
    gate, down = packed(EXPERTS, INNER, HIDDEN), packed(EXPERTS, HIDDEN, INNER)
    return {
        "route": lambda n: moe.route(values(n, EXPERTS).zero_(), TOP_K),
        "indexed_linear": lambda n: moe.indexed_linear(values(n, HIDDEN), gate, indices(n)),
        "indexed_mlp": lambda n: moe.indexed_mlp(values(n, HIDDEN), gate, gate, down, indices(n)),
        "experts": lambda n: moe.experts(
            values(n, HIDDEN).requires_grad_(training), gate, gate, down, indices(n, TOP_K), values(n, TOP_K)
        ),
    }[operator]


def prepare_mask() -> Step:
    return lambda length: attention.IntervalMask.from_flashmask(indices(1, 1, length, 1, value=length), causal=True)


def attend(dim: int) -> Step:
    return lambda length: attention.attention(
        *(values(1, length, heads, dim).requires_grad_() for heads in (8, 2, 2)), causal=True
    )


def kv_cache(operator: str) -> Step:
    caches, table = values(2, PAGES, 16, 4, 128), values(4096, 128, dtype=torch.float32)
    return {
        "decode": lambda n: attention.decode(
            values(n, 1, 32, 128), *caches, indices(n, value=999), page_table=indices(n, PAGES)
        ),
        "append": lambda n: attention.append(
            values(n, 32, 128), *values(2, n, 4, 128), *caches, indices(n, value=-1), indices(n), table
        ),
    }[operator]


def triangles(dim: int, dtype: torch.dtype = torch.bfloat16) -> Step:
    layer = trimul.TriangleMultiplication(dim, device=environment.default_device(), dtype=dtype)
    return lambda length: layer(values(1, length, length, dim, dtype=dtype), values(1, length, length))


def pair_layer(name: str) -> Step:
    def step(length: int) -> torch.Tensor:
        pair, square = values(1, length, length, 128).requires_grad_(), values(128, 128)
        if name == "pair_bias":
            return pairformer.pair_bias(pair, values(16, 128))
        if name == "pair_transition":
            up, out, gate = values(512, 128), values(128, 512), values(512, 128)
            return pairformer.pair_transition(pair, pairformer.TransitionWeights(up, out, gate))
        weights = pairformer.AttentionWeights(square, square, square, square, values(4, 128), square)
        return pairformer.triangle_attention_layer(pair, weights, values(1, length, length))

    return step


def triangle_attention() -> Step:
    def step(length: int) -> torch.Tensor:
        q, k, v = (values(1, length, 4, length, 32).requires_grad_() for _ in "qkv")
        return pairformer.triangle_attention(q, k, v, values(1, 1, 4, length, length), values(1, length, 1, 1, length))

    return step


def delta_net(operator: str) -> Step:
    wide = partial(values, dtype=torch.float32)
    taps, gains = values(8192, 4).requires_grad_(), values(128).requires_grad_()
    weights = dict(conv_weight=taps.detach(), norm_weight=gains.detach(), a_log=wide(32), dt_bias=wide(32))

    def heads(*rows: int) -> list[Tensor]:
        return [values(*rows, count, 128) for count in (16, 16, 32)]

    return {
        "chunk": lambda n: gdn.chunk(*(t.requires_grad_() for t in heads(1, n)), wide(1, n, 32), wide(1, n, 32))[0],
        "recurrent": lambda n: gdn.recurrent(*heads(n, 1), *wide(2, n, 1, 32), wide(n, 32, 128, 128), None),
        "step": lambda n: gdn.step(
            *heads(n, 1), values(n, 1, 32, 128), *values(2, n, 1, 32), values(n, 8192, 3), wide(n, 32, 128, 128), None,
            **weights,
        ),
        "conv": lambda n: gdn.conv(values(1, n, 8192), taps)[0],
        "gated_norm": lambda n: gdn.gated_norm(*values(2, n, 32, 128), gains),
    }[operator]  # fmt: skip


class Case(NamedTuple):
    make: Callable[[], Step]
    size: int  # of the first call, and the largest for a warm-up


CASES = {
    **{f"mla.decode/{name}": Case(partial(decode, name), 64) for name in ("native", "fp8", "fp8_block", "mxfp4")},
    "mla.decode/128-heads": Case(partial(decode, "native", 128), 64),
    "mla.decode_ragged": Case(decode_ragged, 64),
    **{f"mla.{name}": Case(partial(cache_rows, name), 256) for name in ("append", "gather", "rope_append")},
    "mla.merge": Case(merge, 64),
    "rope.rotate": Case(rotate, 256),
    **{f"moe.{name}": Case(partial(dense_weight, name), 256) for name in ("linear", "embedding")},
    **{f"moe.{name}": Case(partial(expert_layer, name), 256) for name in ("route", "indexed_linear", "indexed_mlp")},
    **{f"moe.experts/{tokens}": Case(partial(expert_layer, "experts"), tokens) for tokens in (1, 64, 4096)},
    "moe.experts/training": Case(partial(expert_layer, "experts", training=True), 512),
    "attention.IntervalMask": Case(prepare_mask, 1024),
    **{f"attention.attention/{dim}": Case(partial(attend, dim), 1024) for dim in (64, 128, 256)},
    **{f"attention.{name}": Case(partial(kv_cache, name), 64) for name in ("decode", "append")},
    **{f"trimul/{dim}": Case(partial(triangles, dim), 64) for dim in (128, 256)},
    "trimul/128-fp32": Case(partial(triangles, 128, torch.float32), 64),
    "pairformer.triangle_attention": Case(triangle_attention, 64),
    **{
        f"pairformer.{name}": Case(partial(pair_layer, name), 64)
        for name in ("triangle_attention_layer", "pair_transition", "pair_bias")
    },
    **{f"gdn.{name}": Case(partial(delta_net, name), 1024) for name in ("chunk", "conv", "gated_norm")},
    **{f"gdn.{name}": Case(partial(delta_net, name), 64) for name in ("recurrent", "step")},
}


def differentiate(result: Any) -> None:
    result.backward(torch.empty_like(result))


def both_ways(step: Step, size: int) -> None:
    if getattr(result := step(size), "requires_grad", False):
        differentiate(result)


def _now() -> float:
    if not torch.cuda.is_available():
        return sum(os.times()[:4])  # with the assembler, which is a child process
    torch.cuda.synchronize()
    return time.perf_counter()


def _timed(call: Callable[[], Any]) -> tuple[float, Any]:
    start, result = _now(), call()
    return _now() - start, result


def _warmup(step: Step, sizes: Sequence[int], cache: Path) -> dict[str, Any]:
    seconds, kernels = _timed(lambda: fusewright.warmup(partial(both_ways, step), sizes))
    ready = set(cache.iterdir())
    slowest = max(_timed(partial(both_ways, step, size))[0] for size in sizes)
    return dict(warmup=seconds, kernels=len(kernels), slowest_call=slowest, late_builds=len({*cache.iterdir()} - ready))


def measure(name: str, warm: bool) -> dict[str, Any]:
    """Must be the first use of Triton in its process."""
    step, size = CASES[name].make(), CASES[name].size
    differentiate((values(8, 8).requires_grad_() @ values(8, 8)).sin())  # starts CUDA, its BLAS and autograd
    with tempfile.TemporaryDirectory() as cache, contextlib.ExitStack() as stack:
        os.environ["TRITON_CACHE_DIR"], start = cache, _now()
        if not torch.cuda.is_available():
            from fusewright.runtime.offline import compiling_for

            stack.enter_context(compiling_for(SM_90))
        if warm:
            return _warmup(step, range(1, size + 1), Path(cache))
        result = step(size)
        figures = dict(forward=_now() - start)
        if getattr(result, "requires_grad", False):
            figures["backward"], _ = _timed(partial(differentiate, result))
        return figures


@app.command(help=__doc__)
def main(
    patterns: Annotated[list[str] | None, typer.Option("--case", "-k", help="A name or a shell pattern.")] = None,
    warm: Annotated[bool, typer.Option("--warmup", help="Time `warmup` for all sizes, then the calls.")] = False,
    jobs: Annotated[int, typer.Option(min=1, help="Processes at a time.")] = max(1, (os.cpu_count() or 1) // 2),
    commit: Annotated[str | None, typer.Option(help="For the results. Default: the checkout's.")] = None,
    json_file: Annotated[Path | None, typer.Option("--json", dir_okay=False)] = None,
) -> None:
    try:
        names = cases.matching(list(CASES), patterns or [], str)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--case") from error
    os.environ.pop("TRITON_INTERPRET", None)
    found: dict[str, dict[str, Any]] = {}
    document = dict(
        device=environment.device_name(environment.default_device()), versions=environment.versions(),
        commit=commit or environment.commit(), processes=jobs, seconds=found,
    )  # fmt: skip
    with multiprocessing.get_context("spawn").Pool(jobs, maxtasksperchild=1) as pool:
        for name, figures in zip(names, pool.imap(partial(measure, warm=warm), names), strict=True):
            found[name] = {key: round(figure, 3) for key, figure in figures.items()}
            typer.echo(f"{name:<28}" + "  ".join(f"{key} {figure:g}" for key, figure in found[name].items()))
            if json_file:
                json_file.write_text(json.dumps(document, indent=1) + "\n")
    limits = dict(forward=MAX_SECONDS, backward=MAX_SECONDS, late_builds=0)
    if over := [f"{name} ({key})" for name in found for key, most in limits.items() if found[name].get(key, 0) > most]:
        typer.echo(f"Over {MAX_SECONDS} s, or built after the warm-up: {', '.join(over)}", err=True)
        raise typer.Exit(1)


if __name__ == "__main__":
    app()
