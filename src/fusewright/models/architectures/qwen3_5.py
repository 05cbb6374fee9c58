"""The multimodal Qwen3.5."""

from fusewright.models.architectures import qwen3_5_text, qwen3_vl
from fusewright.models.architectures._architecture import Architecture, Settings
from fusewright.models.architectures._parts import text_tower

VISION = {name: value for name, value in qwen3_vl.VISION.items() if name != "deepstack_visual_indexes"}


def read(settings: Settings) -> Settings:
    """mlx-lm also accepts this type for the language model alone."""
    kind = f"{settings['model_type']}_text"
    return text_tower(settings, kind) if "text_config" in settings else settings | dict(model_type=kind)


ARCHITECTURE = Architecture(
    "Qwen3.5",
    tiny=dict(
        text_config=qwen3_5_text.ARCHITECTURE.tiny | dict(model_type="qwen3_5_text"),
        vision_config=VISION,
        tie_word_embeddings=True,
    ),
    read=read,
    runs_as=("qwen3_5_text",),
    towers=qwen3_vl.TOWERS,
)
