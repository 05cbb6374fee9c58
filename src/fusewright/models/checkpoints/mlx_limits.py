"""The settings that mlx-lm would pass over without a word, and what a save does about them."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

from fusewright.models.architectures import Architecture
from fusewright.models.checkpoints.validation import ropes

ACTIVATIONS = dict(hidden_act="silu", hidden_activation="gelu_pytorch_tanh")  # mlx-lm reads neither key
# Published models have these, and mlx-lm runs their originals in the same way. So it may still open the save.
PUBLISHED = ("sliding_window", "use_sliding_window", "truncate", "short_factor")


def _yarn(rope: Mapping[str, Any]) -> dict[str, Any]:
    """transformers reads `mscale` and `mscale_all_dim` only as a pair. mlx-lm reads either, and no other factor."""

    def gain(mscale: float) -> float:
        return 1 + 0.1 * mscale * math.log(max(rope.get("factor") or 1, 1))

    mscale, all_dim = rope.get("mscale"), rope.get("mscale_all_dim")
    theirs = gain(1 if mscale is None else mscale) / gain(all_dim or 0)
    ours = rope.get("attention_factor") or (theirs if mscale and all_dim else gain(1))
    found = {} if math.isclose(ours, theirs, rel_tol=1e-4) else dict(attention_factor=ours)
    return found | ({} if rope.get("truncate", True) else dict(truncate=False))


def _long_rope(rope: Mapping[str, Any], positions: int) -> dict[str, Any]:
    """mlx-lm always takes the long factors, and derives the attention factor from the two lengths."""
    original = rope["original_max_position_embeddings"]

    def gain(factor: float) -> float:
        return math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(original, 2)))

    ours = rope.get("attention_factor") or gain(rope.get("factor") or positions / original)
    found = {} if math.isclose(ours, gain(positions / original), rel_tol=1e-4) else dict(attention_factor=ours)
    return found | ({} if rope["short_factor"] == rope["long_factor"] else dict(short_factor=rope["short_factor"]))


def _ignored(config: Any, settings: Mapping[str, Any], architecture: Architecture) -> dict[str, Any]:
    assumed: dict[str, Any] = {name: value for name, value in ACTIVATIONS.items() if hasattr(type(config), name)}
    if architecture.experts and architecture.experts.activation:  # nor does transformers read it
        assumed = {}
    assumed |= dict(is_causal=True) | architecture.mlx_assumes
    found = {name: settings[name] for name, value in assumed.items() if settings.get(name, value) != value}
    if found.get("sliding_window", 0) >= config.max_position_embeddings:
        del found["sliding_window"]
    for rope in ropes(config.rope_parameters):
        if (kind := rope["rope_type"]) not in ("default", *architecture.mlx_ropes):
            found["rope_type"] = kind
        elif kind == "yarn":
            found |= _yarn(rope)
        elif kind == "longrope":
            found |= _long_rope(rope, config.max_position_embeddings)
    return found | architecture.mlx_ignores(config)


def guard(config: Any, settings: Mapping[str, Any], architecture: Architecture) -> dict[str, str]:
    """What to add to a save's `settings`, so that mlx-lm raises and does not run another model. Warns of it too."""
    if not (found := _ignored(config, settings, architecture)):
        return {}
    listed = ", ".join(f"{name}={value!r:.60}" for name, value in found.items())
    if not (unusual := [name for name in found if name not in PUBLISHED]):
        warnings.warn(f"mlx-lm ignores {listed}, so its results differ from ours and transformers'", stacklevel=2)
        return {}
    warnings.warn(f"mlx-lm ignores {listed}, so this save is marked for it to refuse", stacklevel=2)
    # mlx-lm takes a model's code from this key, and raises with the value.
    return dict(model_file=f"none, since mlx-lm ignores this model's {', '.join(unusual)}: use fusewright.models.load")
