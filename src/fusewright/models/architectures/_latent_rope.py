"""The MLA layers whose forward `models.patch` knows, also of models that `load` does not open."""

# A layer's parts do not show all that its forward does, such as scaling the latent, so each class is named.
# The value is its style of RoPE. None: `config.rope_interleave` decides.
ROPE_STYLES = {
    "DeepseekV2Attention": "interleaved",
    "DeepseekV3Attention": None,
    "Glm4MoeLiteAttention": None,
    "MiniCPM3Attention": "halves",
    "YoutuAttention": None,
}
