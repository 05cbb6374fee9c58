"""`load` and `quantize`, and `build` for weights that come from a callback."""

import contextlib
import importlib.util
import logging
import math
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import rich.console
import rich.progress
import torch
from torch import Tensor

from fusewright.distributed.ranks import Group, Ranks
from fusewright.models import sharding
from fusewright.models.checkpoints import calibration as calibrating
from fusewright.models.checkpoints import folders, reading, staging, writing
from fusewright.models.checkpoints.converting import Packed
from fusewright.models.checkpoints.reading import Checkpoint
from fusewright.models.checkpoints.saving import saved_as_mlx
from fusewright.models.checkpoints.shards import CONFIG, WEIGHTS
from fusewright.models.checkpoints.skeleton import Skeleton, Slot, Value
from fusewright.models.checkpoints.widths import MIN_UNIFORM_BITS, Widths, summary
from fusewright.runtime import checks

Device = torch.device | str | int | None


def _device(device: Device) -> torch.device:
    try:
        chosen = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if device is None else device)
    except RuntimeError as error:
        raise ValueError(f"device is {device!r}; accepted: 'cpu', 'cuda' or 'cuda:N'") from error
    if chosen.type == "cuda" and (chosen.index or 0) >= (count := torch.cuda.device_count()):
        raise ValueError(f"device is {device!r}, but PyTorch finds {count} GPUs")
    checks.option("the device's type", chosen.type, ("cpu", "cuda"))
    return chosen


def _require_extra() -> None:
    for package in ("transformers", "safetensors", "filelock"):
        if not importlib.util.find_spec(package):
            raise ModuleNotFoundError(f'whole models need {package}: run `pip install -e ".[models]"` in the checkout')


def _open(
    name: str | os.PathLike[str], revision: str | None, widths: Widths | None, dtype: torch.dtype | None,
    device: Device, ranks: Ranks | None = None,
) -> Checkpoint:  # fmt: skip
    checks.option("dtype", dtype, (*checks.FLOAT_DTYPES, None))
    chosen = _device(device)
    folder = folders.find(name, revision, vet=lambda small_files: reading.vet(small_files, widths, ranks))
    checkpoint = Checkpoint(folder, widths, dtype, chosen, ranks)
    if checkpoint.skipped and (ranks is None or ranks.rank == 0):
        message = "%s is multimodal. Only its language model is read, for text; skipped: %s"
        logging.getLogger("fusewright").warning(message, os.fspath(name), ", ".join(checkpoint.skipped))
    if widths and widths.bits < MIN_UNIFORM_BITS and checkpoint.packings and (ranks is None or ranks.rank == 0):
        message = "Below %d bits, the matrices that suffer most get more by default. Chosen: %s"
        logging.getLogger("fusewright").warning(message, MIN_UNIFORM_BITS, summary(checkpoint.packings))
    return checkpoint


@contextlib.contextmanager
def _reader(
    checkpoint: Checkpoint, progress: bool, title: str | None = None
) -> Iterator[Callable[[Slot], dict[str, Tensor | Packed]]]:
    """`checkpoint.read`, with a bar on a terminal or in a notebook."""
    console = rich.console.Console(stderr=True)
    is_shown = progress and (console.is_terminal or console.is_jupyter)
    with rich.progress.Progress(console=console, transient=True, disable=not is_shown) as bar:
        total = sum(math.prod(slot.shape) for slot in checkpoint.sources)
        task = bar.add_task(title or ("Quantising" if checkpoint.packings else "Loading"), total=total)

        def read(slot: Slot) -> dict[str, Tensor | Packed]:
            weights = checkpoint.read(slot)
            bar.advance(task, math.prod(slot.shape))
            return weights

        yield read


def _value(weights: dict[str, Tensor | Packed]) -> Value:
    first, *second = (weight.arranged() if isinstance(weight, Packed) else weight for weight in weights.values())
    return (first, second[0]) if second else first


def build(
    config: Any, fill: Callable[[Slot], Value], *, device: torch.device | str, dtype: torch.dtype = torch.bfloat16
) -> Any:
    """transformers' causal language model for `config`, in evaluation mode. It allocates no weight itself.

    Args:
        fill: called once for each weight. It returns a tensor of `slot.shape` or, if `slot.packable`, may return a
            `PackedWeight`. For a `kv_b_proj` it may also return the two tables of a `layers.SplitLatent`.
        device: where the weights are moved, if they are not there.
        dtype: of the activations and of the dense weights.
    """
    return complete(Skeleton(config, dtype), fill, torch.device(device))


def complete(skeleton: Skeleton, fill: Callable[[Slot], Value], device: torch.device) -> Any:
    model = skeleton.filled(fill, device)
    model.__class__ = saved_as_mlx(model.__class__)
    return model


