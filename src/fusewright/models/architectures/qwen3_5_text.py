"""Qwen3.5's dense language model: Qwen3-Next's layers with an MLP, flat projections, and M-RoPE."""

from dataclasses import replace
from functools import partial
from typing import Any

from fusewright.models.architectures import qwen3_next
from fusewright.models.architectures._architecture import Settings
from fusewright.models.architectures._parts import TINY

ROPE = dict(
    rope_type="default", rope_theta=500.0, partial_rotary_factor=0.5, mrope_section=[6, 5, 5], mrope_interleaved=True
)
OPTIONS = dict(head_dim=64, linear_num_value_heads=6, linear_value_head_dim=64, rope_parameters=ROPE)
SIZES = {name: value for name, value in TINY.items() if name != "rope_theta"} | qwen3_next.LINEAR | OPTIONS


def write(config: Any) -> Settings:
    """Here mlx-lm reads RoPE's settings as transformers 5 has them."""
    return qwen3_next.write(config) | dict(rope_parameters=dict(config.rope_parameters))


ARCHITECTURE = replace(
    qwen3_next.ARCHITECTURE,
    title="Qwen3.5",
    tiny=SIZES | dict(attention_bias=True, tie_word_embeddings=True),
    assemble=partial(qwen3_next.assemble, has_axes=True),
    experts=None,
    write=write,
    mlx_prefix="language_model.",
)
