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
def _locked(folder: Path, blocking: bool) -> Iterator[None]:
    import filelock

    try:
        held = filelock.FileLock(folder / LOCK).acquire(blocking=blocking)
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
    """Moves any committed files into place. It can start again from any point."""
    written = folder / WRITTEN
    if not written.exists():
        return
    inside = [written, *written.rglob("*")]
    if any(path.is_symlink() or path.is_dir() and (folder / path.name).is_symlink() for path in inside):
        raise ValueError(f"{written} leads out of {folder} through a link, so its files were not moved")
    if (written / INDEX).exists():
        (folder / CONFIG).unlink(missing_ok=True)  # until it is back, no other program takes this for a checkpoint
        for stale in {file.name for file in folder.glob(WEIGHTS)} - set(listed_files(written).values()):
            (folder / stale).unlink()
    for file in sorted(filter(Path.is_file, inside), key=lambda file: file.name == CONFIG):
        target = folder / file.relative_to(written)
        target.parent.mkdir(exist_ok=True)
        os.replace(file, target)
    shutil.rmtree(written)
    _flush(folder)


def recover(folder: Path) -> None:
    if (folder / WRITTEN).exists():
        with _locked(folder, blocking=True):
            _move_up(folder)


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """An empty folder, whose files replace the checkpoint in `folder` if the block ends well. Others stay."""
    is_new, writing = not folder.exists(), folder / WRITING
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with _locked(folder, blocking=False):
            _move_up(folder)
            shutil.rmtree(writing, ignore_errors=True)  # what a killed save left
            try:
                writing.mkdir()
                yield writing
                for path in (*writing.rglob("*"), writing):
                    _flush(path)
                os.replace(writing, folder / WRITTEN)
                _flush(folder)
                _move_up(folder)
            except BaseException:
                shutil.rmtree(writing, ignore_errors=True)
                _move_up(folder)
                raise
    finally:
        if is_new and not any(folder.iterdir()):
            folder.rmdir()
