"""Ready-made functions for `players=`, which split each feature into parts that add up."""

from winordx.contributions.parts import bands, components

__all__ = ["bands", "components"]
