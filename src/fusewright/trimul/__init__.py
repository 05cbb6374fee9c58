"""The triangle multiplicative update of protein models, forward and backward."""

from fusewright.trimul.api import triangle_multiplication
from fusewright.trimul.module import TriangleMultiplication
from fusewright.trimul.weights import Weights

__all__ = ["TriangleMultiplication", "Weights", "triangle_multiplication"]
