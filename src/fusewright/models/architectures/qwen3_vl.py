"""Qwen3-VL. A text token has one position on all three axes of M-RoPE, so the language model is a Qwen3."""

from fusewright.models.architectures._architecture import Architecture, Settings
from fusewright.models.architectures._parts import TINY, text_tower

TOWERS = "visual", "vision_tower"
MROPE = dict(rope_type="default", mrope_section=[16, 8, 8], mrope_interleaved=True)
VISION = dict(
    depth=1, hidden_size=32, intermediate_size=32, num_heads=2, out_hidden_size=128, patch_size=2,
    num_position_embeddings=4, deepstack_visual_indexes=[0],
)  # fmt: skip
DEFAULTS = dict(max_position_embeddings=128_000, rope_theta=500_000.0)  # where Qwen3's differ


def text_settings(settings: Settings, text_type: str) -> Settings:
    text = DEFAULTS | text_tower(settings, text_type) | dict(use_sliding_window=False)
    for name in ("rope_scaling", "rope_parameters"):
        if isinstance(rope := text.get(name), dict):  # mlx-vlm gives the plain kind a type of its own
            text[name] = {key: value for key, value in rope.items() if "mrope" not in key and value != "mrope"}
    return text


ARCHITECTURE = Architecture(
    "Qwen3-VL",
    tiny=dict(
        text_config=TINY | dict(head_dim=64, rope_scaling=MROPE, model_type="qwen3_vl_text"), vision_config=VISION
    ),
    read=lambda settings: text_settings(settings, "qwen3_vl_text") | dict(model_type="qwen3"),
    runs_as=("qwen3",),
    towers=TOWERS,
)
