"""Plants faults in kernels, one at a time in a copy of the source, and confirms that the tests catch each.

    python tools/plant_faults.py portable             # without a GPU, in Triton's interpreter
    python tools/plant_faults.py hopper --jobs 12     # on an sm_90 GPU; likewise `ampere`, from sm_80 on

A fault counts as caught only if its tests pass without it, and with it fail on an assertion. A kernel that no longer
compiles would prove nothing.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]


class Fault(NamedTuple):
    name: str
    file: str  # under src/fusewright
    right: str
    wrong: str
    tests: str  # under tests, then an expression for pytest's -k


MLA = "mla/test_decode.py test_paged and native"
ATTENTION = "attention/test_attention.py test_results_and_gradients"
MOE = "moe/test_experts.py test_results"
TRIMUL = "trimul/test_kernels.py"
TRIMUL_HOPPER = f"{TRIMUL} test_hopper_kernels"
SUM_OF_A_TILE = " " * 12 + "row_max, row_sum = new_max, row_sum * decay + gl.sum(weights, 1)"  # in the main loop
FIRST_GAIN = Fault(
    "the gradient of the triangle update's first gain is 2% off", "trimul/update/packing.py",
    "d_norm[0] + d_norm[1] * centres", "(d_norm[0] + d_norm[1] * centres) * (1.0 if OUTER else 1.02)",
    f"{TRIMUL} test_gradients_past_a_steady_channel",
)  # fmt: skip
FAULTS = {
    "portable": [
        Fault("decode drops a request's last tile", "mla/decode/portable/kernel.py",
              "for step in range(segment.steps):", "for step in range(segment.steps - (segment.steps > 1)):", MLA),
        Fault("decode sees one key too many", "mla/decode/portable/kernel.py",
              "tokens[None, :] < limits[:, None]", "tokens[None, :] <= limits[:, None]", MLA),
        Fault("decode's scale is 2% off", "mla/decode/portable/kernel.py",
              "common.capped(call, scores * scale, SPEC)", "common.capped(call, scores * scale * 1.02, SPEC)", MLA),
        Fault("attention drops its last full tile", "attention/flash/portable/forward.py",
              "loop.steps if full or REDO else", "loop.steps - 1 if full or REDO else", ATTENTION),
        Fault("a mask hides one row too few", "attention/flash/common.py",
              "(rows >= ranges.start)", "(rows > ranges.start)", ATTENTION),
        Fault("a projection drops its last step", "moe/gemm/portable.py",
              "for step in range(steps):", "for step in range(steps - (steps > 1)):", "moe/test_products.py ragged"),
        Fault("routing weights are 2% off", "moe/gemm/steps.py",
              "found.to(tl.float32) * shares, 0)", "found.to(tl.float32) * shares, 0) * 1.02", MOE),
        Fault("RoPE's sine is 2% off", "device/rope.py",
              "second * sin * -1.0", "second * sin * -1.02", "rope/test_rotate.py test_matches_complex"),
        Fault("the triangle update's gates are 5% too steep", "trimul/update/portable/forward.py",
              "tl.sigmoid(2 * (", "tl.sigmoid(2.1 * (", f"{TRIMUL} pass_the_checks"),
        FIRST_GAIN,
    ],
    "hopper": [
        Fault("swap-AB decode sees one key too many", "mla/decode/hopper/decode_swap_ab.py",
              "[None, :] < (limits - step", "[None, :] <= (limits - step", MLA),
        Fault("MXFP4 decode sees one key too many", "mla/decode/hopper/decode_mxfp4.py",
              "[None, :] < (limits - step", "[None, :] <= (limits - step", "mla/test_decode.py test_paged and mxfp4"),
        Fault("m64 decode sees one key too few", "mla/decode/hopper/decode_m64.py",
              "tokens[None, :] < limits[:, None]", "tokens[None, :] + 1 < limits[:, None]", MLA),
        Fault("attention drops a tile from its sums", "attention/flash/hopper/forward.py",
              SUM_OF_A_TILE, f"{SUM_OF_A_TILE} * (turn != end - 1)", ATTENTION),
        Fault("a mask hides one row too few", "attention/flash/common.py",
              "_bits_from(ranges.start, first_rows)", "_bits_from(ranges.start + 1, first_rows)", ATTENTION),
        Fault("attention's dQ is 2% off", "attention/flash/hopper/backward_d128.py",
              "* call.sizes.sm_scale", "* call.sizes.sm_scale * 1.02",
              "attention/test_hopper.py test_kernels and fused"),
        Fault("a projection drops its last columns", "moe/gemm/nvidia/gemm_small_m.py",
              "present & (columns < call.columns)", "present & (columns < call.columns - 16)", MOE),
        Fault("the triangle update's norms are 5% off", "trimul/update/hopper/norms.py",
              "(1.0 / WIDTH) + eps)", "(1.0 / WIDTH) + eps) * 1.05", TRIMUL_HOPPER),
        Fault("the triangle update's widest norms are 5% off", "trimul/update/hopper/norms.py",
              "offset * offset + eps)", "offset * offset + eps) * 1.05", TRIMUL_HOPPER),
        Fault("the last stage in lockstep takes the wrong centres", "trimul/update/hopper/lockstep.py",
              "_per_channel(table, zero + 1)", "_per_channel(table, zero)", TRIMUL_HOPPER),
        Fault("the contraction repeats its first block", "trimul/update/hopper/contraction.py",
              "turn % depth * BLOCK", "turn % depth * 0", f"{TRIMUL} test_the_hopper_contraction"),
        Fault("a launch leaves its tile counter at 1", "trimul/update/hopper/tile_io.py",
              "gl.store(counter, 0,", "gl.store(counter, 1,", f"{TRIMUL} test_a_long_hopper_schedule"),
        FIRST_GAIN,
    ],
    "ampere": [
        Fault("attention drops a tile from its sums", "attention/flash/ampere/forward.py",
              "+ _lane_sums(weights)", "+ _lane_sums(weights) * (step != 1)", ATTENTION),
        Fault("attention's dQ is 2% off", "attention/flash/ampere/keys.py",
              "* call.sizes.sm_scale", "* call.sizes.sm_scale * 1.02", "attention/test_ampere.py masked"),
        Fault("the backward masks a step as the one before", "attention/flash/ampere/backward_d128.py",
              "(ranges, first + SPEC.block_m)", "(ranges, first)", "attention/test_ampere.py masked"),
    ],
}  # fmt: skip


def first_failure(backend: str, tests: str, fault: Fault | None = None) -> tuple[str, str] | None:
    """The first test that fails, and its message. Raises if pytest fails otherwise, or runs nothing."""
    with tempfile.TemporaryDirectory() as folder:
        source, report = Path(folder, "src"), Path(folder, "report.xml")
        shutil.copytree(ROOT / "src", source, ignore=shutil.ignore_patterns("__pycache__"))
        if fault:
            file = source / "fusewright" / fault.file
            file.write_text(planted(file.read_text(), fault))
        path, _, names = tests.partition(" ")
        command = [sys.executable, "-m", "pytest", f"tests/{path}", "-k", f"{backend} and ({names or backend})", "-xq"]
        command += ["-p", "no:cacheprovider", f"--junitxml={report}"]
        paths = os.pathsep.join(filter(None, [str(source), os.environ.get("PYTHONPATH")]))
        variables = os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"}
        run = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
        ran = [] if run.returncode > 1 else ElementTree.parse(report).findall(".//testcase")
    for test in ran:
        if (failure := test.find("failure")) is not None:
            return test.attrib["name"], failure.attrib["message"]
    if run.returncode or all(test.find("skipped") is not None for test in ran):
        raise RuntimeError(f"{tests} did not run on {backend}:\n{run.stdout[-2000:]}{run.stderr[-2000:]}")
    return None


def planted(text: str, fault: Fault) -> str:
    if text.count(fault.right) != 1:
        raise ValueError(f"{fault.file} has {fault.right!r} {text.count(fault.right)} times; accepted: once")
    return text.replace(fault.right, fault.wrong)


def verdict(without: tuple[str, str] | None, failure: tuple[str, str] | None) -> tuple[bool, str]:
    if without:
        return False, f"{without[0]} fails without the fault: {without[1][:200]}"
    if failure is None:
        return False, "every test passes"
    test, message = failure
    is_wrong_answer = message.startswith(("assert", "AssertionError")) and "CompilationError" not in message
    return is_wrong_answer, f"{test}: {message.splitlines()[0][:140]}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("backend", choices=list(FAULTS))
    parser.add_argument("--only", "-k", default="", help="the faults with this in their name or file")
    parser.add_argument("--jobs", "-j", type=int, default=1, help="runs of pytest at a time")
    arguments = parser.parse_args()
    backend = arguments.backend
    faults = [fault for fault in FAULTS[backend] if arguments.only in fault.name + fault.file]
    if not faults:
        parser.error(f"no fault matches {arguments.only!r}")

    missed = 0
    with ThreadPoolExecutor(arguments.jobs) as threads:
        suites = dict.fromkeys(fault.tests for fault in faults)
        controls = {tests: threads.submit(first_failure, backend, tests) for tests in suites}
        runs = [threads.submit(first_failure, backend, fault.tests, fault) for fault in faults]
        for fault, run in zip(faults, runs, strict=True):
            try:
                caught, detail = verdict(controls[fault.tests].result(), run.result())
            except (RuntimeError, ValueError) as error:
                caught, detail = False, str(error)
            missed += not caught
            print(f"{'caught' if caught else 'MISSED':<8}{fault.name}\n{'':8}{detail}", flush=True)
    print(f"{len(faults) - missed} of {len(faults)} faults were caught.")
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
