"""The tensors in a folder's safetensors files, each of which can be read in part.

The safetensors library maps whole files, which then count as the process's memory, and its errors name no tensor.
"""

import json
import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

INDEX, SINGLE, WEIGHTS = "model.safetensors.index.json", "model.safetensors", "model*.safetensors"
LARGEST_HEADER = 100_000_000  # the format's own limit
DTYPES = {
    "BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu,
    "U8": torch.uint8, "I8": torch.int8, "U32": torch.uint32, "I32": torch.int32, "I64": torch.int64,
}  # fmt: skip


@dataclass(frozen=True)
class Stored:
    """A tensor on disk, or a run along its first axis."""

    file: Path
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    offset: int

    def __str__(self) -> str:
        return f"{self.file}: {self.name}"

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __getitem__(self, index: int | slice) -> "Stored":
        chosen, rest = range(self.shape[0])[index], self.shape[1:]
        first, shape = (chosen, rest) if isinstance(chosen, int) else (chosen.start, (len(chosen), *rest))
        return replace(self, shape=shape, offset=self.offset + first * math.prod(rest) * self.dtype.itemsize)

    def read(self, out: Tensor | None = None) -> Tensor:
        out = torch.empty(self.shape, dtype=self.dtype, device="cpu") if out is None else out
        with self.file.open("rb") as stream:
            stream.seek(self.offset)
            if stream.readinto(out.view(-1).view(torch.uint8).numpy().data) != self.nbytes:
                raise ValueError(f"{self} is cut short: the file changed while it was being read")
        return out

    def require(self, shape: tuple[int, ...], *dtypes: torch.dtype) -> None:
        if self.shape != shape:
            raise ValueError(f"{self} has shape {list(self.shape)}; accepted: {list(shape)}")
        if dtypes and self.dtype not in dtypes:
            raise ValueError(f"{self} has dtype {self.dtype}; accepted: {', '.join(map(str, dtypes))}")


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"{file} is not JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{file} holds a {type(content).__name__}; accepted: a JSON object")
    return content


def _described(file: Path, name: str, entry: dict[str, Any], start: int) -> Stored:
    try:
        first, end = map(int, entry["data_offsets"])
        stored = Stored(file, name, DTYPES[entry["dtype"]], tuple(map(int, entry["shape"])), start + first)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{file}: {name} is described as {entry}, which cannot be read") from error
    if first < 0 or end - first != stored.nbytes:
        raise ValueError(f"{stored} takes bytes {first} to {end}, but its shape and dtype need {stored.nbytes}")
    return stored


def read_header(file: Path) -> tuple[list[Stored], bool]:
    """A file's tensors, and whether it is marked as MLX's."""
    size = file.stat().st_size
    with file.open("rb") as stream:
        opening = stream.read(8)
        length = int.from_bytes(opening, "little")
        if opening == b"version ":
            raise ValueError(f"{file} is a Git LFS pointer, not the weights; fetch them with `git lfs pull`")
        if length <= LARGEST_HEADER and size < 8 + length:
            raise ValueError(f"{file} is truncated: it ends at byte {size}, inside its header")
        try:
            header = dict(json.loads(stream.read(length if length <= LARGEST_HEADER else 0)))
            metadata = dict(header.pop("__metadata__", None) or {})
        except (TypeError, ValueError) as error:
            raise ValueError(f"{file} is not a safetensors file: its header cannot be read") from error
    tensors = sorted((_described(file, *entry, 8 + length) for entry in header.items()), key=lambda t: t.offset)
    for stored in tensors:
        if (end := stored.offset + stored.nbytes) > size:
            raise ValueError(f"{file} is truncated: it ends at byte {size}, and {stored.name} at byte {end}")
    return tensors, metadata.get("format") == "mlx"


def listed_files(folder: Path) -> dict[str, str]:
    """The index's file for each tensor, if there is an index."""
    listed = read_json(folder / INDEX).get("weight_map") if (folder / INDEX).exists() else {}
    if not isinstance(listed, dict) or not all(isinstance(file, str) for file in listed.values()):
        raise ValueError(f"{folder / INDEX} has no weight_map from tensors' names to files' names")
    return listed


def _files(folder: Path, listed: dict[str, str]) -> list[Path]:
    if (folder / SINGLE).exists():
        return [folder / SINGLE]
    present = sorted(folder.glob(WEIGHTS))
    wanted = {file: f"it holds {name}" for name, file in listed.items()}
    if present and not any((folder / file).exists() for file in wanted):  # no index, or another checkpoint's
        counts = {match[1] for file in present if (match := re.fullmatch(r"model-\d{5}-of-(\d{5})", file.stem))}
        if len(counts) != 1:
            return present
        count = int(counts.pop())
        wanted = {f"model-{i:05}-of-{count:05}.safetensors": f"it is shard {i}" for i in range(1, count + 1)}
    if not wanted:
        raise FileNotFoundError(f"{folder} has no {WEIGHTS}; pickled weights (.bin, .pt) and GGUF are not read")
    for file, role in wanted.items():
        if not (folder / file).is_file():
            raise FileNotFoundError(f"{folder / file} is missing; {role}")
    return [folder / file for file in sorted(wanted)]


class Shards:
    """Every tensor of a checkpoint by name. `unused` holds those that were not asked for yet."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.listed = folder, listed_files(folder)
        self.tensors: dict[str, Stored] = {}
        self.files, self.is_mlx = _files(folder, self.listed), False
        for file in self.files:
            tensors, is_mlx = read_header(file)
            for stored in tensors:
                held = self.tensors.setdefault(stored.name, stored)
                if held is not stored and stored.name not in self.listed:
                    raise ValueError(f"{stored} is also in {held.file.name}, and no index says which to take")
                if self.listed.get(stored.name) == file.name:
                    self.tensors[stored.name] = stored
            self.is_mlx |= is_mlx or any(".switch_mlp." in stored.name for stored in tensors)
        self.unused = dict(self.tensors)

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def __getitem__(self, name: str) -> Stored:
        if name not in self.tensors:
            expected = self.files[0] if len(self.files) == 1 else self.folder / self.listed.get(name, WEIGHTS)
            raise ValueError(f"{expected}: {name} is missing, and the model in config.json needs it")
        self.unused.pop(name, None)
        return self.tensors[name]
