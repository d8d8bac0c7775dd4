"""Other explainers, behind the same `fit` and `attribute` as WinIT."""

from winordx.baselines.base import Random
from winordx.baselines.dynamask import Dynamask
from winordx.baselines.fit import FIT
from winordx.baselines.gradients import DeepLift, GradientShap, IntegratedGradients
from winordx.baselines.occlusion import AFO, FO

__all__ = ["AFO", "FIT", "FO", "DeepLift", "Dynamask", "GradientShap", "IntegratedGradients", "Random"]
