"""What an entry of the table is, and what it is told about a layer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn


@dataclass(frozen=True)
class Site:
    """A layer in its model."""

    module: nn.Module
    ancestors: tuple[nn.Module, ...]  # from its parent up to the model that `patch` was given
    options: Mapping[str, Any]  # those of its kind, with defaults filled in


@dataclass(frozen=True)
class Kind:
    """One kind of layer. A module may be of several, which are applied in the table's order."""

    name: str
    matches: Callable[[nn.Module], bool]  # by structure; only these modules are in the report
    unsupported: Callable[[Site], str | None]  # why this one must be left; asked of all before anything changes
    apply: Callable[[Site], None]  # makes its changes through `edits`, so that `unpatch` can undo them
    options: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)  # keywords of `patch`: values, default first
    whole: bool = False  # whether its finding also stands for its parts, which are then of no kind
