"""The multimodal Gemma 3."""

from fusewright.models.architectures import gemma3_text
from fusewright.models.architectures._architecture import Architecture
from fusewright.models.architectures._parts import text_tower

VISION = dict(
    model_type="siglip_vision_model", hidden_size=32, intermediate_size=32, num_hidden_layers=1,
    num_attention_heads=2, image_size=28, patch_size=14, vision_use_head=False,
)  # fmt: skip
TEXT = gemma3_text.ARCHITECTURE.tiny | gemma3_text.ARCHITECTURE.mlx_assumes | dict(model_type="gemma3_text")

ARCHITECTURE = Architecture(
    "Gemma 3",
    # mlx-lm reads the size of the vocabulary from the outer config.
    tiny=dict(text_config=TEXT, vision_config=VISION, mm_tokens_per_image=4, vocab_size=TEXT["vocab_size"]),
    read=lambda settings: text_tower(settings, "gemma3_text"),
    runs_as=("gemma3_text",),
    towers=("vision_tower", "multi_modal_projector"),
)
