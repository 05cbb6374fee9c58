"""A decode step of whole models with random weights: `models.generate` at 4 bits, and transformers' own in bf16.

    python benchmarks/generation.py --json benchmarks/results/generation.json --table benchmarks/results/models.json

A step's time is the mean gap between tokens as they reach the host, after the first few. Memory is the most that is
allocated during the call, weights and prefill included. The read floor is the time to read what a step must,
at the rate that PyTorch sums a large tensor. A JSON file that exists keeps its other entries.

Three more contenders run transformers' model in bf16 over its static cache, and must be asked for. "compiled" is its
`generate`, which takes minutes to compile the whole model. "graphed" replays its forward as one CUDA graph, with
nothing compiled. "compiled-layers" does that after torch.compile of one decoder layer of each kind, which all share.
"""

import contextlib
import functools
import gc
import json
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple
from unittest import mock

import random_models
import steps
import torch
import transformers
import typer
from random_models import GEMMA3_27B, GLM_FLASH, GPT_OSS_20B, LLAMA_8B, QWEN3_30B, SMALL, V2_LITE
from torch import Tensor

from fusewright import models, moe
from fusewright.harness import environment
from fusewright.models.generation import replay
from fusewright.models.generation.decoders import make_decoder
from fusewright.models.generation.forward import ForwardDecoder, cache_keyword
from fusewright.runtime.target import SM_90


class Row(NamedTuple):
    sizes: dict[str, Any]
    batch: int
    context: int
    cache: str = "native"


ROWS = {
    "qwen3-30b": Row(QWEN3_30B, 1, 1024),
    "qwen3-30b-16": Row(QWEN3_30B, 16, 1024),
    "qwen3-30b-64": Row(QWEN3_30B, 64, 1024),
    "qwen3-next": Row(random_models.QWEN3_NEXT, 1, 1024),
    "qwen3-next-16": Row(random_models.QWEN3_NEXT, 16, 1024),
    "qwen3.5-35b": Row(random_models.QWEN35_35B, 1, 1024),
    "qwen3.5-27b": Row(random_models.QWEN35_27B, 1, 1024),
    "llama-8b": Row(LLAMA_8B, 1, 1024),
    "gpt-oss-20b": Row(GPT_OSS_20B, 1, 1024),
    "gemma3-27b": Row(GEMMA3_27B, 1, 1024),
    "glm-4.7-flash": Row(GLM_FLASH, 1, 1024),
    "v2-lite": Row(V2_LITE, 1, 1024),
    "v2-lite-batch": Row(V2_LITE, 16, 4096, "fp8"),
}
NEW_TOKENS = {"ours": 136, "stock": 20, "compiled": 40, "graphed": 40, "compiled-layers": 40}
SKIPPED, CHECKED_STEPS, PROFILED_STEPS = 8, 4, 4
MAX_GAP = 0.1  # between two bf16 runs through every layer

app = typer.Typer(add_completion=False)


def two_layers(row: Row) -> Row:
    return row._replace(sizes=row.sizes | dict(num_hidden_layers=2, full_attention_interval=2))


def packed_model(row: Row, device: torch.device) -> Any:
    return random_models.packed(row.sizes, device)


def stock_model(row: Row, device: torch.device) -> Any:
    return random_models.stock(row.sizes, device)


