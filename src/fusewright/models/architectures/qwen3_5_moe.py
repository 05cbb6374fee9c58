"""The multimodal Qwen3.5 with experts."""

from fusewright.models.architectures import qwen3_5, qwen3_5_moe_text, qwen3_vl
from fusewright.models.architectures._architecture import Architecture

TEXT = qwen3_5_moe_text.ARCHITECTURE.tiny | dict(model_type="qwen3_5_moe_text")

ARCHITECTURE = Architecture(
    "Qwen3.5-MoE",
    tiny=dict(text_config=TEXT, vision_config=qwen3_5.VISION),
    read=qwen3_5.read,
    runs_as=("qwen3_5_moe_text",),
    towers=qwen3_vl.TOWERS,
)
