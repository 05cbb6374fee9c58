"""MD5 digests of results, kept in a JSON file as {platform: {case: {output: digest}}}."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

import torch

from fusewright.harness.accuracy import raw_bytes

Records = dict[str, dict[str, dict[str, str]]]


def digest(tensor: torch.Tensor) -> str:
    md5 = hashlib.md5(f"{tensor.dtype}{list(tensor.shape)}".encode(), usedforsecurity=False)
    md5.update(raw_bytes(tensor).cpu().numpy().tobytes())
    return md5.hexdigest()


def _nested(value: object, depth: int) -> bool:
    if depth == 0:
        return isinstance(value, str)
    return isinstance(value, dict) and all(_nested(inner, depth - 1) for inner in value.values())


def load(path: Path) -> Records:
    try:
        records = json.loads(path.read_text())
    except ValueError as error:
        raise ValueError(f"{path} is not a file of digests: {error}") from error
    if not _nested(records, 3):
        raise ValueError(f"{path} is not a file of digests")
    return records


def save(path: Path, records: Records) -> None:
    path.write_text(json.dumps(records, indent=1, sort_keys=True) + "\n")


def difference(recorded: Mapping[str, str] | None, found: Mapping[str, str]) -> str | None:
    """Why a case does not match its record, or None if it does."""
    if recorded is None:
        return "no record"
    changed = sorted(name for name in recorded.keys() | found.keys() if recorded.get(name) != found.get(name))
    return f"bits differ from the record in {', '.join(changed)}" if changed else None
