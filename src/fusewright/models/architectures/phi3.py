"""Phi-3: Llama with q, k and v in one matrix, gate and up in another, and RoPE on part of a head."""

from fusewright.models.architectures import llama
from fusewright.models.architectures._architecture import Architecture, Settings
from fusewright.models.architectures._parts import TINY

FACTORS = [1 + column / 8 for column in range(24)]
LONG_ROPE = dict(type="longrope", short_factor=FACTORS, long_factor=FACTORS)
OPTIONS = dict(partial_rotary_factor=0.75, original_max_position_embeddings=80, sliding_window=5)


def read(settings: Settings) -> Settings:
    """The first releases have other names for LongRoPE."""
    rope = settings.get("rope_scaling")
    if isinstance(rope, dict) and rope.get("type") in ("su", "yarn"):
        return settings | dict(rope_scaling=rope | dict(type="longrope"))
    return settings


ARCHITECTURE = Architecture(
    "Phi-3, Phi-3.5-mini, Phi-4",
    tiny=TINY | OPTIONS | dict(rope_scaling=LONG_ROPE, tie_word_embeddings=True),
    assemble=llama.assemble,
    slides="all",
    fixed=dict(rope_traditional=(False, None)),
    read=read,
    mlx_assumes=dict(sliding_window=None),
)
