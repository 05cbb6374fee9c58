"""Runs compute-sanitizer over every kernel, first with right indices and then with indices out of range.

    python tools/sanitize.py --json sanitize.json     # memcheck and racecheck, on an sm_90 GPU
    python tools/sanitize.py --coverage               # without a GPU: the kernels that the cases reach, and any other

The exit status is 1 unless every process ends with no report on our code, every kernel has run, and the controls get
their known verdicts.
"""

import argparse
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import arrivals
import survey
import torch
from sanitizer_cases import PACKAGES, RUNS
from sanitizer_controls import CONTROLS, KERNELS

import fusewright
from fusewright.harness import cases, environment, errors
from fusewright.harness.inputs import Inputs
from fusewright.runtime import program
from fusewright.runtime.operator import Operator
from fusewright.runtime.target import SM_90, Target

Result = dict[str, Any]
MARK = "##"
OPTIONS = {
    "memcheck": ["--padding", "256", "--report-api-errors", "no", "--destroy-on-device-error", "kernel"],
    "racecheck": ["--racecheck-report", "analysis", "--racecheck-num-workers", "2", "--print-limit", "0"],
}
COMMON = "--target-processes application-only --show-backtrace no --launch-timeout 0 --max-connections 64".split()


def run_then_corrupt(call: Callable[[], Any], inputs: Inputs) -> list[torch.Tensor]:
    """Puts a third of its operators' pages, slots, expert ids, positions, lengths and bounds out of range."""
    with mock.patch.object(Operator, "__call__", autospec=True, side_effect=Operator.__call__) as run:
        call()
    given = {id(t): t for (operator, arguments, *_), _ in run.call_args_list for t in operator.tensors(arguments)}
    indices = [t for t in given.values() if t is not None and t.dtype in (torch.int32, torch.int64) and t.numel()]
    for t in indices:
        t = t[tuple(slice(None) if stride else slice(1) for stride in t.stride())]  # an expanded dimension once
        limits, largest = torch.iinfo(t.dtype), min(int(t.max()), 2**30)
        wild = t.new_tensor([-1, -2, largest + 1, largest + 70, 2**20, 2**31 - 1, limits.min, limits.max])
        t.copy_(torch.where(inputs.integers(3, *t.shape) == 0, wild[inputs.integers(len(wild), *t.shape)], t))
    return indices


def run_case(label: str, device: torch.device, wild: bool = False, stand_in: Target | None = None) -> survey.Launched:
    """With a `stand_in`, it only reads the plans."""
    name, backend = label.rsplit("@", 1)
    with fusewright.backend("reference"):
        call = RUNS[name, backend](Inputs(device)).call
    with fusewright.backend(backend), torch.autograd.set_multithreading_enabled(False):
        launched = survey.launches(call, stand_in)
        if wild:
            run_then_corrupt(call, Inputs(device))
        if stand_in is None:
            call()
    return launched


def multiply_on_the_host(left: torch.Tensor, right: torch.Tensor, *_: Any, out: torch.Tensor) -> torch.Tensor:
    """With cuBLAS's products, the triangle's backward ends racecheck in an internal error."""
    return out.copy_(left.float().cpu() @ right.float().cpu())


def work(labels: list[str], wild: bool) -> None:
    """The process that the sanitizer watches. It says how far it has come, since it may be ended at any point."""
    device = environment.default_device()
    for label in labels:
        print(MARK, json.dumps({"started": label}), flush=True)
        try:
            if label in CONTROLS:
                CONTROLS[label].run(device)
            launched = [] if label in CONTROLS else run_case(label, device, wild)
            if device.type == "cuda":
                torch.cuda.synchronize()
            news: dict[str, Any] = {"ended": label, "kernels": survey.full_names(launched)}
        except Exception as error:
            news = {"failed": label, "error": errors.describe(error)[:500]}
        print(MARK, json.dumps(news), flush=True)