class Clock:
    """A streamer that notes when each step's tokens arrive."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def timed(call: Callable[[Clock], object], device: torch.device) -> dict[str, Any]:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    began = time.perf_counter()
    call(clock := Clock())
    times = clock.times[SKIPPED:]
    peak = torch.cuda.max_memory_allocated() if device.type == "cuda" else None
    return dict(
        milliseconds=1e3 * (times[-1] - times[0]) / (len(times) - 1), steps=len(times) - 1, peak_bytes=peak,
        call_seconds=time.perf_counter() - began,
    )  # fmt: skip


def kernel_times(step: Callable[[], object], device: torch.device) -> list[dict[str, Any]]:
    """A kernel's time includes its wait for the one ahead of it, so `adds` counts only from where that one ended."""
    kind = "CUDA" if device.type == "cuda" else "CPU"
    with torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, kind)]) as profile:
        for _ in range(PROFILED_STEPS):
            step()
        if device.type == "cuda":
            torch.cuda.synchronize()
    events = [event for event in profile.events() if event.device_type.name == kind]
    totals: dict[str, dict[str, Any]] = {}
    ended = float("-inf")
    for event in sorted(events, key=lambda event: event.time_range.end):
        start, end = event.time_range.start, event.time_range.end
        entry = totals.setdefault(event.name, dict(kernel=event.name[:80], launches=0, microseconds=0, adds=0))
        for key, amount in dict(launches=1, microseconds=end - start, adds=end - max(start, ended)).items():
            entry[key] += amount / PROFILED_STEPS
        ended = end
    return sorted(totals.values(), key=lambda entry: -entry["adds"])


def bytes_read(model: Any, decoder: Any, row: Row, experts: float) -> int:
    """What a step cannot avoid reading: each weight once, `experts` of each table, and what it sees of the cache."""
    total = 0.0
    for module in model.modules():
        if module is not model.model.embed_tokens or model.config.tie_word_embeddings:
            held = sum(each.nbytes for each in (*module.parameters(False), *module.buffers(False)))
            total += held * experts / module.shape[0] if isinstance(module, moe.IndexedLinear) else held
    length = row.context + NEW_TOKENS["ours"] // 2
    for mixer in (block.mixer for block in decoder.blocks):
        total += row.batch * (min(mixer.window or length, length) * mixer.token_bytes + 4 * mixer.recurrent_size)
    return int(total)


@functools.cache
def read_rate(device: torch.device) -> float:
    """Bytes a second, at which PyTorch sums one large tensor."""
    source = torch.zeros(2**28 if device.type == "cuda" else 2**16, device=device)
    laps = steps.compare({"read": lambda: [source.sum() for _ in range(8)]}, device, 3)
    return 8 * source.nbytes / min(laps["read"]["turns"]) * 1e3


@contextlib.contextmanager
def in_fp32(model: Any) -> Iterator[None]:
    """A packed model's forward on the same weights, which all stay where they are."""
    held = [(parameter, parameter.data) for parameter in model.parameters()]
    try:
        for parameter, data in held:
            parameter.data = data.float()
        with mock.patch.object(model.get_input_embeddings(), "dtype", torch.float32):
            yield
    finally:
        for parameter, data in held:
            parameter.data = data


