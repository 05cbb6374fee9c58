"""The kinds of layer that `patch` knows."""

from fusewright.models.patching import attention_layers
from fusewright.models.patching.kind import Kind

KINDS: tuple[Kind, ...] = (
    Kind("attention", attention_layers.matches, attention_layers.obstacle, attention_layers.apply),
)