def reports_in(log: str) -> Counter[str]:
    """Counts reports by their kind, kernel and source lines. Addresses, threads and counts of hazards are left out."""
    found: Counter[str] = Counter()
    for block in re.split(r"^=========\s*$", log, flags=re.MULTILINE):
        lines = [line.removeprefix("=========").strip() for line in block.splitlines()]
        ignored = re.compile(
            r"COMPUTE-SANITIZER|(ERROR|RACECHECK) SUMMARY|by thread|Access|Address|and is|Device Frame"
        )
        if text := " ".join(line for line in lines if line and not ignored.match(line)):
            found[re.sub(r"\+0x[0-9a-f]+| \[\d+ hazards?\]", "", text)] += 1
    return found


def is_role_start(report: str) -> bool:
    """Whether each of its hazards is with the marked load. A report pairs its first access with each of the others."""
    accesses = re.findall(r"(Read|Write) access at \S+ in \S+:(\d+)", report)
    marked = [kind == "Read" and int(line) == arrivals.ROLE_LINE for kind, line in accesses]
    return len(marked) == report.count(" access at ") > 1 and (marked[0] or all(marked[1:]))


def unprinted_reports(log: str) -> int:
    counts = re.search(r"(\d+) hazards? displayed \((\d+) errors?, (\d+) warnings?\)", log)
    return int(counts[2]) + int(counts[3]) - int(counts[1]) if counts else 0


