"""The hardware that a call is compiled for."""

import functools
import importlib.util
import os
import re
from typing import NamedTuple

import torch

from fusewright.runtime import internals


class Target(NamedTuple):
    vendor: str  # "cuda", "hip", or "interpreter" for Triton's interpreter
    arch: int | str  # 90 for sm_90, "gfx942" for an AMD GPU
    num_sms: int
    shared_bytes: int  # the most that one block may use
    l2_bytes: int = 4 * 2**20
    real_arch: int | None = None  # of a GPU that runs an older one's instructions; kernels are assembled for this

    @property
    def has_pdl(self) -> bool:
        """Whether a kernel may start before the one ahead of it in the stream has ended."""
        return self.vendor == "cuda" and int(self.arch) >= 90

    @property
    def has_clusters(self) -> bool:
        """Whether blocks may be launched in clusters, which run at once and have a barrier."""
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


SM_80 = Target("cuda", 80, 108, 166_912, 40 * 2**20)  # A100
SM_86 = Target("cuda", 86, 82, 101_376, 6 * 2**20)  # RTX 3090
SM_89 = Target("cuda", 89, 128, 101_376, 72 * 2**20)  # RTX 4090
SM_90 = Target("cuda", 90, 132, 232_448, 50 * 2**20)  # H100 SXM
SM_100 = Target("cuda", 100, 148, 232_448, 126 * 2**20)  # B200
SM_120 = Target("cuda", 120, 170, 101_376, 96 * 2**20)  # RTX 5090
GFX942 = Target("hip", "gfx942", 304, 65_536)  # MI300X
GFX950 = Target("hip", "gfx950", 256, 163_840)  # MI355X
KNOWN = {str(each): each for each in (SM_90, SM_80, SM_86, SM_89, SM_100, SM_120, GFX942, GFX950)}
RUN_AS = {str(each): each for each in (SM_80, SM_86, SM_89)}  # whose instructions a later GPU can run
MIN_ARCH = 80  # older NVIDIA GPUs have no bf16 and no cp.async
INTERPRETER = Target("interpreter", "interpreter", 8, 232_448)

_interpret_variable = internals.variable("TRITON_INTERPRET")


def named(name: str) -> Target:
    """Any GPU by its name, such as "sm_121" or "gfx1100". One that is not known gets the sizes of a relative."""
    if name in KNOWN:
        return KNOWN[name]
    if (match := re.fullmatch(r"sm_(\d{2,3})", name)) and (arch := int(match[1])) >= MIN_ARCH:
        relative = SM_80 if arch == 87 else SM_100 if 100 <= arch < 120 else SM_86
        return relative._replace(arch=arch)
    if re.fullmatch(r"gfx[0-9a-f]{3,4}", name):
        return GFX942._replace(arch=name)
    raise ValueError(f"the target is {name!r}; accepted: sm_{MIN_ARCH} or later, or an AMD GPU such as gfx942")


def too_old(target: Target) -> str | None:
    """Why no kernel runs on the target, or None."""
    if target.vendor != "cuda" or int(target.arch) >= MIN_ARCH:
        return None
    return (
        f"the kernels need sm_{MIN_ARCH} (Ampere) or later, and this GPU is {target}. To run the plain PyTorch "
        "instead, which is much slower, set FUSEWRIGHT_BACKEND=reference"
    )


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
    num_sms, l2_bytes = gpu.multi_processor_count, gpu.L2_cache_size
    if torch.version.hip:
        return Target("hip", gpu.gcnArchName.split(":")[0], num_sms, gpu.shared_memory_per_block, l2_bytes)
    shared_bytes = gpu.shared_memory_per_block_optin  # type: ignore[attr-defined]
    own = Target("cuda", 10 * gpu.major + gpu.minor, num_sms, shared_bytes, l2_bytes)
    return posing_as(own, name) if (name := os.environ.get("FUSEWRIGHT_RUN_AS")) else own


def posing_as(own: Target, name: str) -> Target:
    """An older GPU's instructions and shared memory, on this one's SMs and L2."""
    older = {known: each for known, each in RUN_AS.items() if int(each.arch) <= int(own.arch)}
    if name not in older:
        accepted = ", ".join(older) or "none"
        raise ValueError(f"the GPU to run as (--as, FUSEWRIGHT_RUN_AS) is {name!r}; accepted on {own}: {accepted}")
    if older[name].arch == own.arch:
        return own
    shared_bytes = min(own.shared_bytes, older[name].shared_bytes)
    return own._replace(arch=older[name].arch, shared_bytes=shared_bytes, real_arch=int(own.arch))
