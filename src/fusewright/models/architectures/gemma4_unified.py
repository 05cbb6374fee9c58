"""The Gemma 4 that embeds images and sound with no encoder. Its language model is a plain, dense Gemma 4."""

from fusewright.models.architectures import gemma4, gemma4_text
from fusewright.models.architectures._architecture import Architecture, Settings
from fusewright.models.architectures._parts import text_tower

TEXT = gemma4_text.DENSE | dict(model_type="gemma4_unified_text", num_kv_shared_layers=0, pad_token_id=0)
VISION = dict(patch_size=2, pooling_kernel_size=1, mm_embed_dim=32, mm_posemb_size=4, output_proj_dims=32)
DEFAULTS = dict(sliding_window=1024, max_position_embeddings=262_144)  # where Gemma 4's differ


def read(settings: Settings) -> Settings:
    text = DEFAULTS | text_tower(settings, "gemma4_unified_text")
    return text | dict(model_type="gemma4_text", hidden_size_per_layer_input=0, enable_moe_block=False)


ARCHITECTURE = Architecture(
    "Gemma 4",
    tiny=dict(text_config=TEXT, vision_config=VISION, vocab_size=TEXT["vocab_size"]),
    read=read,
    runs_as=("gemma4_text",),
    towers=gemma4.TOWERS,
)
