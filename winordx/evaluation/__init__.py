"""Masking, and the plot for the table from `winordx.evaluate`."""

from winordx.evaluation.comparing import plot
from winordx.evaluation.masking import mask

__all__ = ["mask", "plot"]
