"""Calls whose released scores are corrected. Run with release 0.1.0 or 0.2.0, this file records their folders."""

from contextlib import suppress

import numpy as np
import torch
from pins import RELEASED, saved, series

import winordx as wx
from winordx.core.storage import FORMAT

FOLDERS = RELEASED.with_name("formats") / "1-corrected"
FOLDERS_OF_0_2 = FOLDERS.with_name("2-corrected")
X = series(4, 8)


def function(scale):
    """A model without weights, which only its answers can tell from another."""
    return wx.Predictor(lambda x: torch.tanh(scale * x.cumsum(1).prod(2, keepdim=True)), output="logits")


def network(scale):
    model = saved("ConvClassifier")
    with torch.no_grad():
        next(model.parameters()).mul_(scale)
    return model


def with_a_constant(x):
    return np.concatenate([x[..., :2], np.repeat(x[:, :1, 2:], x.shape[1], 1)], 2)


def fitted_winit(scale=1.0, train_seed=1):
    return wx.WinIT(function(scale), window=2).fit(with_a_constant(series(16, 8, seed=train_seed)))


def explain(name, out, scale=1.0, train_seed=1):
    """Each call makes four shards. Another `scale` makes it another model."""
    if name == "ordshap":  # the short series are solved exactly, and the long ones below one round
        return wx.OrdShap(function(scale), baseline=0.0, budget=100).attribute(X, lengths=[2, 8, 8, 2], out=out)
    if name == "long ordshap":  # past 20 players
        return wx.OrdShap(function(scale), baseline=0.0).attribute(series(4, 21), out=out)
    if name == "dynamask":
        return wx.baselines.Dynamask(function(scale), areas=[0.2], steps=5).attribute(X, out=out)
    if name == "contributions":
        return wx.Contributions(function(scale)).fit(series(16, 8, seed=train_seed)).attribute(X, out=out)
    if name == "deeplift":
        model = wx.Predictor(torch.nn.Sequential(network(scale), torch.nn.Softmax(-1)), output="probs")
        return wx.baselines.DeepLift(model).attribute(X, out=out)
    return fitted_winit(scale, train_seed).attribute(with_a_constant(X), out=out)


if __name__ == "__main__" and FORMAT == 2:
    for name in ("contributions", "long ordshap"):
        folder = FOLDERS_OF_0_2 / name.replace(" ", "-")
        explain(name, folder)
        for unfinished in ("shard-000002.wx", "shard-000003.wx", ".lock"):
            (folder / unfinished).unlink(missing_ok=True)
if __name__ == "__main__" and FORMAT == 1:
    for name in ("ordshap", "dynamask", "deeplift", "winit"):
        with suppress(ValueError):  # the release writes OrdShap's shards of mixed estimators, and fails to join them
            explain(name, FOLDERS / name)
