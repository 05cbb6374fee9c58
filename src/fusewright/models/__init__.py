"""Whole models of transformers, which is an optional extra: `pip install -e ".[models]"` in the checkout."""

from fusewright.models.checkpoints.api import load, quantize
from fusewright.models.generation.api import Generation, generate
from fusewright.models.generation.session import Session
from fusewright.models.patching.api import patch, unpatch
from fusewright.models.patching.report import Report
from fusewright.models.preferences import PreferenceCollator, answer_log_probs

__all__ = [
    "Generation",
    "PreferenceCollator",
    "Report",
    "Session",
    "answer_log_probs",
    "generate",
    "load",
    "patch",
    "quantize",
    "unpatch",
]
