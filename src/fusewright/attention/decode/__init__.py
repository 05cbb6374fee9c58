"""Grouped-query attention (GQA) from a few new tokens of each request to a paged or dense KV cache."""
