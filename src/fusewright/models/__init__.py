"""Whole models of transformers, which is an optional extra: `pip install "fusewright[models]"`."""

from fusewright.models.checkpoints.api import load, quantize
from fusewright.models.patching.api import patch, unpatch
from fusewright.models.patching.report import Report
from fusewright.models.preferences import PreferenceCollator, answer_log_probs

__all__ = ["PreferenceCollator", "Report", "answer_log_probs", "load", "patch", "quantize", "unpatch"]
