"""Qwen2: Llama with biases on q, k and v, and perhaps a sliding window in its later layers."""

from fusewright.models.architectures import llama
from fusewright.models.architectures._architecture import Architecture
from fusewright.models.architectures._parts import TINY, TINY_YARN

SLIDING = dict(use_sliding_window=True, sliding_window=5, max_window_layers=1)

ARCHITECTURE = Architecture(
    "Qwen2, Qwen2.5, QwQ",
    tiny=TINY | SLIDING | dict(rope_scaling=TINY_YARN, tie_word_embeddings=True),
    assemble=llama.assemble,
    slides="by layer_types",
    mlx_assumes=dict(use_sliding_window=False),
    reads_traditional=True,
)
