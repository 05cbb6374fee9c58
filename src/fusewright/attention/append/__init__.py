"""The RMSNorm, RoPE and KV cache write between a GQA layer's projections and its attention."""