@torch.no_grad()
def examine(model: Any, row: Row, ids: Tensor, profile: bool) -> dict[str, Any]:
    """Compares a replayed step's logits with the model's own forward, and with that forward after another history.

    Where the two choose other experts for any token, as at a near tie, the forward takes our choice. In a deep random
    model each such flip causes more, until even two runs of plain PyTorch in different dtypes have little in common.
    Random delta nets magnify any rounding, so for them both sides are also compared with the forward in fp32.
    """
    device, tokens, calls, flips = ids.device, ids[:, 0].clone(), defaultdict(list), []
    decoder, _, obstacle = make_decoder(model, row.batch, row.context + NEW_TOKENS["ours"], row.cache, True)
    assert obstacle is None, obstacle

    tables = {each.gate_proj.codes.data_ptr(): each for each in model.modules() if isinstance(each, moe.Experts)}

    def step() -> None:
        logits.copy_(decoder.step(tokens))

    @contextlib.contextmanager
    def hooked(hook: Callable[..., Any]) -> Iterator[None]:
        def on_experts(module: Any, given: tuple[Tensor, ...]) -> None:
            if isinstance(module, moe.Experts):  # ours may run a block's table with a shared expert behind it
                own = tables[module.gate_proj.codes.data_ptr()]
                hook(own, (given[0], *(each if module is own else each[:, :-1] for each in given[1:3])))

        with torch.nn.modules.module.register_module_forward_pre_hook(on_experts):
            yield

    def note(experts: Any, given: tuple[Tensor, ...]) -> None:
        calls[experts].append(given[1:3])

    def follow(experts: Any, given: tuple[Tensor, ...]) -> None:
        (_, their_ids, their_weights), (our_ids, our_weights) = given, map(torch.cat, zip(*taken[experts], strict=True))
        differs = (their_ids.sort().values != our_ids.sort().values).any(1)
        their_ids[differs], their_weights[differs] = our_ids[differs], our_weights[differs]
        flips.append(bool(differs[-1]))

    def forward(history: Tensor) -> Tensor:
        return model(history[None], use_cache=False, logits_to_keep=1).logits[0, -1].float()

    def gap(found: Tensor, theirs: Tensor) -> float:
        return ((found - theirs).norm() / theirs.norm()).item()

    with hooked(note), mock.patch.object(decoder.decoder, "states", wraps=decoder.decoder.states) as states:
        logits = decoder.prefill(list(ids[:, :-CHECKED_STEPS].cpu())).clone()
    is_last = torch.cat([call.args[0].requests for call in states.call_args_list]) == row.batch - 1
    taken = {key: [[torch.cat(part)[is_last] for part in zip(*calls.pop(key), strict=True)]] for key in list(calls)}
    advance = replay.Replayed(step, device) if device.type == "cuda" else step
    with hooked(note):
        for index, column in enumerate(ids[:, -CHECKED_STEPS:].T):
            tokens.copy_(column)
            advance()  # the first runs and is then captured, and a replay refills the capture's tensors
            routes = {experts: noted[-1 if index else 0] for experts, noted in calls.items()}
            for experts, route in routes.items():
                taken[experts].append([part[-1:].clone() for part in route])
    with hooked(follow):
        figures: dict[str, Any] = dict(logit_gap=gap(logits[-1], rounded := forward(ids[-1])))
        figures["layers_routed_otherwise"] = sum(flips)
        if any(block.mixer.recurrent_size for block in decoder.decoder.blocks):
            with in_fp32(model):
                exact = forward(ids[-1])
            figures |= dict(logit_gap_to_fp32=gap(logits[-1], exact), forwards_gap_to_fp32=gap(rounded, exact))
    other = torch.cat([(ids[-1, :-1] + 1) % model.config.vocab_size, ids[-1, -1:]])
    experts = sum(len(chosen.unique()) for chosen, _ in routes.values()) / max(len(routes), 1)
    figures |= dict(logit_gap_to_another_history=gap(logits[-1], forward(other)))
    figures |= dict(experts_read_in_a_layer=experts, bytes_read=bytes_read(model, decoder.decoder, row, experts))
    return figures | (dict(kernels=kernel_times(advance, device)) if profile else {})


def ours(model: Any, row: Row, ids: Tensor, check: bool, profile: bool) -> Iterator[dict[str, Any]]:
    def call(clock: Clock) -> None:
        result = models.generate(
            model, ids.cpu(), max_new_tokens=NEW_TOKENS["ours"], cache=row.cache, stop_tokens=(),
            on_token=lambda index, token: index or clock.put(token),
        )  # fmt: skip
        assert result.obstacle is None and result.graphed == ids.is_cuda, result.obstacle

    yield timed(call, ids.device)
    if check or profile:
        figures = examine(model, row, ids, profile)
        yield figures | dict(read_floor_milliseconds=1e3 * figures["bytes_read"] / read_rate(ids.device))


def stock(row: Row, ids: Tensor, contender: str) -> dict[str, Any]:
    model = stock_model(row, ids.device)
    options = dict(cache_implementation="static") if contender == "compiled" else {}
    options |= dict(attention_mask=torch.ones_like(ids), max_new_tokens=NEW_TOKENS[contender], do_sample=False)
    if contender == "compiled" and not ids.is_cuda:  # where transformers would not compile
        options["compile_config"] = transformers.CompileConfig(backend="aot_eager", mode="default")
        options["compile_config"]._compile_all_devices = True
    figures = timed(lambda clock: model.generate(ids, streamer=clock, **options), ids.device)
    return figures | dict(compiled=hasattr(model, "_compiled_call"))


