"""Levels, seasons and bands as players, and the pictures of a cohort."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import winordx as wx


def values(function):
    return wx.Predictor(function, output="values", inputs="torch")


@pytest.mark.parametrize("steps", [1, 2, 7, 24, 31])
def test_parts_add_up_and_stay_in_their_feature(steps):
    distance = np.random.default_rng(steps).normal(size=(steps, 2))
    for split in (wx.players.components(), wx.players.components(4), wx.players.bands([0.1, 0.25, 0.5])):
        parts = split(distance)
        assert_allclose(sum(parts.values()), distance, atol=1e-12)
        assert all(not part[:, int(name.startswith("feature 0"))].any() for name, part in parts.items())


def test_components_are_the_mean_the_fitted_line_and_the_means_by_place():
    series = np.random.default_rng(0).normal(size=23)
    parts = wx.players.components(5)(series[:, None])
    line = np.polyval(np.polyfit(range(23), series, 1), range(23))
    assert_allclose(parts["level"], series.mean())
    assert_allclose(parts["trend"][:, 0], line - series.mean(), atol=1e-12)
    assert_allclose(parts["season"][2::5, 0], (series - line)[2::5].mean())


def test_a_wave_on_an_edge_belongs_to_the_band_above():
    seconds = np.arange(30)[:, None] / 3
    waves = [np.cos(2 * np.pi * frequency * seconds) for frequency in (0.2, 0.3, 1.5)]
    parts = wx.players.bands([0, 0.3, 0.7, np.inf], rate=3)(sum(waves))
    assert list(parts) == ["0 to 0.3 Hz", "0.3 to 0.7 Hz", "0.7 to 1.5 Hz"]
    assert_allclose(list(parts.values()), waves, atol=1e-12)


def test_each_band_of_an_energy_gets_its_own():
    seconds = np.arange(50) / 50
    x = np.stack([2 * np.sin(2 * np.pi * 3 * seconds), np.sin(2 * np.pi * 20 * seconds)], 1)[None]
    explainer = wx.Contributions(values(lambda x: x.square().mean(1).sum(1)), baseline=0.0)
    table = explainer.attribute(x, players=wx.players.bands([10], rate=50), feature_names=["x", "y"]).by_player()
    assert table["player"].tolist() == ["x: 0 to 10 Hz", "x: 10 to 25 Hz", "y: 0 to 10 Hz", "y: 10 to 25 Hz"]
    assert_allclose(table["contribution"], [2, 0, 0, 0.5], atol=1e-12)


@pytest.mark.parametrize("edges, words", [([], "rising"), ([0.2, 0.1], "rising"), ([-1], "rising"), ([5], "rate=")])
def test_bad_edges_are_refused(edges, words):
    with pytest.raises(ValueError, match=words):
        wx.players.bands(edges)


def test_the_pictures_of_a_cohort_show_totals_against_values():
    x = np.random.default_rng(0).normal(size=(30, 2, 2))
    model = values(lambda x, age: x[..., 0].sum(1) - 3 * x[..., 1].sum(1) + age / 100)
    extras = {"age": np.arange(30.0)}
    explainer = wx.Contributions(model, baseline=0.0).fit(x, extras=extras)
    why = explainer.attribute(x, extras=extras, feature_names=["pulse", "lactate"])

    dots = why.plot_dependence("lactate").axes[0].collections[0].get_offsets()
    assert_allclose(dots, np.outer(x[..., 1].mean(1), [1, -6]), atol=1e-12)
    ax = why.plot_beeswarm().axes[0]
    assert [label.get_text() for label in ax.get_yticklabels()] == ["lactate", "pulse", "age"]
    totals, rows = ax.collections[0].get_offsets().T
    assert_allclose(totals[rows.round() == 0], dots[:, 1])
    with pytest.raises(ValueError, match="urea"):
        why.plot_dependence("urea")
    with pytest.raises(ValueError, match="backtest"):
        why.plot_backtest()


def test_a_beeswarm_keeps_classes_apart_and_counts_events():
    x = np.random.default_rng(0).normal(size=(12, 1, 3))
    why = wx.Contributions(wx.Predictor(lambda x: x[:, 0], output="logits"), baseline=0.0).attribute(x)
    panels = why.plot_beeswarm().axes[:-1]
    assert sorted(len(ax.collections[0].get_offsets()) for ax in panels) == sorted(3 * np.bincount(x[:, 0].argmax(1)))

    tokens = np.array([[1, 1, 2], [1, 2, 2]])[..., None]
    events = wx.datasets.Split(
        tokens, lengths=np.array([3, 3]), feature_names=("event",), ids=np.arange(2), vocabulary=("", "fall", "visit")
    )
    why = wx.Contributions(values(lambda x: (x == 1).sum((1, 2)).to(torch.float32)), baseline=0).attribute(events)
    assert_allclose(why.plot_dependence("fall").axes[0].collections[0].get_offsets(), [[2, 2], [1, 1]])
