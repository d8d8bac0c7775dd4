"""OrdShap for a game of your own, for text and for any list of items. For a sequence model, use `winordx.OrdShap`."""

from winordx.games.game import Game
from winordx.ordshap.exact import Estimate
from winordx.ordshap.solving import solve
from winordx.ordshap.explainer import explain_items, explain_text

__all__ = ["Estimate", "Game", "explain_items", "explain_text", "solve"]