def compile_layers(model: Any, cache: Any) -> None:
    """Dynamo compiles anew for each `layer_idx` and each marked address, so every layer gets a cache of one layer."""
    backend, keyword = "inductor" if model.device.type == "cuda" else "aot_eager", cache_keyword(model)
    compiled = torch.compile(type(model.model.layers[0]).forward, backend=backend, dynamic=False, fullgraph=True)

    def forward(layer: Any, own: Any, *arguments: Any, **named: Any) -> Tensor:
        return compiled(layer, *arguments, **named | {keyword: own})

    for layer, held in zip(model.model.layers, cache.layers, strict=True):
        vars(held).update({name: each.clone() for name, each in vars(held).items() if isinstance(each, Tensor)})
        layer.self_attn.layer_idx = 0
        layer.forward = functools.partial(forward, layer, transformers.Cache(layers=[held]))


@torch.no_grad()
def graphed(row: Row, ids: Tensor, contender: str) -> dict[str, Any]:
    """The prompt's last tokens are fed as steps, which gives logits to compare with the plain forward's."""
    model, device, logits = stock_model(row, ids.device), ids.device, []
    theirs = model(ids[-1:], use_cache=False, logits_to_keep=1).logits[0, -1].float()

    def call(clock: Clock) -> None:
        decoder = ForwardDecoder(model, row.batch, row.context + NEW_TOKENS[contender], device, static=True)
        last, tokens = decoder.prefill(list(ids[:, :-CHECKED_STEPS]))[-1].clone(), ids[:, 0].clone()
        model.set_experts_implementation("batched_mm")  # as transformers' generate does for decoding on a GPU
        if contender == "compiled-layers":
            compile_layers(model, decoder._cache)

        def step() -> None:
            found = decoder.step(tokens)
            last.copy_(found[-1])
            tokens.copy_(found.argmax(-1))

        advance = replay.Replayed(step, device) if ids.is_cuda else step
        for column in ids[:, -CHECKED_STEPS:].T:
            tokens.copy_(column)
            advance()
        logits.append(last.clone())
        for chosen in replay.read_back(tokens, advance, NEW_TOKENS[contender]):
            clock.put(chosen)

    return timed(call, device) | dict(logit_gap=((logits[0] - theirs).norm() / theirs.norm()).item())


@torch.no_grad()
def compile_kernels(row: Row) -> None:
    from fusewright.runtime.offline import compiling_for

    model = packed_model(two_layers(row), torch.device("cpu"))
    ids = torch.zeros(row.batch, row.context, dtype=torch.int64)
    with compiling_for(SM_90) as kernels:
        decoder, _, _ = make_decoder(model, row.batch, row.context + NEW_TOKENS["ours"], row.cache, False)
        decoder.prefill(list(ids[:, :-CHECKED_STEPS]))
        decoder.prefill(list(ids))
        decoder.step(ids[:, 0].clone())
    for kernel in {each.kernel.hash: each for each in kernels}.values():
        sizes = f"{kernel.registers} registers, {kernel.spilled_bytes} bytes spilled, {kernel.shared_bytes} shared"
        print(f"  {kernel.name}: {sizes}")


def floor_table(rows: dict[str, Any]) -> dict[str, Any]:
    title = (
        "A decode step of `models.generate`, on random weights at 4 bits. The floor is the time to read the weights and"
        " the cache that the step needs, at the rate at which PyTorch sums a large tensor."
    )
    found = [
        {
            "Model": f"`{name}`",
            "Batch × context": f"{row['batch']} × {row['context']:,}",
            "Step, ms": step["milliseconds"],
            "Read floor, ms": step["read_floor_milliseconds"],
            "Floor's share, %": round(100 * step["read_floor_milliseconds"] / step["milliseconds"]),
        }
        for name, row in rows.items()
        if "read_floor_milliseconds" in (step := row.get("ours", {}))
    ]
    return dict(tables=[dict(title=title, rows=found)])


