"""`fusewright info`."""

from typing import Any

import torch

from fusewright.cli import common
from fusewright.harness import environment
from fusewright.harness.tables import Table
from fusewright.runtime import backends, internals
from fusewright.runtime import target as targets
from fusewright.runtime.operator import OPERATORS, Operator


def describe_gpu(device: torch.device) -> str:
    if device.type != "cuda":
        return "none"
    gpu = torch.cuda.get_device_properties(device)
    size = f"{gpu.multi_processor_count} SMs, {gpu.total_memory / 2**30:.0f} GiB"
    return f"{environment.device_name(device)} ({targets.target_of(device) or 'no Triton'}, {size})"


def _without_kernels(operator: Operator[Any], device: torch.device) -> list[str]:
    return backends.on_cpu(operator.package) if device.type == "cpu" else ["reference"]


def info() -> None:
    """Show the GPU, the versions, and the backend that each operator will take."""
    device, _ = common.prepare(interpret=False)
    facts = {"GPU": describe_gpu(device), "triton": "not installed", **environment.versions()}
    if commit := environment.commit():
        facts["commit"] = commit
    slower = ", ".join(name for name, works in internals.probed.items() if not works)
    facts["fast paths"] = f"slower substitutes for {slower}" if slower else f"all {len(internals.probed)} tried work"
    common.say("\n".join(f"{name:<12}{value}" for name, value in facts.items()) + "\n")

    rows = []
    with common.user_errors():
        for name, operator in sorted(OPERATORS.items()):
            target = backends.target_for(name, device)
            names = (
                backends.candidates(name, operator.package, target) if target else _without_kernels(operator, device)
            )
            rows.append({"operator": name, "backend": ", then ".join(names)})
    common.show(Table("torch.ops.fusewright", rows))
    common.say("A call takes the first backend that supports it; fusewright.trace() shows which.")
