"""The multimodal Mistrals, whose language model is a Mistral or a Ministral 3."""

from fusewright.models.architectures import ministral3
from fusewright.models.architectures._architecture import Architecture
from fusewright.models.architectures._parts import text_tower

TEXT_TYPES = "mistral", "ministral3"
VISION = dict(
    model_type="pixtral", hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2,
    head_dim=16, image_size=28, patch_size=14,
)  # fmt: skip
TEXT = ministral3.ARCHITECTURE.tiny | dict(model_type="ministral3", sliding_window=None)

ARCHITECTURE = Architecture(
    "Mistral Small 3",
    tiny=dict(text_config=TEXT, vision_config=VISION, tie_word_embeddings=True),
    read=lambda settings: text_tower(settings, *TEXT_TYPES),
    runs_as=TEXT_TYPES,
    towers=("vision_tower", "multi_modal_projector"),
)
