"""The hardware that a call is compiled for."""

import functools
import importlib.util
import os
from typing import NamedTuple

import torch

from fusewright.runtime import internals


class Target(NamedTuple):
    vendor: str  # "cuda", "hip", or "interpreter" for Triton's interpreter
    arch: int | str  # 90 for sm_90, "gfx942" for an AMD GPU
    num_sms: int
    shared_bytes: int  # the most that one block may use

    @property
    def has_pdl(self) -> bool:
        """Whether a kernel may start before the one ahead of it in the stream has ended."""
        return self.vendor == "cuda" and int(self.arch) >= 90

    @property
    def has_fp8(self) -> bool:
        """Whether Triton converts e4m3 here. Elsewhere, kernels decode its bits."""
        return self.vendor == "cuda" and int(self.arch) >= 89

    @property
    def has_bf16_pairs(self) -> bool:
        """Whether PTX adds and multiplies two bf16 numbers at once here."""
        return self.vendor == "cuda" and int(self.arch) >= 90

    def __str__(self) -> str:
        return f"sm_{self.arch}" if self.vendor == "cuda" else str(self.arch)


SM_80 = Target("cuda", 80, 108, 166_912)
SM_86 = Target("cuda", 86, 82, 101_376)
SM_89 = Target("cuda", 89, 128, 101_376)
SM_90 = Target("cuda", 90, 132, 232_448)
SM_100 = Target("cuda", 100, 148, 232_448)
SM_120 = Target("cuda", 120, 170, 101_376)
GFX942 = Target("hip", "gfx942", 304, 65_536)
GFX950 = Target("hip", "gfx950", 256, 163_840)
INTERPRETER = Target("interpreter", "interpreter", 8, 232_448)

_interpret_variable = internals.variable("TRITON_INTERPRET")


def interpreting() -> bool:
    return (_interpret_variable() or "0").lower() in ("1", "true", "on", "yes")


@functools.cache
def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def target_of(device: torch.device) -> Target | None:
    """What Triton would compile for on `device`, or None if it cannot run there."""
    if not has_triton():
        return None
    if interpreting():
        return INTERPRETER
    if device.type != "cuda":
        return None
    return _gpu_target(torch.cuda.current_device() if device.index is None else device.index)


@functools.cache
def _gpu_target(device: int) -> Target:
    gpu = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Target("hip", gpu.gcnArchName.split(":")[0], gpu.multi_processor_count, gpu.shared_memory_per_block)
    shared_bytes = gpu.shared_memory_per_block_optin  # type: ignore[attr-defined]
    own = Target("cuda", 10 * gpu.major + gpu.minor, gpu.multi_processor_count, shared_bytes)
    return posing_as(own, name) if (name := os.environ.get("FUSEWRIGHT_RUN_AS")) else own


def posing_as(own: Target, name: str) -> Target:
    """An older GPU's instructions and shared memory, on this one's SMs."""
    older = {str(each): each for each in (SM_80, SM_86, SM_89) if int(each.arch) <= int(own.arch)}
    if name not in older:
        raise ValueError(f"FUSEWRIGHT_RUN_AS is {name!r}; accepted on {own}: {', '.join(older)}")
    return own._replace(arch=older[name].arch, shared_bytes=min(own.shared_bytes, older[name].shared_bytes))
