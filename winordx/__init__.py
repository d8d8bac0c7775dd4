"""Explain sequence models: which observation mattered and when, and whether it was the value or the order."""

from winordx import baselines, datasets, evaluation, models, ordshap, players
from winordx.contributions.explainer import Contributions
from winordx.evaluation.comparing import evaluate
from winordx.forecasts.explainer import Forecasts
from winordx.results.explanation import Explanation
from winordx.results.result import VERSION
from winordx.ordshap.explainer import OrdShap
from winordx.ordshap.result import OrderExplanation
from winordx.calling.predictor import Predictor
from winordx.core.inputs import PerStep
from winordx.report.report import explain
from winordx.explainer.shards import load
from winordx.winit.explainer import WinIT

__version__ = VERSION
__all__ = ["Contributions", "Explanation", "Forecasts", "OrdShap", "OrderExplanation", "PerStep", "Predictor", "WinIT", "baselines", "datasets", "evaluate", "evaluation", "explain", "load", "models", "ordshap", "players"]
