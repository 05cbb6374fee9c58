"""The kinds of layer that `patch` knows."""

from fusewright.models.latent.layers import FORMATS, is_latent
from fusewright.models.patching import attention_layers, delta_layers, latent_layers, pair_layers, triangle_layers
from fusewright.models.patching.kind import Kind
from fusewright.trimul.update.api import PRECISIONS

KINDS: tuple[Kind, ...] = (
    Kind("attention", attention_layers.matches, attention_layers.unsupported, attention_layers.apply),
    Kind("MLA decode", is_latent, latent_layers.unsupported, latent_layers.apply, options={"mla_cache": FORMATS}),
    Kind("gated delta net", delta_layers.matches, delta_layers.unsupported, delta_layers.apply),
    Kind(
        "triangle multiplication",
        triangle_layers.is_update,
        triangle_layers.unsupported,
        triangle_layers.apply,
        options={"triangle_precision": PRECISIONS},
    ),
    *pair_layers.KINDS,
)
