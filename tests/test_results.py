"""Selecting, joining and summing up results, against sums and intervals that are computed here."""

import pickle
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import torch
from numpy.testing import assert_allclose, assert_array_equal

import winordx as wx
from winordx.core.series import Array, as_split
from winordx.results.result import Result, by_series, join, series_arrays

WEIGHTS = np.array([2.0, -1.0, 0.0])
LINEAR = wx.Predictor(lambda x: (x @ WEIGHTS).cumsum(1), output="values", inputs="numpy")


def made_up(count=12, steps=6, **split_fields):
    """Random signed scores for the last prediction of series of different lengths."""
    rng = np.random.default_rng(0)
    data = as_split(rng.normal(size=(count, steps, 3)), rng.integers(2, steps + 1, count), ["a", "b", "c"])
    signed = rng.normal([1, -2, 0], 1, data.x.shape) * data.real[..., None]
    return wx.Explanation(
        data=replace(data, **split_fields),
        meta={"method": "hand"},
        values=abs(signed),
        signed=signed,
        predictions=data.x[..., :1],
        at=data.lengths - 1,
    )


def interval(table, name):
    return table[[f"{name}_low", f"{name}_high"]].to_numpy(float)


@pytest.mark.parametrize(
    "rows", [3, -1, slice(1, 5, 2), [4, 0, 0], np.arange(6) % 2 == 0, pd.Series([2, 1]), torch.tensor([5])]
)
def test_a_selection_is_the_result_for_those_series(rows):
    x = np.random.default_rng(0).normal(size=(6, 4, 3))
    places = np.atleast_1d(np.arange(6)[rows if isinstance(rows, slice) else np.asarray(rows)])
    for explainer in [wx.WinIT(LINEAR, generator="carry", window=2), wx.OrdShap(LINEAR, baseline=0.0)]:
        selected = explainer.attribute(x)[rows]
        expected = explainer.attribute(as_split(x)[places])
        assert type(selected) is type(expected)
        assert series_arrays(selected).keys() == series_arrays(expected).keys()
        pd.testing.assert_frame_equal(selected.to_frame(), expected.to_frame(), atol=1e-5)


@pytest.mark.parametrize(
    ("rows", "error", "message"),
    [
        (12, IndexError, "from 0 to 11"),
        ([], ValueError, "no series"),
        (slice(3, 3), ValueError, "no series"),
        ([True, False], ValueError, "mask has 2 entries"),
        ("a", TypeError, "by their places"),
        ([0.5], TypeError, "by their places"),
        ((0, 1), TypeError, "Only series"),
    ],
)
def test_a_bad_selection_is_named(rows, error, message):
    with pytest.raises(error, match=message):
        made_up()[rows]


def test_a_summary_gives_each_subgroup_its_means_and_t_intervals():
    exp = made_up()
    ward = np.array(["north", "south", "south"] * 4)
    table = exp.summary(by=ward).set_index(["subgroup", "feature"])
    for (name, feature), row in table.iterrows():
        signed = exp.signed[ward == name, :, exp.names.index(feature)]
        assert row["series"] == len(signed)
        for column, totals in [("size", abs(signed).sum(1)), ("direction", signed.sum(1))]:
            assert_allclose(row[column], totals.mean())
            assert_allclose(interval(row, column), scipy.stats.ttest_1samp(totals, 0).confidence_interval())
        assert_allclose(row["step"], np.average(np.arange(6), weights=abs(signed).sum(0)))
    assert table.loc["south"].index.tolist() == ["b", "a", "c"]


@pytest.mark.parametrize("method", ["WinIT", "OrdShap", "Contributions", "IG"])
def test_every_kind_of_result_sums_up_a_linear_model(method):
    x = np.zeros((8, 3, 3))
    x[:, 1] = np.random.default_rng(0).uniform(1, 2, (8, 3))
    model = wx.Predictor(lambda x: (x @ torch.tensor(WEIGHTS)).sum(1), output="values")
    result = {
        "WinIT": lambda: wx.WinIT(model, generator="marginal").fit(0 * x).attribute(x, at=-1),
        "OrdShap": lambda: wx.OrdShap(model, baseline=0.0).attribute(x[:, 1:], per_feature=True),
        "Contributions": lambda: wx.Contributions(model, baseline=0.0).attribute(x),
        "IG": lambda: wx.baselines.IntegratedGradients(model).attribute(x),
    }[method]()
    table = result.summary(by=np.arange(8) < 3).set_index(["subgroup", "feature"]).loc[True].sort_index()
    expected = x[:3, 1].mean(0) * WEIGHTS
    assert_allclose(table["direction"], expected, atol=1e-5)
    assert_allclose(table["size"], abs(expected), atol=1e-5)
    assert_allclose(table["step"][:2], 0 if method == "OrdShap" else 1, atol=1e-5)


def test_repeating_a_subject_does_not_narrow_the_intervals():
    exp = made_up(subjects=np.arange(12))
    once = exp.summary()
    thrice = exp[np.tile(np.arange(12), 3)].summary()
    pd.testing.assert_frame_equal(thrice.drop(columns="series"), once.drop(columns="series"))


