"""OrdShap for a game of your own, and for text. For a sequence model, use `winordx.OrdShap`."""

from winordx.games.game import Game
from winordx.ordshap.exact import Estimate
from winordx.ordshap.solving import solve
from winordx.ordshap.text import explain_text

__all__ = ["Estimate", "Game", "explain_text", "solve"]
