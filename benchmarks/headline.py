"""Makes the README's headline figures, and every table and the plot in docs/speed.md, from benchmarks/results.

    python benchmarks/headline.py

Every case that was timed against a peer must belong to a row of the summary, so that no loss is left out. A row
whose peer was not timed is dropped, and this script names it.
"""

import functools
import hashlib
import json
import re
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import speed_tables
from speed_tables import PEER_LABELS, number, ratio, read, table

from fusewright.harness import results
from fusewright.harness.families import FAMILIES

ROOT = Path(__file__).parents[1]
RESULTS, PLOT = "benchmarks/results", "docs/speed.png"
START, END = "<!-- make readme: {} -->\n", "<!-- end -->"


class Row(NamedTuple):
    label: str
    file: str
    peer: str  # as the file names it
    cases: str = ""  # a regular expression, which is searched for in a case's name


FLA = "flash-linear-attention"
SIXTEEN_HEADS = "^((long|skewed|even)/)?"
ROWS = [
    Row("MLA decode, 16 heads, bf16", "mla", "FlashInfer bf16", f"{SIXTEEN_HEADS}bf16/"),
    Row("MLA decode, 16 heads, FP8 or MXFP4", "mla", "FlashInfer bf16", f"{SIXTEEN_HEADS}(fp8|fp8_block|mxfp4)/"),
    Row("MLA decode, 32 to 128 heads, bf16", "mla", "FlashInfer bf16", "-heads/bf16/"),
    Row("MLA decode, 32 to 128 heads, FP8", "mla", "FlashInfer bf16", "-heads/fp8/"),
    Row("MLA decode, FP8", "mla", "FlashInfer fp8"),
    Row("RoPE on strided heads", "rope", "strided copy"),
    Row("Experts, 1 token", "moe", "Humming", "/1$"),
    Row("Experts, 16 and 64 tokens", "moe", "Humming", "/(16|64)$"),
    Row("Experts, 512 and 4,096 tokens", "moe", "Humming", "/(512|4096)$"),
    Row("Experts, 4 bits", "moe", "grouped_mm bf16"),
    Row("Linear, 4 bits", "moe", "matmul bf16"),
    Row("Attention, forward", "attention", "cuDNN", "^(?!host/).*forward"),
    Row("Attention, backward", "attention", "cuDNN", "backward"),
    Row("Attention, forward and backward", "attention", "SDPA flash"),
    Row("Attention under masks, forward and backward", "attention", "FlexAttention"),
    Row("Attention on a paged KV cache", "attention_decode", "FlashAttention-3 bf16"),
    Row("Triangle update, bf16, 128 channels", "trimul", "cuEquivariance", "^(bf16|incoming|lengths)/"),
    Row("Triangle update, bf16, other widths", "trimul", "cuEquivariance", "^widths/"),
    Row("Triangle update, fp32 under autocast", "trimul", "cuEquivariance", "^autocast/"),
    Row("Triangle update, training, 128 channels", "trimul", "cuEquivariance", "^training/"),
    Row("Triangle update, training, 256 channels", "trimul", "cuEquivariance", "^training-widths/"),
    Row("Triangle update, training", "trimul", "compiled"),
    Row("Triangle update", "trimul", "eager"),
    Row("Triangle attention, forward", "pairformer", "cuEquivariance", "^attention/(?!training)"),
    Row("Triangle attention, forward, no mask", "pairformer", "cuDNN"),
    Row("Triangle attention, forward and backward", "pairformer", "cuEquivariance", "^attention/training/"),
    Row("Gated delta rule, forward", "gdn", "FlashInfer"),
    Row("Gated delta rule, forward", "gdn", "FlashQLA", "forward"),
    Row("Gated delta rule, forward", "gdn", FLA, "^(forward|(with-gates|96x192)/forward)"),
    Row("Gated delta rule, forward and backward", "gdn", "FlashQLA", "training"),
    Row("Gated delta rule, forward and backward", "gdn", FLA, "^(with-gates/)?training"),
    Row("Gated delta rule, decode", "gdn", FLA, "recurrent"),
    Row("Gated delta net, the whole decode step", "gdn", FLA, "step"),
    Row("Its convolution and gated norm", "gdn", FLA, "^(conv|gated_norm)/"),
    Row("A model's decode step in vLLM, 4 bits", "vllm", "vLLM", "/step/"),
    Row("A model's prefill in vLLM, 4 bits", "vllm", "vLLM", "/prefill/"),
    Row("A Llama's training step, patched", "packed_training", "flex_attention"),
    Row("A QLoRA step of Llama-3.1-8B", "qlora", "bitsandbytes, FlexAttention"),
    Row("A QLoRA step of Llama-3.1-8B", "qlora", "bitsandbytes, our attention and norms"),
    Row("A protein trunk, patched", "protein_trunk", "stock"),
]
HEADLINES = [
    Row("Qwen3-30B-A3B at 4 bits in vLLM: a token for one user", "vllm", "vLLM", "^qwen3-30b/step/1$"),
    Row("The same, for 64 users at once", "vllm", "vLLM", "^qwen3-30b/step/64$"),
    Row("The same, reading a prompt of 8,192 tokens", "vllm", "vLLM", "^qwen3-30b/prefill/"),
    Row("An expert layer at 2 to 8 bits, on 1 to 4,096 tokens", "moe", "Humming"),
    Row("MLA decode with 16 heads and a bf16 cache", "mla", "FlashInfer bf16", f"{SIXTEEN_HEADS}bf16/"),
    Row("The same with an FP8 cache", "mla", "FlashInfer bf16", f"{SIXTEEN_HEADS}fp8/"),
    Row(
        "Training attention under ten sparse masks, heads of 128",
        "attention",
        "FlexAttention",
        "^masks/128/(?!(full|causal)$)",
    ),
    Row("Triangle multiplication, an fp32 model under autocast", "trimul", "cuEquivariance", "^autocast/"),
]