def load(
    name_or_path: str | os.PathLike[str],
    *,
    bits: int | None = None,
    device: Device = None,
    dtype: torch.dtype | None = None,
    group_size: int = 64,
    widths: Mapping[str, int] | None = None,
    revision: str | None = None,
    progress: bool = True,
    mesh: Group = None,
) -> Any:
    """transformers' causal language model for a checkpoint, on packed weights, in evaluation mode.

    Args:
        name_or_path: a folder, or a name on the Hugging Face Hub. It holds safetensors in MLX's layout, or in
            transformers' with 16-bit, fp32, FP8 or MXFP4 weights, or with the integers of AWQ, GPTQ or
            compressed-tensors. No code in it is run. Of a multimodal model, only the language model is read.
        bits: quantises dense weights as they are read, to 1, 2, 3, 4, 5, 6 or 8 bits; 16 leaves them dense. Routers
            get 8, and below 4 bits the matrices that suffer most get more. With None, every weight stays as it is
            stored. Experts that were published in MXFP4 always do.
        device: by default the current GPU if there is one, or else the CPU.
        dtype: of the activations, the dense weights and any new scales. By default the checkpoint's.
        group_size: the columns that share a scale: 32, 64 or 128. A matrix whose columns it does not divide takes
            a smaller one, or stays dense.
        widths: other bits for some matrices, such as {"down_proj": 6, "layers.0": 8}. A pattern matches whole
            dotted parts of a module's name, and may hold shell wildcards. The last that matches wins.
        revision: the Hub's branch, tag or commit.
        progress: whether to draw a bar on a terminal.
        mesh: a device mesh of one dimension, or a process group. Each of its ranks then reads and holds only its
            share of the experts, and all must run the model on the same inputs.

    Returns:
        The model. Its `save_pretrained` writes MLX's layout.
    """
    _require_extra()
    ranks = None if mesh is None else Ranks.of(mesh)
    with sharding.together(ranks, "models.load") as facts:
        if bits is None and widths:
            raise ValueError("widths is given without bits; accepted: both, with bits=16 to leave the others dense")
        plan = None if bits is None else Widths(bits, group_size, widths)
        device = getattr(mesh, "device_type", None) if device is None else device
        checkpoint = _open(name_or_path, revision, plan, dtype, device, ranks)
        facts.update(bits=bits, group_size=group_size, widths=repr(widths), dtype=checkpoint.skeleton.dtype)
        facts.update({f"config.{name}": repr(value) for name, value in checkpoint.settings.items()})
    is_first = ranks is None or ranks.rank == 0
    with sharding.together(ranks, "models.load"), _reader(checkpoint, progress and is_first) as read:
        model = complete(checkpoint.skeleton, lambda slot: _value(read(slot)), checkpoint.device)
    if ranks is not None:
        checkpoint.skeleton.join_ranks()
    if checkpoint.generation is not None:
        model.generation_config = checkpoint.generation
    model.name_or_path = model.config.name_or_path = os.fspath(name_or_path)
    model.tokenizer_files = checkpoint.tokenizer
    return model


def _calibrate(checkpoint: Checkpoint, text: str, progress: bool) -> None:
    if not checkpoint.packings:
        raise ValueError(f"calibration is given, but no matrix of {checkpoint.folder} is to be quantised")
    ids = calibrating.windows(text, checkpoint)
    with _reader(checkpoint.as_stored(), progress, "Calibrating") as read:
        checkpoint.importance = calibrating.measure(checkpoint, ids, read)


def quantize(
    name_or_path: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    bits: int = 4,
    device: Device = None,
    dtype: torch.dtype | None = None,
    group_size: int = 64,
    widths: Mapping[str, int] | None = None,
    revision: str | None = None,
    progress: bool = True,
    calibration: bool | str | os.PathLike[str] = False,
) -> Path:
    """Writes what `load(...).save_pretrained(out)` would, with one shard in memory and not the model.

    `out` must hold no checkpoint yet, and is returned. With `calibration`, the model first reads a text, one matrix
    at a time, and each column's weights are then fitted as closely as its inputs are large. True takes the text that
    comes with this package; a path takes that UTF-8 file. The other arguments are those of `load`.
    """
    _require_extra()
    folder = Path(out).expanduser()
    plan = Widths(bits, group_size, widths)
    text = None if calibration is False else calibrating.read_text(calibration)
    with staging.staged(folder) as staged:
        if taken := [*folder.glob(CONFIG), *folder.glob(WEIGHTS)]:
            raise FileExistsError(f"{taken[0]} exists; choose a folder that holds no checkpoint")
        checkpoint = _open(name_or_path, revision, plan, dtype, device)
        if text is not None:
            _calibrate(checkpoint, text, progress)
        with _reader(checkpoint, progress) as read:
            weights = (weight for slot in checkpoint.sources for weight in read(slot).items())
            writing.write(staged, checkpoint.config, checkpoint.generation, checkpoint.tokenizer, weights, {})
    return folder
