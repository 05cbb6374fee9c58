"""Models of transformers on packed weights, and their checkpoints in MLX's layout."""
