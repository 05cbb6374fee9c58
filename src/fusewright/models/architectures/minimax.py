"""mlx-lm's own name for MiniMax-M2. In transformers it means MiniMax-Text-01, another model, which is refused."""

from fusewright.models.architectures import minimax_m2
from fusewright.models.architectures._architecture import Architecture, Settings

CLASSES = ["MiniMaxM2ForCausalLM"]


def read(settings: Settings) -> Settings:
    if (stated := settings.get("architectures")) != CLASSES:
        raise ValueError(f"architectures is {stated!r}; accepted with the model_type minimax: {CLASSES}")
    return settings | dict(model_type="minimax_m2")


ARCHITECTURE = Architecture(
    minimax_m2.ARCHITECTURE.title,
    tiny=minimax_m2.ARCHITECTURE.tiny | dict(architectures=CLASSES),
    read=read,
    runs_as=("minimax_m2",),
)