def test_the_interval_of_the_step_covers_its_true_value():
    exp = made_up(count=6000, steps=4)
    truth = exp.summary().set_index("feature")["step"]
    samples = exp.summary(by=np.arange(6000) // 30)
    low, high = interval(samples, "step").T
    expected = truth[samples["feature"]].to_numpy()
    assert 0.92 < np.mean((low <= expected) & (expected <= high)) < 0.98


def test_a_summary_in_several_pieces_counts_every_series_once():
    exp = made_up(count=3, steps=200_000)
    table = exp.summary(by=[0, 1, 0]).set_index(["subgroup", "feature"])
    assert_allclose(table.loc[(0, "a"), "direction"], exp.signed[[0, 2], :, 0].sum() / 2)
    assert np.isnan(interval(table.loc[1], "size")).all()  # one series has no interval


def test_labels_keep_their_order_and_missing_ones_are_a_subgroup():
    exp = made_up()
    age = pd.Categorical(["old", "young", None] * 4, ["young", "old"])
    table = exp.summary(by=age).drop_duplicates("subgroup")
    assert table["subgroup"].tolist()[:2] == ["young", "old"]
    assert table["subgroup"].isna().tolist() == [False, False, True]
    with pytest.raises(ValueError, match="one label for each of the 12 series"):
        exp.summary(by=[1, 2])
    with pytest.raises(ValueError, match="12 different labels"):
        exp.plot_summary(by=np.arange(12))


def test_the_summary_picture_shows_the_table_on_one_scale():
    exp = made_up()
    by = np.arange(12) % 2
    sizes, directions, *maps, _ = exp.plot_summary(by=by, features=2).axes
    table = exp.summary(by=by).set_index(["subgroup", "feature"])
    assert [label.get_text() for label in sizes.get_yticklabels()] == ["b", "a"]
    assert_allclose(directions.lines[1].get_xdata(), table.loc[1].loc[["b", "a"], "direction"])
    assert maps[0].images[0].get_clim() == maps[1].images[0].get_clim()
    assert_allclose(maps[1].images[0].get_array()[0, 0], exp.values[by == 1, 0, 1].mean())


def test_one_prediction_is_ranked_by_the_size_of_its_pushes():
    model = wx.Predictor(lambda x: x[:, :, 0].sum(1, keepdim=True), output="values", context=12)
    x = np.zeros((1, 12, 1), "float32")
    x[0, [3, 8], 0] = [-2, 1]
    exp = wx.WinIT(model, generator="marginal").fit(np.zeros((8, 12, 1))).attribute(x, at=-1)

    assert exp.values[0, 3, 0] == 0
    assert exp.top(1)["time"].item() == 8
    assert exp.top(2, by="signed")["signed"].tolist() == [-2, 1]
    assert "-2 for 'feature 0' at step 3" in repr(exp)
    rings = exp.plot().axes[0].lines[-1]
    assert list(rings.get_xdata()) == [3, 8]
    with pytest.raises(ValueError, match="needs signed scores"):
        replace(exp, signed=None).top(by="signed")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Words(Result):
    _listed_meta = ("players",)

    labels: Array = by_series()
    scores: dict[str, Array] = by_series(default_factory=dict)
    undeclared: Array | None = field(default=None)


@pytest.mark.parametrize("on_disk", [False, True])
def test_joining_goes_by_what_the_class_declares(on_disk, tmp_path):
    data = as_split(np.zeros((3, 2, 1)))
    metas = [
        {"engine": "causal", "route": "streamed", "skipped": {"resume": "no"}, "players": "cells"},
        {"engine": "causal", "route": "whole", "skipped": {"resume": "no", "streamed": "no"}, "players": "blocks"},
        {"engine": "resume", "route": "cell", "skipped": {}, "players": "cells", "new": 1},
    ]
    labels = [["a"], ["a", "longer"], ["b"]]
    parts = [
        Words(data=data[i], meta=metas[i], labels=np.array([labels[i]]), scores={"age": np.array([i])})
        for i in range(3)
    ]
    joined = join(lambda: parts, tmp_path if on_disk else None)
    assert joined.labels.tolist() == [["a", ""], ["a", "longer"], ["b", ""]]
    assert_array_equal(joined[[2, 0]].scores["age"], [2, 0])
    assert joined.meta == {**metas[1], "players": "blocks, cells", "new": 1, "version": wx.__version__}


def test_a_result_is_frozen_throughout():
    words = Words(data=as_split(np.zeros((1, 2, 1))), meta={}, labels=np.array(["a"]), scores={"age": np.ones(1)})
    with pytest.raises(ValueError, match="read-only"):
        words.scores["age"][0] = 2
    with pytest.raises(TypeError, match="frozen"):
        pickle.loads(pickle.dumps(words)).scores.clear()
    with pytest.raises(TypeError, match=r"Declare Words\.undeclared with by_series"):
        replace(words, undeclared=np.ones(1))
