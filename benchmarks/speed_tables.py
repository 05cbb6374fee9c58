"""The tables of docs/speed.md that give each case. Each function takes the folder of results, and returns Markdown."""

import itertools
import json
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fusewright.harness import results
from fusewright.harness.benchmarking import Measurement
from fusewright.harness.families import FAMILIES

PEER_LABELS = {
    "FlashInfer fp8": "FlashInfer FP8",
    "compiled": "compiled PyTorch",
    "eager": "eager PyTorch",
    "flex_attention": "FlexAttention",
    "stock": "transformers",
}
# Files of `fusewright bench`, with the family and the title of each. Each may have others of `POSED`.
BENCH_FILES = {
    "mla": ("mla", "MLA decode"),
    "moe": ("moe", "Expert layers"),
    "attention": ("attention", "Attention"),
    "attention_decode": ("attention", "Decode attention"),
    "trimul": ("trimul", "Triangle multiplication"),
}
POSED = {"_sm86": "sm_86", "_sm80": "sm_80"}  # a file whose name ends so is of that GPU's instructions on a later one
# Files that hold their own tables: {"tables": [{"title": ..., "rows": [{column: value}]}]}.
TABLE_FILES = "marlin", "cpu", "models", "prefill", "serving", "packed_gradients"
# The script that writes each file that is not a family's. vllm.json is gathered from runs of serving.py.
SCRIPTS = "host_time", "first_call", "scaling", "generation", "packed_training", "protein_trunk", "patched_paths"
QLORA_STEPS = {"qlora": "Llama-3.1-8B", "qlora_moe": "Qwen3-30B-A3B"}  # the files of qlora.py
SOURCES = (
    *FAMILIES,
    "attention_decode",
    *(file + ending for ending in POSED for file in (*BENCH_FILES, "generation")),
    *SCRIPTS,
    "pairformer_layer",
    "packed_training_qwen",
    *QLORA_STEPS,
    "qlora_finetune",
    "vllm",
    *TABLE_FILES,
)
SPREAD = "Cases", "Geometric mean", "Best", "Worst", "The worst case"
NOT_RECORDED = "Not recorded yet."


class Grid(NamedTuple):
    """A table of the cases whose names match. The groups `row` and `column` place a case in it."""

    title: str
    cases: str
    in_tflops: bool = False


# A case goes to the first grid that it matches. Those that match none are listed one to a row, after the grids.
GRIDS = {
    "mla": [
        Grid("16 heads, paged", r"(?P<column>\w+)/paged/(?P<row>\d+x\d+)"),
        Grid("16 heads, ragged", r"(?P<column>\w+)/ragged/(?P<row>\d+x\d+)"),
        Grid("Other shapes", r"(?P<row>long|skewed|even|\d+-heads|minicpm3)/(?P<column>\w+)(?P<rest>/.*)"),
        Grid("`mla.append`, by tokens", r"append/(?P<row>\d+)/(?P<column>\w+)"),
        Grid("`mla.rope_append`, by tokens", r"rope_append/(?P<column>\w+)/(?P<row>\d+)"),
    ],
    "moe": [
        Grid("`moe.route`, by tokens", r"route/(?P<row>.*)/(?P<column>\d+)"),
        Grid("`moe.linear`, by tokens", r"linear/(?P<row>.*)/(?P<column>\d+)"),
        Grid("`moe.experts` at 4 bits, by tokens", r"(?P<row>.*/(4-bit|skewed))/(?P<column>\d+)"),
        Grid("`moe.experts` in other formats", r"(?P<column>.*)/(?P<row>\d-bit.*/\d+)"),
        Grid("`moe.experts` at more token counts", r"(?P<column>.*)/sweep/(?P<row>\d+)"),
    ],
    "attention": [
        Grid("Full and causal, by head dim", r"(?P<row>(for|back)ward/.*|deterministic/.*)/(?P<column>\w+)", True),
        Grid("Forward and backward under each mask, by head dim", r"masks/(?P<column>\d+)/(?P<row>.*)", True),
        Grid("Other lengths and GQA", r"(?P<row>\d+k|grouped|one-kv-head)/(?P<column>.*)", True),
        Grid("`attention.decode`, by batch × length", r"decode/(?P<column>bf16|between)/(?P<row>\d+x\d+)"),
        Grid("`attention.decode` with other options", r"decode/(?P<row>.*)/(?P<column>\d+x\d+)"),
    ],
    "trimul": [Grid("Forward, by N", r"(?P<column>bf16|autocast)/(?P<row>\d+)")],
    "gdn": [Grid("`gdn.chunk`", r"(?P<column>forward|forward-no-decay|training)/(?P<row>\d+h-.*)")],
}


