"""Ministral 8B: Llama with a sliding window in some layers. mlx-lm runs it as a Llama, so it is saved as one."""

from fusewright.models.architectures import llama
from fusewright.models.architectures._architecture import Architecture, Settings
from fusewright.models.architectures._parts import TINY, TINY_WINDOW


def read(settings: Settings) -> Settings:
    """transformers' class does not derive the width of a head."""
    width = settings.get("head_dim") or settings.get("hidden_size", 4096) // settings.get("num_attention_heads", 32)
    return settings | dict(head_dim=width)


ARCHITECTURE = Architecture(
    "Ministral 8B",
    tiny=TINY | TINY_WINDOW | dict(head_dim=32),
    assemble=llama.assemble,
    slides="by layer_types",
    read=read,
    write=lambda config: dict(model_type="llama", architectures=["LlamaForCausalLM"]),
    mlx_assumes=dict(model_type="llama"),
    reads_traditional=True,
)
