"""Signed scores, the automatic window and the fused cells."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from zoo import MODELS, Table, distribution, last_logits, oracle, series

import winordx as wx


@pytest.mark.parametrize(
    ("name", "target"), [("gru", None), ("gru", 0), ("lstm, 4 classes", None), ("lstm, 4 classes", 2)]
)
def test_signed_scores_equal_the_literal_algorithm(name, target):
    model, x, generator = MODELS[name][1]().eval(), series(1, 8), Table(8, 2, 8)
    p = distribution(last_logits(model, torch.tensor(x)))[0]
    k = target if target is not None else 1 if len(p) == 2 else int(p.argmax())
    expected = oracle(model, x, generator, measure=lambda p, q: (p - q)[:, k])
    winit = wx.WinIT(model, window=3, generator=generator, samples=2, target=target, distance="kl", aggregate="max")
    assert_allclose(
        winit.attribute(x).signed, expected[..., :3].sum(-1) / np.minimum(3, 8 - np.arange(8))[:, None], atol=1e-6
    )
    assert_allclose(winit.attribute(x, at=-1).signed[0], expected[0, np.arange(8), :, 7 - np.arange(8)], atol=1e-6)


def test_the_positive_aggregate():
    exp = wx.WinIT(MODELS["gru"][1](), generator="carry", window=3, aggregate="positive").attribute(series())
    assert_allclose(exp.values[:, :-2], exp.by_lag[:, :-2].clip(0).mean(-1), atol=1e-8)


def late(x, gain):
    return gain[:, None] * torch.nn.functional.pad(x[..., 0], (4, 0))[:, :-4]


def test_the_automatic_window_with_extras_and_with_a_fixed_context():
    x = series(6, 50)
    winit = wx.WinIT(wx.Predictor(late, output="values"), window="auto", generator="marginal").fit(x)
    assert winit.attribute(x, extras={"gain": np.ones(6)}).meta["window"] == 5
    fixed = wx.Predictor(lambda x: x[:, 0, 0], output="values", context=7)
    assert wx.WinIT(fixed, window="auto", generator="marginal").fit(x).attribute(x).meta["window"] == 7


def test_the_automatic_window_is_chosen_in_fit_if_that_has_the_extras():
    x = series(6, 50)
    winit = wx.WinIT(wx.Predictor(late, output="values"), window="auto", generator="marginal")
    winit.fit(x, extras={"gain": np.ones(6)})
    assert repr(winit.monitor(extras={"gain": 1.0})).startswith("Monitor(window=5")


def test_the_automatic_window_swallows_no_error():
    def broken(x):
        raise KeyError("no such column")

    def optional(x, gain=None):
        return late(x, gain)

    x = series(6, 50)
    with pytest.raises(ValueError, match="no such column"):
        wx.WinIT(broken, window="auto", generator="carry").fit(x)
    with pytest.raises(ValueError, match="needs probabilities"):
        wx.WinIT(
            wx.Predictor(lambda x: x.sum(2), output="values"), window="auto", generator="carry", distance="kl"
        ).fit(x)
    with pytest.warns(UserWarning, match="(?s)left for attribute.*NoneType"):
        winit = wx.WinIT(wx.Predictor(optional, output="values"), window="auto", generator="marginal").fit(x)
    assert winit.attribute(x, extras={"gain": np.ones(6)}).meta["window"] == 5


@pytest.mark.parametrize("scale", [1e-12, 1])
def test_a_delay_beyond_the_largest_window_draws_a_warning_in_any_units(scale):
    model = wx.Predictor(lambda x: scale * x[:, max(0, x.shape[1] - 41), 0], output="values", inputs="torch")
    with pytest.warns(UserWarning, match="may be too short"):
        wx.WinIT(model, window="auto", generator="marginal").fit(series(3, 50, 1))


def test_without_a_compiler_there_is_a_notice_and_the_same_result(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", str(tmp_path / "no-such-compiler"))
    model = MODELS["gru"][1]()
    with pytest.warns(UserWarning, match="needs a C compiler"):
        exp = wx.WinIT(model, generator="carry", compile=True).attribute(series())
    assert (exp.values == wx.WinIT(model, generator="carry").attribute(series()).values).all()