class Line(NamedTuple):
    label: str
    peer: str
    speedups: dict[str, float]  # by case

    @property
    def mean(self) -> float:
        return statistics.geometric_mean(self.speedups.values())


def _comparisons(folder: Path) -> Iterator[tuple[str, str, str, float]]:
    """Each is a file, a peer, a case, and the peer's time over ours."""
    for file in filter(functools.partial(speed_tables.exists, folder), (*FAMILIES, "attention_decode")):
        for case in results.load(folder / f"{file}.json").right():
            yield from ((file, peer, case.name, speedup) for peer, speedup in case.speedups.items())
    for case in read(folder, "vllm")["cases"]:
        yield "vllm", "vLLM", case["name"], case["vllm_ms"] / case["ours_ms"]
    training = read(folder, "packed_training")
    for case in training["cases"]:
        yield "packed_training", training["against"], f"{len(case['lengths'])}-documents", case["speedup"]
    sides = read(folder, "qlora")["sides"] if speed_tables.exists(folder, "qlora") else {}
    for peer in sides.keys() - {"fusewright"}:
        yield "qlora", peer, "packed", sides[peer]["milliseconds"] / sides["fusewright"]["milliseconds"]
    for case in read(folder, "protein_trunk")["cases"]:
        yield "protein_trunk", "stock", f"{case['trunk']}/{case['length']}", case["speedup"]


def _holds(row: Row, file: str, peer: str, case: str) -> bool:
    return (row.file, row.peer) == (file, peer) and re.search(row.cases, case) is not None


def _lines(folder: Path, rows: list[Row]) -> list[Line]:
    compared = list(_comparisons(folder))
    return [
        Line(row.label, PEER_LABELS.get(row.peer, row.peer), speedups)
        for row in rows
        if (speedups := {case: speedup for file, peer, case, speedup in compared if _holds(row, file, peer, case)})
    ]


def lines(folder: Path) -> list[Line]:
    for file, peer, case, _ in _comparisons(folder):
        if (count := sum(_holds(row, file, peer, case) for row in ROWS)) != 1:
            raise ValueError(f"{file}.json's {case} against {peer} is in {count} of ROWS; accepted: exactly one")
    return _lines(folder, ROWS)


def headlines(folder: Path) -> str:
    times = {case["name"]: f"{case['ours_ms']:g} ms" for case in read(folder, "vllm")["cases"]}
    rows = []
    for line in _lines(folder, HEADLINES):
        spread = " to ".join(ratio(extreme(line.speedups.values())) for extreme in (min, max))
        first, *others = line.speedups
        rows.append([line.label, line.peer, ratio(line.mean), spread if others else times.get(first, "")])
    devices = " and ".join(sorted({read(folder, row.file)["device"] for row in HEADLINES}))
    parts = [
        f"On an {devices}. A speed-up is the peer's time over ours, and losses are in bold.",
        table(["What", "Against", "Speed-up", "Our time, or the range of cases"], rows, 2),
    ]
    if host := speed_tables.host_times(folder):
        sdpa = host.pop("SDPA")
        warm = [time for name, time in host.items() if "new length" not in name and "backward" not in name]
        least, most = (f"{extreme(warm) / sdpa:.1f}" for extreme in (min, max))
        parts.append(
            f"A warm eager forward takes {least} to {most} times the host time of PyTorch's SDPA ({number(sdpa)} µs)."
        )
    return "\n\n".join(parts)


