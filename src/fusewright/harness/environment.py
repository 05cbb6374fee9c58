"""The machine and the versions that a result belongs to."""

import importlib
import platform
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path

import torch

import fusewright
from fusewright.runtime import target as targets


def default_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def device_name(device: torch.device) -> str:
    """It says so if the GPU runs an older one's instructions, since its results are then of neither."""
    if device.type != "cuda":
        return f"{platform.machine()} CPU"
    name, target = torch.cuda.get_device_name(device), targets.target_of(device)
    return f"{name} running {target}'s instructions" if target and target.real_arch else name


def versions(packages: Iterable[str] = ()) -> dict[str, str]:
    """Asks the modules themselves: package metadata can describe another copy than the one imported."""
    names = ["fusewright", "torch", *(["triton"] if targets.has_triton() else []), *packages]
    found = {name: str(importlib.import_module(name).__version__) for name in names}
    return {"python": platform.python_version(), **found}


def platform_key(device: torch.device) -> str:
    """What decides a result's bits, apart from fusewright itself."""
    target, installed = targets.target_of(device), versions()
    if target is None:
        return f"{device_name(device)}, torch {installed['torch']}"
    return f"{device_name(device)}, triton {installed['triton']} for {target}"


def commit() -> str | None:
    """The commit of the checkout that the package runs from, with "-dirty" if it has changes."""
    root = Path(fusewright.__file__).parents[2]
    if not (root / ".git").exists() or not shutil.which("git"):
        return None
    command = ["git", "-C", str(root), "describe", "--always", "--dirty", "--exclude=*"]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip() or None
