"""The multimodal Gemma 4, dense or with experts."""

from fusewright.models.architectures import gemma4_text
from fusewright.models.architectures._architecture import Architecture
from fusewright.models.architectures._parts import text_tower

TOWERS = "vision_tower", "embed_vision", "vision_embedder", "multi_modal_projector", "audio_tower", "embed_audio"
VISION = dict(
    hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=2,
    head_dim=16, patch_size=2, position_embedding_size=4,
)  # fmt: skip
TEXT = gemma4_text.DENSE | gemma4_text.PER_LAYER | dict(model_type="gemma4_text", attention_k_eq_v=False)

ARCHITECTURE = Architecture(
    "Gemma 4",
    # mlx-lm reads the size of the vocabulary from the outer config.
    tiny=dict(text_config=TEXT | dict(pad_token_id=0), vision_config=VISION, vocab_size=TEXT["vocab_size"]),
    read=lambda settings: text_tower(settings, "gemma4_text"),
    runs_as=("gemma4_text",),
    towers=TOWERS,
)
