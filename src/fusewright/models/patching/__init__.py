"""Swaps our operators into a model, and out again."""