def summary(folder: Path) -> str:
    rows = [[line.label, line.peer, *speed_tables.spread(line.speedups)] for line in lines(folder)]
    return table(["What", "Peer", *speed_tables.SPREAD], rows, 2)


# For each page, what fills each of its marked sections.
PAGES: dict[str, dict[str, Callable[[Path], str]]] = {
    "README.md": {"headlines": headlines},
    "docs/speed.md": {
        "summary": summary,
        **{name: functools.partial(speed_tables.family, name) for name in FAMILIES},
        "attention_decode": functools.partial(speed_tables.family, "attention", file="attention_decode"),
        "other gpus": speed_tables.other_gpus,
        **{file: functools.partial(speed_tables.own_tables, file) for file in ("cpu", "models", "prefill", "serving")},
        "host time": speed_tables.host_time,
        "first call": speed_tables.first_call,
        "scaling": speed_tables.scaling,
        "vllm": speed_tables.vllm,
        "generation": speed_tables.generation,
        "patched models": speed_tables.patched_models,
        "pairformer layer": speed_tables.pairformer_layer,
        "patched paths": speed_tables.patched_paths,
        "qlora": speed_tables.qlora,
        "qlora finetune": speed_tables.qlora_finetune,
        "packed gradients": functools.partial(speed_tables.own_tables, "packed_gradients"),
        "sources": speed_tables.sources,
    },
}


def digest(folder: Path) -> str:
    """Of what the plot shows. It is kept in the image, whose pixels depend on matplotlib's version."""
    return hashlib.sha256(json.dumps(lines(folder)).encode()).hexdigest()


def draw(folder: Path, path: Path) -> None:
    from matplotlib.figure import Figure

    shown = lines(folder)
    figure = Figure(figsize=(9, 1 + 0.27 * len(shown)), layout="constrained")
    axes = figure.subplots()
    cases = [(speedup, place) for place, line in enumerate(shown) for speedup in line.speedups.values()]
    for label, colour, is_loss in ("a case", "tab:blue", False), ("a case that we lose", "tab:red", True):
        points = [case for case in cases if (round(case[0], 2) < 1) == is_loss]
        axes.plot([x for x, _ in points], [y for _, y in points], "o", color=colour, alpha=0.55, mew=0, label=label)
    axes.plot([line.mean for line in shown], range(len(shown)), "k|", markersize=13, mew=2, label="geometric mean")
    axes.axvline(1, color="0.3", linewidth=1, zorder=1.9)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.set_yticks(range(len(shown)), [f"{line.label}  vs {line.peer}" for line in shown], fontsize=9)
    axes.set(xlabel="the peer's time over fusewright's", ylim=(len(shown) - 0.4, -0.6))
    axes.grid(color="0.92")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper right", framealpha=1)
    figure.savefig(path, dpi=130, metadata={"Source": digest(folder)})


def _refreshed(root: Path, page: str) -> str:
    text = (root / page).read_text(encoding="utf-8")
    for name, make in PAGES[page].items():
        before, start, rest = text.partition(START.format(name))
        old, end, after = rest.partition(END)
        if not end or "<!--" in old:
            raise ValueError(f"{page} has no section from {START.format(name).strip()} to {END}")
        text = f"{before}{start}{make(root / RESULTS)}\n{end}{after}"
    return text


def stale(root: Path) -> list[str]:
    """The files that no longer show what the results hold."""
    pages = [page for page in PAGES if _refreshed(root, page) != (root / page).read_text(encoding="utf-8")]
    return pages + [PLOT] * (digest(root / RESULTS).encode() not in (root / PLOT).read_bytes())


def write(root: Path) -> None:
    for page, text in {page: _refreshed(root, page) for page in PAGES}.items():
        (root / page).write_text(text, encoding="utf-8")
    draw(root / RESULTS, root / PLOT)


if __name__ == "__main__":
    write(ROOT)
    for row in *HEADLINES, *ROWS:
        if not _lines(ROOT / RESULTS, [row]):
            print(f"Left out, since {row.file}.json has no such time of {row.peer}'s: {row.label}")
