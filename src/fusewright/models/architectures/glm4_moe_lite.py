"""GLM-4-MoE-Lite: DeepSeek-V3 in other sizes, whose config lists the dense layers."""

import dataclasses
from typing import Any

from fusewright.models.architectures import deepseek_v3
from fusewright.models.architectures._architecture import Settings

OPTIONS = dict(v_head_dim=64, num_hidden_layers=3, first_k_dense_replace=2, attention_bias=True)


def read(settings: Settings) -> Settings:
    """The published configs count the dense layers, and transformers reads only the list."""
    if settings.get("mlp_layer_types") or "first_k_dense_replace" not in settings:
        return settings
    dense, count = settings["first_k_dense_replace"], settings.get("num_hidden_layers", 47)
    return settings | dict(mlp_layer_types=["dense" if index < dense else "sparse" for index in range(count)])


def write(config: Any) -> Settings:
    return dict(first_k_dense_replace=[*config.mlp_layer_types, "sparse"].index("sparse"))


def mlx_ignores(config: Any) -> Settings:
    """mlx-lm gives the latents' norms the config's eps and not 1e-6, which is harmless at the published 1e-5."""
    return deepseek_v3.mlx_ignores(config) | (dict(latent_norm_eps=1e-6) if config.rms_norm_eps > 1e-5 else {})


ARCHITECTURE = dataclasses.replace(
    deepseek_v3.ARCHITECTURE,
    title="GLM-4.7-Flash",
    tiny=deepseek_v3.ARCHITECTURE.tiny | OPTIONS | dict(mlp_layer_types=["dense", "dense", "sparse"]),
    read=read,
    write=write,
    mlx_ignores=mlx_ignores,
)
