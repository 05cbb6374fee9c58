"""`fusewright bench` and `fusewright report`."""

import datetime
import importlib.util
from pathlib import Path
from typing import Annotated

import typer

from fusewright.cli import common
from fusewright.harness import cases, compiling, environment, results, tables
from fusewright.harness.benchmarking import Bench
from fusewright.harness.inputs import BulkInputs

PlotFolder = Annotated[Path | None, typer.Option("--plot", file_okay=False, help="Draw charts into this folder.")]
METHODS = {
    "cuda": "Median GPU time of a call in a CUDA graph, over enough input copies to miss L2; "
    "`host` cases give the CPU time of an eager call.",
    "cpu": "No GPU: these are wall-clock times of the plain PyTorch reference, or of the cpu backend where a row says "
    "so, and say nothing of the GPU kernels' speed.",
}
POSING = (
    " Our kernels keep to {0}'s instructions and shared memory. The SMs, the memory, the ceilings and PyTorch's own "
    "kernels are still this GPU's, so these are not the times of an {0} GPU."
)


def _prepare_plots(folder: Path) -> None:
    if not importlib.util.find_spec("matplotlib"):
        raise ValueError('--plot needs matplotlib: run `pip install -e ".[plot]"` in the checkout')
    folder.mkdir(parents=True, exist_ok=True)


def _draw(run: results.Run, folder: Path) -> None:
    from fusewright.harness import plots

    typer.echo(f"Drew {len(plots.draw(run, folder))} charts in {folder}.", err=True)


def bench(
    family: common.FamilyName = None,
    patterns: common.Patterns = None,
    small: Annotated[bool, typer.Option("--small", help="A few small cases. Always so without a GPU.")] = False,
    peers: Annotated[bool, typer.Option(help="Time the peers that are installed.")] = True,
    json: Annotated[Path | None, typer.Option(dir_okay=False, help="Write the results to this file.")] = None,
    commit: Annotated[str | None, typer.Option(help="For the results. Default: the checkout's.")] = None,
    plot: PlotFolder = None,
    run_as: common.RunAs = None,
    workers: common.Workers = None,
    list_only: common.ListOnly = False,
) -> None:
    """Check, then time, the operators and their peers."""
    device, target = common.prepare(interpret=False, timed=not list_only, run_as=run_as)
    on_gpu = device.type == "cuda"
    selection = common.chosen(family, patterns, lambda f: f.benchmarks if on_gpu and not small else f.small_benchmarks)
    if list_only:
        common.list_and_exit(selection)
    common.require_kernels(target, None)
    with common.user_errors():
        if json:
            common.require_writable(json)
        if plot:
            _prepare_plots(plot)

    if on_gpu and target:
        jobs = [compiling.Job(case, target) for _, case in selection]
        common.compile_ahead(jobs, workers, run_length=max(1, len(jobs) // 32))
    today, commit = datetime.date.today().isoformat(), commit or environment.commit()
    method = METHODS[device.type] + (POSING.format(target) if target and target.real_arch else "")
    run = results.Run(environment.device_name(device), method, today, commit, {})
    bench = Bench(BulkInputs(device), with_peers=peers and on_gpu)
    for owner, case in common.progress(selection, "Timing"):
        run.measurements.append(bench.measure(owner.name, case))
        run.add_ratios(owner.name, owner.ratios)
        run.versions = environment.versions(bench.working_peers.values())
        if json:
            results.save(json, run)  # after each case, so that an interrupted run keeps what it has

    for table in tables.tables(run):
        common.show(table)
    common.say("\n".join([tables.caption(run), *tables.peer_notes(run)]))
    if bench.absent_packages:
        common.say(f"Peers that are not installed, and were not timed: {', '.join(sorted(bench.absent_packages))}.")
    if plot:
        _draw(run, plot)
    failures = common.Failures()
    for case_run in run.measurements:
        if problem := case_run.ours.problem:
            repeat = [
                "bench",
                case_run.family,
                "--case",
                case_run.name,
                *["--small"] * small,
                *common.as_option(target),
            ]
            failures.report(f"{case_run.family} {case_run.name}", problem, *repeat)
    failures.finish(len(run.measurements), "checks of the timed cases")


def report(
    file: Annotated[Path, typer.Argument(help="Written by `bench --json`.")],
    patterns: common.Patterns = None,
    plot: PlotFolder = None,
) -> None:
    """Print saved benchmark results as Markdown."""
    with common.user_errors():
        run = results.load(file)
        run.measurements = cases.matching(run.measurements, patterns or [], lambda measurement: measurement.name)
        if plot:
            _prepare_plots(plot)
    typer.echo(tables.markdown(run), nl=False)
    if plot:
        _draw(run, plot)
