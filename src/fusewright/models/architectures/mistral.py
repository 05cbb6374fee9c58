"""Mistral: Llama, perhaps with a sliding window in every layer."""

from fusewright.models.architectures import llama
from fusewright.models.architectures._architecture import Architecture, Settings
from fusewright.models.architectures._parts import TINY


def read(settings: Settings) -> Settings:
    """As in transformers' `AutoConfig`, one that names its sliding layers is a Ministral."""
    return settings | dict(model_type="ministral") if settings.get("layer_types") else settings


ARCHITECTURE = Architecture(
    "Mistral 7B and Nemo",
    tiny=TINY | dict(head_dim=32, sliding_window=5),
    assemble=llama.assemble,
    slides="all",
    read=read,
    mlx_assumes=dict(sliding_window=None),
    reads_traditional=True,
)
