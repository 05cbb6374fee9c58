"""Whole models of transformers, which is an optional extra: `pip install "fusewright[models]"`."""
