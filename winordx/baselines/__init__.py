"""Other explainers and three controls, behind the same `fit` and `attribute` as WinIT."""

from winordx.baselines.base import Deviation, Jump, Random, WeightedJump
from winordx.baselines.dynamask import Dynamask
from winordx.baselines.gradients import TIMING, DeepLift, GradientShap, IntegratedGradients
from winordx.baselines.occlusion import AFO, FIT, FO

__all__ = ["AFO", "FIT", "FO", "TIMING", "DeepLift", "Deviation", "Dynamask", "GradientShap", "IntegratedGradients", "Jump", "Random", "WeightedJump"]
