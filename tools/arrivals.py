"""Rewrites a kernel's hand-overs between warp roles into the form that racecheck can follow.

A role gathers at a barrier, and one of its threads then arrives on an mbarrier. That orders the accesses of all its
threads, but racecheck credits only the one. Here every thread arrives. An arrival with no such barrier before it is
left to its one thread, so the rewrite hides no missing barrier.
"""

import re
from typing import Any

import triton

SCALE = 512  # arrivals for each one of the original: more than a role has threads
ROLE_LINE = 1

_INIT = re.compile(r"(mbarrier\.init\S* \[.*\]), (\d+);")
_ARRIVAL = re.compile(r"@(%p\d+) mbarrier\.arrive(\.expect_tx)?\S* _, (\[.*\])(?:, (\d+))?;")
_COPIES_ARRIVAL = re.compile(r"cp\.async\.mbarrier\.arrive\.noinc\S*\s+(\[.*\]);")
_ROLE_BARRIER = re.compile(r"bar\.sync\s+(\d+), (\d+);")
_ENDS_GATHERING = re.compile(
    r"^\$L__BB|\b(ld|st|atom|red)\.\S*shared|\b(ld|st)matrix\.|wgmma\.|cp\.async\.(c[ag]|wait)"
)
_ROLE_READ = re.compile(r"(barrier\.sync\s+1;\n(?:.*\n){0,2}?)(\s*ld\.shared\.b8.*\n)(?=\s*setp)")
_ARRIVE = "mbarrier.arrive.shared::cta.b64 _,"


def _before_arrival(arrival: re.Match[str], gathered: re.Match[str] | None) -> str:
    """All but the original arrival, which comes last, so that no phase ends before its bytes are expected."""
    elected, expects, address, operand = arrival.groups()
    missing = (SCALE - 1) * (1 if expects else int(operand or 1))
    if gathered is None:
        return f"@{elected} {_ARRIVE} {address}, {missing};"
    barrier, threads = gathered.groups()
    everyone = f"{{ .reg .pred any; bar.red.or.pred any, {barrier}, {threads}, {elected}; @any {_ARRIVE} {address}; }}"
    return f"{everyone} @{elected} {_ARRIVE} {address}, {missing - int(threads)};"


def from_every_thread(ptx: str) -> str:
    if not _ROLE_BARRIER.search(ptx):
        return ptx
    lines, gathered = [], None
    for line in ptx.splitlines():
        if arrival := _ARRIVAL.search(line):
            lines.append(_before_arrival(arrival, gathered))
        elif arrival := _COPIES_ARRIVAL.search(line):
            lines.append(f"{_ARRIVE} {arrival[1]}, {SCALE - 1};")
        elif _ENDS_GATHERING.search(line):
            gathered = None
        else:
            gathered = _ROLE_BARRIER.search(line) or gathered
        lines.append(_INIT.sub(lambda init: f"{init[1]}, {int(init[2]) * SCALE};", line))
    return "\n".join([*lines, ""])


def with_role_read_marked(ptx: str) -> str:
    """Puts on line ROLE_LINE, where no other code is, the load in Triton's prologue that tells a warp its role."""

    def mark(found: re.Match[str]) -> str:
        place = re.findall(r"\.loc\s.*", ptx[: found.end()])[-1]
        return f"{found[1]}\t.loc 1 {ROLE_LINE} 0\n{found[2]}\t{place}\n"

    return _ROLE_READ.sub(mark, ptx)


def install() -> None:
    """For all that this process compiles. Triton's cache must be a folder of its own."""

    def hook(_: Any, stages: dict[str, Any], *__: Any) -> None:
        make = stages["ptx"]
        stages["ptx"] = lambda *arguments: with_role_read_marked(from_every_thread(make(*arguments)))

    triton.knobs.runtime.add_stages_inspection_hook = hook
