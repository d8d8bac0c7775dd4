"""Other explainers and three controls, behind the same `fit` and `attribute` as WinIT."""

from winordx.baselines.base import Random
from winordx.baselines.controls import Deviation, Jump, WeightedJump
from winordx.baselines.deeplift import DeepLift
from winordx.baselines.dynamask import Dynamask
from winordx.baselines.fit import FIT
from winordx.baselines.gradients import GradientShap, IntegratedGradients
from winordx.baselines.occlusion import AFO, FO
from winordx.baselines.timing import TIMING

__all__ = ["AFO", "FIT", "FO", "TIMING", "DeepLift", "Deviation", "Dynamask", "GradientShap", "IntegratedGradients", "Jump", "Random", "WeightedJump"]
