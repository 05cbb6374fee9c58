"""Warms each case of `benchmarks/first_call.py` up for sm_90, then calls it, and prints what each phase built.

Triton's dispatcher and its keys are real. The compiler behind it is not, but for one small kernel.
"""

import json
import runpy
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import fusewright
from fusewright import moe
from fusewright.runtime import offline
from fusewright.runtime.target import SM_90

script = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/first_call.py")))
built = []


def build(source, **options):
    built.append(source.name)
    return SimpleNamespace(hash=str(len(built)), name=source.name)


def builds(call):
    before = len(built)
    call()
    return len(built) - before


def sweep(case, sizes):
    """The calls are on other tensors than the warm-up's."""
    warm, serve = (partial(script.both_ways, case.make()) for _ in range(2))
    return dict(
        early=builds(lambda: fusewright.warmup(warm, sizes)), late=builds(lambda: [serve(size) for size in sizes])
    )


with offline.compiling_for(SM_90):
    report = dict(real=fusewright.warmup(lambda tokens: moe.route(script.values(tokens, 8), 2), [1, 50]))
    with mock.patch("triton.compiler.compile", build), mock.patch.object(offline, "collect"):
        linear = script.CASES["moe.linear"].make()
        fusewright.warmup(linear, [1])
        report["beyond"] = builds(lambda: linear(2))
        report["cases"] = {
            name: sweep(case, [size for size in (1, 2, 5, 16, 33, 64, 200) if size <= case.size])
            for name, case in script.CASES.items()
        }
print(json.dumps(report))
