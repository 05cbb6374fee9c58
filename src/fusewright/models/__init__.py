"""Whole models of transformers, which is an optional extra: `pip install "fusewright[models]"`."""

from fusewright.models.patching.api import patch, unpatch
from fusewright.models.patching.report import Report

__all__ = ["Report", "patch", "unpatch"]
