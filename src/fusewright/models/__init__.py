"""Whole models of transformers, which is an optional extra: `pip install "fusewright[models]"`."""

from fusewright.models.checkpoints.api import load, quantize

__all__ = ["load", "quantize"]
