"""Explain sequence models: which observation mattered and when, and whether it was the value or the order."""

from winordx import datasets, models
from winordx.explanation import VERSION, Explanation
from winordx.predictor import Predictor
from winordx.winit.explainer import WinIT

__version__ = VERSION
__all__ = ["Explanation", "Predictor", "WinIT", "datasets", "models"]
