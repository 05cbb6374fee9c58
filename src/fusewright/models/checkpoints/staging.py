"""Replacing the checkpoint in a folder, such that an interruption leaves the old one or the new one, and never a mix.

The new files are written to a hidden folder inside it. Renaming that folder commits them. They are then moved up,
`config.json` last, and whoever next opens the folder finishes a move that was cut short.
"""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from fusewright.models.checkpoints.shards import INDEX, WEIGHTS, listed_files

CONFIG = "config.json"
WRITING, WRITTEN, LOCK = ".fusewright-writing", ".fusewright-written", ".fusewright-lock"


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    import filelock

    try:
        held = filelock.FileLock(folder / LOCK).acquire(blocking=False)
    except filelock.Timeout as error:
        raise BlockingIOError(f"another save is writing to {folder}") from error
    with held:
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # Windows keeps a file that is open
                (folder / LOCK).unlink()


def _flush(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _move_up(folder: Path) -> None:
    """Can start again from any point."""
    written = folder / WRITTEN
    if (written / INDEX).exists():
        (folder / CONFIG).unlink(missing_ok=True)  # until it is back, no other program takes this for a checkpoint
        for stale in {file.name for file in folder.glob(WEIGHTS)} - set(listed_files(written).values()):
            (folder / stale).unlink()
    for file in sorted(filter(Path.is_file, written.rglob("*")), key=lambda file: file.name == CONFIG):
        target = folder / file.relative_to(written)
        target.parent.mkdir(exist_ok=True)
        os.replace(file, target)
    shutil.rmtree(written)
    _flush(folder)


def recover(folder: Path) -> None:
    if (folder / WRITTEN).exists():
        with _locked(folder):
            _move_up(folder)


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """An empty folder, whose files replace the checkpoint in `folder` if the block ends well. Others stay."""
    is_new, writing = not folder.exists(), folder / WRITING
    folder.mkdir(parents=True, exist_ok=True)
    recover(folder)
    try:
        with _locked(folder):
            try:
                shutil.rmtree(writing, ignore_errors=True)  # what a killed save left
                writing.mkdir()
                yield writing
                for path in (*writing.rglob("*"), writing):
                    _flush(path)
                os.replace(writing, folder / WRITTEN)
                _flush(folder)
            finally:
                shutil.rmtree(writing, ignore_errors=True)
    finally:
        recover(folder)
        if is_new and not any(folder.iterdir()):
            folder.rmdir()
