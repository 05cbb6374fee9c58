"""Prints each launch of the check cases: a hash of its kernel's PTX, its grid, its options and its scalars.

    python tools/fingerprints.py > before.txt     # and again after a change; then compare the two with diff

Names and line numbers are left out of the hash, so it survives a move or a rename. Equal lines mean that the GPU does
the same work. It compiles for a GPU that need not be there.
"""

import argparse
import hashlib
import os
import re
from typing import Any

import torch

import fusewright
from fusewright.harness import cases, checking
from fusewright.harness.families import FAMILIES
from fusewright.harness.inputs import Inputs
from fusewright.runtime import dry_run, internals
from fusewright.runtime import target as targets
from fusewright.runtime.plan import SPAN, Plan, Tma


def fingerprint(compiled: Any) -> str:
    ptx = re.sub(r"//.*|^\s*\.(loc|file)\b.*", "", compiled.asm["ptx"], flags=re.MULTILINE).partition(".section")[0]
    return hashlib.sha256(" ".join(ptx.replace(compiled.name, "kernel").split()).encode()).hexdigest()[:12]


def describe(leaf: Any) -> str:
    """A pointer is a made-up address, which holds the number of its buffer and its offset there."""
    if isinstance(leaf, Tma):
        return f"tma({leaf.tensor.data_ptr():#x}, {list(leaf.shape)}, {list(leaf.strides)}, {list(leaf.box)})"
    return f"{leaf:#x}" if isinstance(leaf, int) and leaf >= SPAN else repr(leaf)


def show(plan: Plan) -> None:
    from fusewright.runtime import kernels  # it imports Triton, which must first see the variables that `main` sets

    for launch, kernel in zip(plan.launches, kernels.compile_plan(plan), strict=True):
        leaves = [describe(leaf) for leaf in kernels.flatten(launch, plan).leaves]
        print(" ", fingerprint(kernel.compiled), launch.grid, launch.options, *leaves, flush=True)


def main() -> None:
    os.environ.pop("TRITON_INTERPRET", None)
    os.environ["TRITON_DISABLE_LINE_INFO"] = "1"
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--case", "-k", action="append", default=[], help="a shell pattern, such as 'mla/decode/*'")
    parser.add_argument("--target", choices=[name for name in targets.KNOWN if "sm_" in name], default="sm_90")
    arguments = parser.parse_args()
    target = targets.KNOWN[arguments.target]
    checks = {f"{family.name}/{case.name}": case for family in FAMILIES.values() for case in family.checks}
    for name in cases.matching(list(checks), arguments.case, str):
        with fusewright.backend("reference"):
            call = checks[name].build(Inputs(torch.device("cpu"))).call
        for backend in checking.kernel_backends(checks[name], target):
            print(name, backend)
            with internals.absent_gpu(target.vendor, target.arch), dry_run.reading(show, target):
                fusewright.backend(backend)(call)()


if __name__ == "__main__":
    main()
