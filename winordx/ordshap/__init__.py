"""OrdShap for a game of your own, and for text. For a sequence model, use `winordx.OrdShap`."""

from winordx.games.game import Game
from winordx.ordshap.exact import Estimate
from winordx.ordshap.explainer import explain_text
from winordx.ordshap.solving import solve

__all__ = ["Estimate", "Game", "explain_text", "solve"]
