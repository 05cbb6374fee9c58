"""Normalisation layers. None is public yet."""

from fusewright.norm.add_rms import api as _add_rms  # noqa: F401  registers the operator
from fusewright.norm.add_rms_linear import api as _add_rms_linear  # noqa: F401
