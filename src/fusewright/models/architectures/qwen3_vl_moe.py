"""Qwen3-VL with experts, whose language model is a Qwen3-MoE that always renormalises its routing weights."""

from fusewright.models.architectures import qwen3_moe, qwen3_vl
from fusewright.models.architectures._architecture import Architecture, Fused, Settings

TEXT = qwen3_moe.SIZES | dict(
    model_type="qwen3_vl_moe_text", rope_scaling=qwen3_vl.MROPE, norm_topk_prob=True, mlp_only_layers=[]
)


def read(settings: Settings) -> Settings:
    return qwen3_vl.text_settings(settings, "qwen3_vl_moe_text") | dict(model_type="qwen3_moe", norm_topk_prob=True)


ARCHITECTURE = Architecture(
    "Qwen3-VL-MoE",
    tiny=dict(text_config=TEXT, vision_config=qwen3_vl.VISION),
    read=read,
    runs_as=("qwen3_moe",),
    towers=qwen3_vl.TOWERS,
    layouts=(Fused(transposed=True), Fused()),
)
