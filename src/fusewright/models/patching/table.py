"""The kinds of layer that `patch` knows."""

from fusewright.models.patching.kind import Kind

KINDS: tuple[Kind, ...] = ()
