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
    assert exp.top(1, by="score")["time"].item() == 8
    assert exp.top(2)["time"].tolist() == [3, 8]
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


def test_outputs_that_cancel_in_their_mean_do_not_hide_the_cause():
    model = wx.Predictor(lambda x: x.cumsum(1) * np.array([1, -1]), output="values", inputs="numpy")
    x = np.zeros((1, 12, 1))
    x[0, 7] = 3
    exp = wx.WinIT(model, generator="marginal").fit(0 * x).attribute(x, at=-1)
    assert not exp.signed.any()
    assert exp.top(1)["time"].item() == 7
    assert "3 for 'feature 0' at step 7" in repr(exp)
    assert exp.summary().loc[0, ["size", "step"]].tolist() == [3, 7]
    assert list(exp.plot().axes[0].lines[-1].get_xdata()) == [7]


def classifier(weights, output="logits"):
    return wx.Predictor(lambda x: x.cumsum(1) @ x.new_tensor(weights), output=output, inputs="torch")


METHODS = {
    "WinIT": lambda model, x: wx.WinIT(model, generator="marginal").fit(0 * x).attribute(x),
    "WinIT, one prediction": lambda model, x: wx.WinIT(model, generator="marginal").fit(0 * x).attribute(x, at=-1),
    "gradients": lambda model, x: wx.baselines.IntegratedGradients(model).fit(0 * x).attribute(x),
    "Contributions": lambda model, x: wx.Contributions(model, baseline=0.0).attribute(x),
    "OrdShap": lambda model, x: wx.OrdShap(model, baseline=0.0).attribute(x),
}


@pytest.mark.parametrize("output", ["logits", "multilabel"])
@pytest.mark.parametrize("method", METHODS)
def test_a_summary_keeps_the_explained_classes_apart(method, output):
    x = np.random.default_rng(0).normal(size=(12, 3, 1))
    is_high = x.sum((1, 2)) > 0
    ward = np.arange(12) % 2
    result = METHODS[method](classifier([[-1.0, 0, 2]], output), x)
    table = result.summary(by=ward)
    assert len(table) == 4
    for row in table.itertuples():
        alone = result[(ward == row.subgroup) & (is_high == row.target.endswith("2"))].summary()
        assert "target" not in alone
        assert_allclose(alone.loc[0, ["series", "direction"]].to_numpy(float), [row.series, row.direction])
    assert len(result.summary()) == len(result.plot_summary().legends[0].texts) == 2


@pytest.mark.parametrize("method", METHODS)
def test_a_binary_model_is_summed_up_for_its_one_class(method):
    x = np.random.default_rng(0).normal(size=(8, 3, 1))
    assert METHODS[method](classifier([[-1.0, 1]]), x).summary()["series"].tolist() == [8]


def test_a_picture_of_many_classes_shows_the_largest():
    counts = [1, 5, 2, 6, 7, 3, 8, 4]
    x = np.eye(8).repeat(counts, 0)[:, None].repeat(2, 1)
    figure = METHODS["gradients"](classifier(np.eye(8)), x).plot_summary()
    expected = [f"for class {index} (n={count})" for index, count in enumerate(counts) if count > 2]
    assert [text.get_text() for text in figure.legends[0].texts] == expected
    assert "6 largest of 8" in figure.get_suptitle()


IDS = {"text": np.array(list("lkjihgfedcba")), "numbers": 100 + 7 * np.arange(12), "places": np.arange(12)}


@pytest.mark.parametrize("ids", IDS)
def test_pandas_labels_and_masks_go_by_their_index(ids):
    exp = made_up(ids=IDS[ids])
    labels = np.arange(12) // 5
    shuffled = pd.Series(labels, IDS[ids]).sample(frac=1, random_state=0)
    for given in (shuffled, shuffled.rename(index=str), pd.Series(labels), pd.Series(labels, 5000 - np.arange(12))):
        pd.testing.assert_frame_equal(exp.summary(by=given), exp.summary(by=labels))
    pd.testing.assert_frame_equal(exp[3:8].summary(by=shuffled), exp[3:8].summary(by=labels[3:8]))
    assert_array_equal(exp[shuffled == 1].ids, IDS[ids][5:10])


def test_pandas_labels_may_be_those_of_the_subjects():
    exp = made_up(subjects=np.repeat(["ann", "bo", "cy"], 4))
    by_subject = exp.summary(by=pd.Series({"cy": 1, "bo": 0, "ann": 0}))
    pd.testing.assert_frame_equal(by_subject, exp.summary(by=[0] * 8 + [1] * 4))


def test_an_index_that_fits_only_in_part_is_refused():
    exp = made_up(ids=IDS["text"])
    labels = pd.Series(range(12), IDS["text"])
    with pytest.raises(ValueError, match="index of by lacks the id c"):
        exp.summary(by=labels.rename({"c": "C"}))
    with pytest.raises(ValueError, match="has l more than once"):
        exp.summary(by=pd.concat([labels, labels[:1]]))

    backwards = made_up()[::-1]
    labels = pd.Series(np.arange(12) // 5)
    with pytest.raises(ValueError, match=r"by\.rename_axis\('id'\).*by\.to_numpy\(\)"):
        backwards.summary(by=labels)
    by_id = backwards.summary(by=labels.rename_axis("id"))
    pd.testing.assert_frame_equal(by_id, backwards.summary(by=labels.to_numpy()[::-1]))
