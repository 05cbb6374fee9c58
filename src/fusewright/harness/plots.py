"""A benchmark run as bar charts. Importing this needs matplotlib."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from fusewright.harness.benchmarking import Measurement
from fusewright.harness.results import Run


def _chart(title: str, cases: Sequence[Measurement]) -> Figure:
    """Speeds are relative to ours, so cases of very different sizes share one axis."""
    speeds: dict[str, dict[int, float]] = defaultdict(dict)
    for place, case in enumerate(cases):
        speeds["fusewright"][place] = 1.0
        for name, speedup in case.speedups.items():
            speeds[name][place] = 1 / speedup
        if case.share_of_ceiling:
            speeds["ceiling"][place] = 1 / case.share_of_ceiling

    figure = Figure(figsize=(max(5, 2 + 1.1 * len(cases)), 3.6), layout="constrained")
    axes = figure.subplots()
    width = 0.8 / len(speeds)
    for index, (name, bars) in enumerate(speeds.items()):
        places = [place - 0.4 + (index + 0.5) * width for place in bars]
        axes.bar(places, list(bars.values()), width, label=name, color="0.8" if name == "ceiling" else None)
    labels = [f"{case.name.rpartition('/')[2]}\n{case.ours.microseconds:.1f} µs" for case in cases]
    axes.set_xticks(range(len(cases)), labels)
    axes.set(title=title, ylabel="speed, relative to fusewright")
    figure.legend(loc="outside lower center", ncols=len(speeds), frameon=False)
    return figure


def draw(run: Run, folder: Path) -> list[Path]:
    """Writes one PNG for each group of cases, and returns their paths."""
    groups = defaultdict(list)
    for case in run.right():
        groups[f"{case.family}/{case.name}".rpartition("/")[0]].append(case)
    folder.mkdir(parents=True, exist_ok=True)
    paths = {name: folder / f"{name.replace('/', '-')}.png" for name in groups}
    for name, cases in groups.items():
        _chart(f"{name} on {run.device}", cases).savefig(paths[name], dpi=130)
    return list(paths.values())
