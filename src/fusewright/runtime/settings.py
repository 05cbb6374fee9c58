"""The environment variables that every call reads."""

import os
from collections.abc import Callable
from functools import partial

import torch


def variable(name: str) -> Callable[[], str | None]:
    """A reader of its current value. `os.environ.get` takes five times as long when it is unset, as it usually is."""
    stored = getattr(os.environ, "_data", None)
    if stored is None:
        return partial(os.environ.get, name)
    key = os.environ.encodekey(name)
    return lambda: os.environ.get(name) if torch.compiler.is_compiling() or key in stored else None