def agrees(figures: dict[str, Any]) -> bool:
    """With the forward in bf16; or with that in fp32, within twice the error that the forward has in bf16."""
    if "logit_gap_to_fp32" in figures:
        return figures["logit_gap_to_fp32"] <= 2 * figures["forwards_gap_to_fp32"]
    return figures.get("logit_gap", 0) <= MAX_GAP


def show(name: str, contender: str, figures: dict[str, Any]) -> None:
    for each in figures.get("kernels", ()):
        print("  {adds:8.1f} µs added, {microseconds:8.1f} in all, {launches:5.0f} × {kernel}".format(**each))
    brief = {key: round(value, 4) if isinstance(value, float) else value for key, value in figures.items()}
    print(name, contender, {key: value for key, value in brief.items() if key != "kernels"}, flush=True)


@app.command(help=__doc__)
def main(
    row: Annotated[list[str] | None, typer.Option(help=f"May be repeated. Default: {', '.join(ROWS)}.")] = None,
    contender: Annotated[
        list[str] | None, typer.Option(help=f"Of {', '.join(NEW_TOKENS)}. Default: the first two.")
    ] = None,
    check: Annotated[bool, typer.Option(help="Compare our step's logits with the model's own forward.")] = True,
    profile: Annotated[bool, typer.Option(help="Print our step's time by kernel.")] = False,
    compile_only: Annotated[bool, typer.Option(help="Fill Triton's cache for sm_90. Needs no GPU.")] = False,
    small: Annotated[bool, typer.Option(help="Tiny models, to try the script.")] = False,
    json_file: Annotated[Path | None, typer.Option("--json", dir_okay=False)] = None,
    table: Annotated[Path | None, typer.Option(dir_okay=False, help="Write our steps beside their floors.")] = None,
) -> None:
    for hint, given, known in ("--row", row, ROWS), ("--contender", contender, NEW_TOKENS):
        if unknown := set(given or ()) - set(known):
            raise typer.BadParameter(f"{', '.join(unknown)}; accepted: {', '.join(known)}", param_hint=hint)
    device, failed = environment.default_device(), []
    if device.type == "cpu" and not (small or compile_only):
        raise typer.BadParameter("there is no GPU; accepted: --small or --compile-only")
    rows = json.loads(json_file.read_text())["rows"] if json_file and json_file.exists() else {}
    for name in row or ROWS:
        case = Row(ROWS[name].sizes | SMALL, min(ROWS[name].batch, 2), 16, ROWS[name].cache) if small else ROWS[name]
        if compile_only:
            print(name, flush=True)
            compile_kernels(case)
            continue
        for each in contender or ("ours", "stock"):
            torch.manual_seed(0)
            ids = torch.randint(1, case.sizes["vocab_size"], (case.batch, case.context), device=device)
            figures: dict[str, Any] = {}
            try:
                theirs = stock if each in ("stock", "compiled") else graphed
                for some in (
                    ours(packed_model(case, device), case, ids, check, profile)
                    if each == "ours"
                    else [theirs(case, ids, each)]
                ):
                    figures |= some
            except Exception as error:
                traceback.print_exc()
                figures |= dict(error=f"{type(error).__name__}: {error}"[:300])
            if each != "compiled" and ("error" in figures or not agrees(figures)):
                failed.append(f"{name} {each}")
            show(name, each, figures)
            rows[name] = rows.get(name, {}) | case._asdict() | {each: figures}
            steps.save(json_file, device, dict(rows=rows))
            steps.save(table, device, floor_table(rows))
            torch.compiler.reset()
            gc.collect()
            torch.cuda.empty_cache()
    if failed:
        raise SystemExit(f"Failed, or too far from the model's forward: {', '.join(failed)}")


if __name__ == "__main__":
    app()