def read(folder: Path, file: str) -> Any:
    return json.loads((folder / f"{file}.json").read_text(encoding="utf-8"))


def exists(folder: Path, file: str) -> bool:
    return (folder / f"{file}.json").exists()


def number(value: float) -> str:
    """To three digits, or to the unit if it is larger."""
    return f"{value:,.{2 if round(value, 2) < 10 else 1 if round(value, 1) < 100 else 0}f}"


def ratio(speedup: float) -> str:
    text = f"{speedup:.{2 if speedup < 10 else 0}f}×"
    return f"**{text}**" if round(speedup, 2) < 1 else text


def table(header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> str:
    rule = ["---" if place < text_columns else "---:" for place in range(len(header))]
    return "\n".join([f"| {' | '.join(header)} |", f"|{'|'.join(rule)}|", *(f"| {' | '.join(row)} |" for row in rows)])


def _peers(cases: Iterable[Measurement]) -> list[str]:
    return list(dict.fromkeys(peer for case in cases for peer in case.speedups))


def _speedup(case: Measurement, peer: str) -> str:
    if peer not in case.speedups:
        return "–"
    return ratio(case.speedups[peer]) + "†" * bool(case.peers[peer].problem)


def _time(case: Measurement, in_tflops: bool = False) -> str:
    if case.ours.problem or not case.ours.microseconds:
        return "**failed**"
    return number(case.flops / case.ours.microseconds / 1e6 if in_tflops else case.ours.microseconds)


def _share(case: Measurement) -> str:
    return f"{case.share_of_ceiling:.0%}" if case.share_of_ceiling else ""


def _grid(grid: Grid, cells: dict[tuple[str, str], Measurement]) -> str:
    peers = _peers(cells.values())

    def cell(case: Measurement | None) -> str:
        if case is None:
            return ""
        speedups = ", ".join(_speedup(case, peer) for peer in peers).rstrip(", –")
        return _time(case, grid.in_tflops) + (f" ({note})" if (note := speedups if peers else _share(case)) else "")

    rows, columns = (list(dict.fromkeys(names)) for names in zip(*cells, strict=True))
    caption = f"{grid.title}: {'TFLOP/s' if grid.in_tflops else 'µs'}"
    if peers:
        caption += f" (speed-up over {', then '.join(PEER_LABELS.get(peer, peer) for peer in peers)})"
    elif any(map(_share, cells.values())):
        caption += " (share of the ceiling)"
    body = ([f"`{row}`", *(cell(cells.get((row, column))) for column in columns)] for row in rows)
    return f"{caption}.\n\n{table(['', *(f'`{column}`' for column in columns)], body)}"


def _list(cases: Sequence[Measurement]) -> str:
    peers, has_shares = _peers(cases), any(map(_share, cases))
    header = ["Case", "µs", *["Share of the ceiling"] * has_shares]
    header += [f"Over {PEER_LABELS.get(peer, peer)}" for peer in peers]
    rows = (
        [f"`{case.name}`", _time(case), *[_share(case)] * has_shares, *(_speedup(case, peer) for peer in peers)]
        for case in cases
    )
    return table(header, rows)


def _is_host(case: Measurement) -> bool:
    return case.name.startswith("host/")


def family(name: str, folder: Path, file: str | None = None) -> str:
    """Every case but those of host time. `file` is the family's own by default."""
    if not exists(folder, file := file or name):
        return NOT_RECORDED
    placed: dict[Grid, dict[tuple[str, str], Measurement]] = {grid: {} for grid in GRIDS.get(name, [])}
    others = []
    for case in results.load(folder / f"{file}.json").measurements:
        if _is_host(case):
            continue
        for grid, cells in placed.items():
            if match := re.fullmatch(grid.cases, case.name):
                cells[match["row"] + match.groupdict().get("rest", ""), match["column"]] = case
                break
        else:
            others.append(case)
    grids = [_grid(grid, cells) for grid, cells in placed.items() if cells]
    return "\n\n".join([*grids, _list(others)] if others else grids)


def _posed_files(folder: Path) -> list[tuple[str, str, str]]:
    """Each is a file, its family and its title."""
    return [
        (file + ending, name, f"{title} as {gpu}")
        for file, (name, title) in BENCH_FILES.items()
        for ending, gpu in POSED.items()
        if exists(folder, file + ending)
    ]


def spread(speedups: dict[str, float]) -> list[str]:
    """The cells under `SPREAD`, from speed-ups by case."""
    worst, values = min(speedups, key=speedups.__getitem__), speedups.values()
    ratios = map(ratio, (statistics.geometric_mean(values), max(values), min(values)))
    return [str(len(speedups)), *ratios, f"`{worst}`"]


def other_gpus(folder: Path) -> str:
    """A summary with every peer, and then every case."""
    rows, parts = [], []
    for file, name, title in _posed_files(folder):
        cases = [case for case in results.load(folder / f"{file}.json").right() if not _is_host(case)]
        for peer in _peers(cases):
            speedups = {case.name: case.speedups[peer] for case in cases if peer in case.speedups}
            rows.append([title, PEER_LABELS.get(peer, peer), *spread(speedups)])
        parts += [f"### {title}", family(name, folder, file)]
    for ending, gpu in POSED.items():
        if exists(folder, f"generation{ending}"):
            parts += [f"### A model's decode step as {gpu}", generation(folder, f"generation{ending}")]
    if exists(folder, "marlin"):
        parts += ["### Expert layers against Marlin", own_tables("marlin", folder)]
    return "\n\n".join([table(["What", "Peer", *SPREAD], rows, 2)] * bool(rows) + parts) or NOT_RECORDED


def _cell(column: str, value: object) -> str:
    if value is None:
        return "–"
    if isinstance(value, int | float) and column.startswith(("Speed-up", "Over ")):
        return ratio(value)
    if isinstance(value, float):
        return number(value) if abs(value) >= 0.1 else f"{value:.2g}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def own_tables(file: str, folder: Path) -> str:
    """Those of one of `TABLE_FILES`."""
    parts = []
    for each in read(folder, file)["tables"] if exists(folder, file) else []:
        columns = list(dict.fromkeys(column for row in each["rows"] for column in row))
        leading = itertools.takewhile(lambda c, rows=each["rows"]: isinstance(rows[0].get(c), str), columns)
        rows = ([_cell(column, row.get(column)) for column in columns] for row in each["rows"])
        parts += [each["title"], table(columns, rows, max(1, len(list(leading))))]
    return "\n\n".join(parts) or NOT_RECORDED


def host_times(folder: Path) -> dict[str, float]:
    """Microseconds by row, one of which is "SDPA". There are none without the file."""
    return read(folder, "host_time")["microseconds"] if exists(folder, "host_time") else {}


def host_time(folder: Path) -> str:
    parts = []
    if times := host_times(folder):
        rows = [[name, number(time), f"{time / times['SDPA']:.2f}"] for name, time in times.items()]
        parts.append(table(["Call", "µs", "Multiple of SDPA's"], rows))
    cases = [
        [
            f"`{name}`: `{case.name}`",
            _time(case),
            ", ".join(f"{_speedup(case, peer)} over {PEER_LABELS.get(peer, peer)}" for peer in case.speedups),
        ]
        for name in FAMILIES
        if exists(folder, name)
        for case in results.load(folder / f"{name}.json").measurements
        if _is_host(case)
    ]
    if cases:
        parts += ["The `host/` cases in each family's file:", table(["Case", "µs", "Speed-up"], cases)]
    return "\n\n".join(parts)


def first_call(folder: Path) -> str:
    document = read(folder, "first_call")
    seconds: dict[str, dict[str, list[float]]] = defaultdict(lambda: {"forward": [], "backward": []})
    for case, passes in document["seconds"].items():
        for name, time in passes.items():
            seconds[case.partition("/")[0]][name].append(time)

    def span(times: list[float]) -> str:
        return " to ".join(dict.fromkeys(f"{extreme(times):.1f}" for extreme in (min, max))) if times else ""

    rows = ([f"`{operator}`", *map(span, passes.values())] for operator, passes in seconds.items())
    caption = f"In seconds, with {document['processes']} processes compiling at once."
    return f"{caption}\n\n{table(['Operator', 'First forward', 'First backward'], rows)}"


def scaling(folder: Path) -> str:
    rows = (
        [f"`{name}`", " to ".join(f"{size:,}" for size in case["sizes"]), f"{case['work']:.1f}", f"{case['time']:.1f}"]
        for name, case in read(folder, "scaling")["growths"].items()
    )
    return table(["What grows", "Size", "Work grows by", "Time grows by"], rows)


def vllm(folder: Path) -> str:
    rows = (
        [
            f"`{case['name']}`",
            case["setting"],
            f"{case['ours_ms']:g}",
            f"{case['vllm_ms']:g}",
            ratio(case["vllm_ms"] / case["ours_ms"]),
        ]
        for case in read(folder, "vllm")["cases"]
    )
    return table(["Case", "vLLM's best setting", "With the plugin, ms", "vLLM, ms", "Speed-up"], rows, 2)


def generation(folder: Path, file: str = "generation") -> str:
    cases, contenders = read(folder, file)["rows"], ["ours", "stock", "compiled", "graphed", "compiled-layers"]
    timed = [name for name in contenders if any("milliseconds" in case.get(name, {}) for case in cases.values())]

    def cell(step: dict[str, float]) -> str:
        if "milliseconds" not in step:
            return ""
        return f"{number(step['milliseconds'])} ms, {step['peak_bytes'] / 2**30:.1f} GiB"

    rows = (
        [
            f"`{name}`",
            f"{case['batch']} × {case['context']:,}",
            f"`{case['cache']}`",
            *(cell(case.get(contender, {})) for contender in timed),
        ]
        for name, case in cases.items()
    )
    return table(["Model", "Batch × context", "Our cache", *(f"`{name}`" for name in timed)], rows, 3)


def patched_models(folder: Path) -> str:
    training = read(folder, "packed_training")
    cases = {
        f"A 1B Llama's training step, {training['tokens']:,} tokens in {len(case['lengths'])} documents": case
        for case in training["cases"]
    }
    if exists(folder, "packed_training_qwen"):
        qwen = read(folder, "packed_training_qwen")
        layers, words = qwen["model"]["num_hidden_layers"], qwen["model"]["vocab_size"]
        name = f"The same for {layers} layers of Qwen3.5-0.8B with a vocabulary of {words:,}, {qwen['tokens']:,} tokens"
        (cases[name],) = qwen["cases"]
    for case in read(folder, "protein_trunk")["cases"]:
        cases[f"The `{case['trunk']}` trunk in {case['dtype'].removeprefix('torch.')}, N = {case['length']}"] = case
    rows = []
    for name, case in cases.items():
        sides = case["stock"], case["patched"]
        errors = " and ".join(f"{side['error']:.2g}" for side in sides if "error" in side)
        rows.append([name, *(number(side["milliseconds"]) for side in sides), ratio(case["speedup"]), errors])
    return table(["Case", "Stock, ms", "Patched, ms", "Speed-up", "Their errors against stock fp32"], rows)


def pairformer_layer(folder: Path) -> str:
    if not exists(folder, "pairformer_layer"):
        return NOT_RECORDED
    rows = []
    for case in read(folder, "pairformer_layer")["cases"]:
        sides = case["cuequivariance"], case["patched"]
        gpu, wall, peak = (
            " and ".join(number(side[key] / unit) for side in sides)
            for key, unit in (("gpu_milliseconds", 1), ("milliseconds", 1), ("peak_bytes", 2**20))
        )
        errors = " and ".join(f"{side['error']:.2g}" for side in sides if "error" in side)
        rows.append(
            [f"{case['mode'].capitalize()}, N = {case['length']:,}", gpu, ratio(case["speedup"]), wall, peak, errors]
        )
    return table(["Case", "GPU time, ms", "Speed-up", "Wall time, ms", "Peak memory, MiB", "Errors against fp32"], rows)


def qlora(folder: Path) -> str:
    rows = []
    for file, model in QLORA_STEPS.items():
        if exists(folder, file):
            document = read(folder, file)
            ours = document["sides"]["fusewright"]["milliseconds"]
            for name, side in document["sides"].items():
                times = number(side["milliseconds"]), "" if name == "fusewright" else ratio(side["milliseconds"] / ours)
                rows.append([model, name, f"{sum(document['lengths']):,}", *times, number(side["peak_bytes"] / 2**30)])
    return table(["Model", "With", "Tokens", "ms", "Our speed-up", "Peak GiB"], rows, 2) if rows else NOT_RECORDED


def qlora_finetune(folder: Path) -> str:
    if not exists(folder, "qlora_finetune"):
        return NOT_RECORDED
    document = read(folder, "qlora_finetune")
    steps, gap = len(document["losses"]["packed"]), document["largest_gap"]
    rows = [[name.capitalize(), f"{loss:.3f}"] for name, loss in document["held_out_losses"].items()]
    summary = f"In each of {steps} steps, the two training losses were within {gap:.2%} of each other."
    return f"{summary}\n\n{table(['Model', 'Loss on held-out text'], rows)}"


def _path(case: dict[str, Any]) -> str:
    if not case["patched"]["operators"]:
        if (case["model"], case["implementation"]) == ("soft-cap", "sdpa"):
            return "A soft cap on `sdpa`, which the patch moves to `eager`"
        return f"{'Packed documents' if case['mask'] == 'packed' else 'Other calls'}, on the stock kernels"
    if case["model"].startswith("esmfold"):
        return "Triangle layers, on our kernels"
    return f"{'MLA decode' if 'mla.decode' in case['patched']['operators'] else 'Attention'}, on our kernels"


def patched_paths(folder: Path) -> str:
    paths: dict[str, dict[str, float]] = defaultdict(dict)
    cases = read(folder, "patched_paths")["cases"]
    for case in cases:
        if "error" not in case:
            paths[_path(case)][case["name"]] = case["patched"]["speedup"]
    rows = []
    for path, speedups in sorted(paths.items(), key=lambda item: (not item[0].endswith("our kernels"), item[0])):
        worst = min(speedups, key=speedups.__getitem__)
        rows.append([path, str(len(speedups)), ratio(max(speedups.values())), ratio(speedups[worst]), f"`{worst}`"])
    rows += [["**Failed**", "1", "", "", f"`{case['name']}`"] for case in cases if "error" in case]
    return table(["Patched against stock", "Cases", "Best", "Worst", "The worst case"], rows)


def sources(folder: Path) -> str:
    rows = []
    for name in SOURCES:
        if exists(folder, name):
            document = read(folder, name)
            versions = (f"{package} {version}" for package, version in document["versions"].items())
            shown = ", ".join(each for each in versions if not each.startswith(("python ", "fusewright ")))
            link = f"[{name}](../benchmarks/results/{name}.json)"
            rows.append([link, document["device"], document["commit"] or "Not recorded", shown])
    return table(["File", "Device", "Commit", "Versions"], rows, 4)
