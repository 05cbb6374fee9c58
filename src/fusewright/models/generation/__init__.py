"""Generating tokens, with each decode step as one CUDA graph over a static cache."""