def watch(tool: str, labels: list[str], kernels: list[str], stem: Path, arguments: argparse.Namespace) -> Result:
    log, output = stem.with_suffix(".log"), stem.with_suffix(".out")
    log.write_text("")
    filters = [word for kernel in kernels for word in ("--kernel-name", f"kne={kernel}")]
    command = ["compute-sanitizer", "--tool", tool, *OPTIONS[tool], *COMMON, *filters, "--log-file", str(log)]
    command += [sys.executable, __file__, "--work", *labels]
    variables, seconds = {"FUSEWRIGHT_CHECK": "0", "OMP_NUM_THREADS": "1"}, arguments.timeout
    if tool == "memcheck":
        command.append("--wild")
        variables["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"  # or a kernel could leave its tensor and stay in a block
    elif not arguments.as_built:
        command.append("--rewrite")
        variables["TRITON_CACHE_DIR"] = str(stem.parent / "rewritten-kernels")
    with output.open("w") as sink:
        options: dict[str, Any] = dict(stdout=sink, stderr=subprocess.STDOUT, start_new_session=True)
        process = subprocess.Popen(command, env=os.environ | variables, **options)
        try:
            status = f"exit status {process.wait(seconds)}"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            status = f"ended after {seconds:.0f} s"

    news = [json.loads(line[len(MARK) :]) for line in output.read_text().splitlines() if line.startswith(MARK + " {")]
    ended, text = {each["ended"] for each in news if "ended" in each}, log.read_text()
    problems = {label: f"not reached: {status}" for label in labels}
    problems |= {each["started"]: f"unfinished: {status}" for each in news if "started" in each}
    problems |= {each["failed"]: each["error"] for each in news if "failed" in each}
    problems = {label: problem for label, problem in problems.items() if label not in ended}
    if not problems and "SUMMARY:" not in text:
        problems[stem.name] = f"the sanitizer gave no summary: {status}"
    if (unprinted := unprinted_reports(text)) > 0:
        problems[stem.name] = f"{unprinted} reports were not printed"
    ran = {kernel for each in news for kernel in each.get("kernels", ())}
    return dict(tool=tool, reports=reports_in(text), problems=problems, kernels=ran, ended=len(ended))


def summarise(results: list[Result], expected: list[str]) -> Result:
    ran = set().union(*(result["kernels"] for result in results))
    return dict(
        cases=sum(result["ended"] for result in results),
        kernels=len(ran),
        kernels_not_run=sorted(set(expected) - ran),
        reports=dict(sum((result["reports"] for result in results), Counter()).most_common()),
        role_starts=sum(result["role_starts"] for result in results),
        problems={label: problem for result in results for label, problem in result["problems"].items()},
    )


def sanitize(arguments: argparse.Namespace, labels: list[str], launched: survey.Launched) -> int:
    tools, start = arguments.tool or list(OPTIONS), time.monotonic()
    folder = arguments.logs or Path(tempfile.mkdtemp(prefix="sanitize-"))
    folder.mkdir(parents=True, exist_ok=True)
    kernels = [*survey.names(launched), *(kernel.__name__ for kernel in KERNELS)]
    shares = min(max(1, arguments.jobs // len(tools)), len(labels))
    parts = {f"{tool}-{part}": (tool, labels[part::shares]) for tool in tools for part in range(shares)}
    parts |= {name: (control.tool, [name]) for name, control in CONTROLS.items() if control.tool in tools}

    def run(name: str) -> Result:
        result = watch(*parts[name], kernels, folder / name, arguments)
        starts = [report for report in result["reports"] if is_role_start(report)]
        return result | {"role_starts": sum(map(result["reports"].pop, starts))}

    with ThreadPoolExecutor(len(parts)) as threads:
        results = dict(zip(parts, threads.map(run, parts), strict=True))
    controls = {name: CONTROLS[name].agrees(results.pop(name)) for name in CONTROLS if name in results}
    expected = survey.full_names(launched)
    found = {tool: summarise([r for r in results.values() if r["tool"] == tool], expected) for tool in tools}
    flaws = [each[key] for each in found.values() for key in ("kernels_not_run", "reports", "problems")]
    clean = all(controls.values()) and not any(flaws)
    summary = dict(clean=clean, controls_agree=controls, seconds=round(time.monotonic() - start), **found)
    text = json.dumps({"versions": environment.versions(), **summary}, indent=1)
    print(f"{text}\nThe logs are in {folder}.")
    if arguments.json:
        arguments.json.write_text(text + "\n")
    return int(not clean)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--coverage", action="store_true", help="list the kernels, and run nothing")
    parser.add_argument("--tool", action="append", choices=list(OPTIONS), help="default: both")
    parser.add_argument("--case", "-k", action="append", default=[], help="a shell pattern, such as 'mla/*@hopper'")
    parser.add_argument("--as-built", action="store_true", help="racecheck without rewriting the hand-overs")
    parser.add_argument("--jobs", "-j", type=int, default=min(os.cpu_count() or 1, 16), help="processes")
    parser.add_argument("--timeout", type=float, default=600, help="seconds for each process")
    parser.add_argument("--json", type=Path, help="for the summary")
    parser.add_argument("--logs", type=Path, help="a folder for the sanitizer's own output")
    parser.add_argument("--work", nargs="+", help=argparse.SUPPRESS)
    parser.add_argument("--wild", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--rewrite", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.rewrite:
        arrivals.install()
    if arguments.work:
        if arguments.wild:
            program.MAX_SHARED_SCRATCH_BYTES = -1  # or a kernel could leave its scratch and stay in the allocation
        else:
            vars(torch).update(mm=multiply_on_the_host, bmm=multiply_on_the_host)
        work(arguments.work, arguments.wild)
        return 0
    if not arguments.coverage and not shutil.which("compute-sanitizer"):
        parser.error("compute-sanitizer is not on the PATH; it comes with the CUDA toolkit")
    try:
        labels = cases.matching(list(map("@".join, RUNS)), arguments.case, str)
    except ValueError as error:
        parser.error(str(error))

    launched = [launch for label in labels for launch in run_case(label, torch.device("cpu"), stand_in=SM_90)]
    if not arguments.coverage:
        return sanitize(arguments, labels, launched)
    missed = sorted(survey.every_function(PACKAGES) - survey.reached(launched))
    print(json.dumps({"cases": len(labels), "kernels": survey.full_names(launched), "not_reached": missed}, indent=1))
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
