"""The whole triangle-attention layer, made of three operators."""
