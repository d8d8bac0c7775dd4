"""Contributions' estimators, references and players, against enumeration and closed forms."""

import gc
import re
from dataclasses import replace
from itertools import combinations, product
from math import comb

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from test_contributions import by_cells, doubles, shapley, small_gru, tangled, total, values
from torch import nn

import winordx as wx
from winordx.core.series import as_split
from winordx.games.model_game import ModelGame


def arrays(function, **options):
    return wx.Predictor(function, output="values", inputs="numpy", **options)


def never(x):
    pytest.fail("the model was called")


def relative_error(found, truth):
    return np.square(found - truth).sum() / np.square(truth).sum()


def cubic(x):
    return x.sum((1, 2)) + x.sum((1, 2)) ** 3


def cubic_values(x):
    """A product of cells is shared equally by the different cells in it."""
    s = x.sum()
    return x * (1 + s**2 + ((x**2).sum() - s * x) / 2)


class Counted:
    def __init__(self, function):
        self.function, self.rows = function, 0

    def __call__(self, x, **extras):
        self.rows += len(x) * (3 if getattr(x, "requires_grad", False) else 1)
        return self.function(x, **extras)


# Estimators


def test_the_closed_form_is_the_shapley_value():
    x = doubles(1, 3, 2)
    assert_allclose(cubic_values(x[0]), by_cells(cubic, x[0]))


@pytest.mark.parametrize("method, most", [("mc", 0.03), ("gradients", 0.002)])
def test_estimates_are_close_and_their_errors_cover(method, most):
    x = doubles(8, 100, 3) * np.exp(doubles(8, 100, 3, seed=1)) / 60
    why = wx.Contributions(values(cubic), method=method, baseline=0.0, budget=2048).attribute(x)
    truth = np.array([cubic_values(series) for series in x])
    assert why.meta["estimator"] == method
    assert relative_error(why.signed, truth) < most
    assert (abs(why.signed - truth) < 2 * why.se).mean() > 0.9
    assert (abs((why.signed - truth).sum(1)) < 2 * why.total_se).mean() > 0.85
    assert relative_error(why.signed + why.se, truth) < 20 * most


def test_calls_are_unbiased():
    x = doubles(1, 5, 2)
    explainers = [wx.Contributions(values(tangled), method="mc", baseline=0.0, budget=400, seed=s) for s in range(60)]
    scores = np.array([explainer.attribute(x).signed[0] for explainer in explainers])
    assert (abs(scores.mean(0) - by_cells(tangled, x[0])) < 4 * scores.std(0) / 60**0.5).all()


@pytest.mark.parametrize("method", ["mc", "gradients"])
def test_real_references_converge_to_the_mean_over_them(method):
    train, x = doubles(20, 40, 2, seed=1) / 12, doubles(1, 40, 2) / 12
    why = wx.Contributions(values(cubic), method=method, baseline="samples").fit(train).attribute(x)

    def against(reference):
        gap, level = x[0] - reference, reference.sum()
        return cubic_values(gap) + 3 * level**2 * gap + 3 * level * gap * gap.sum()

    truth = np.mean([against(reference) for reference in train], 0)
    assert_allclose(why.base, cubic(train).mean())
    assert_allclose(total(why), why.output)
    assert relative_error(why.signed[0], truth) < 0.03
    assert (abs(why.signed[0] - truth) < 2 * why.se[0]).mean() > 0.85


def test_totals_are_those_of_the_cells_and_not_of_stretches():
    model = arrays(lambda x: (x[:, 1:, 0] * x[:, :-1, 0] * x[:, 1:, 1]).mean(1))
    runs = [wx.Contributions(model, baseline=0.0, seed=seed).attribute(np.ones((1, 400, 2))) for seed in range(6)]
    assert_allclose(np.mean([why.signed[0].sum(0) for why in runs], 0), [2 / 3, 1 / 3], atol=0.012)


@pytest.mark.parametrize("function", [np.median, np.max, np.min])
def test_an_order_statistic_of_equal_flags_is_never_called_exact(function):
    why = wx.Contributions(arrays(lambda x: function(x, (1, 2))), baseline=0.0).attribute(np.ones((1, 101, 3)))
    assert why.se.all()
    assert (abs(why.signed - 1 / 303) < 2 * why.se).all()
    assert (abs(why.signed.sum(1) - 1 / 3) < 2 * why.total_se).all()


@pytest.mark.parametrize("method", ["mc", "gradients"])
@pytest.mark.parametrize("baseline", ["mean", "samples"])
def test_a_cell_that_is_never_read_scores_exactly_zero(method, baseline):
    x = doubles(30, 50, 2).astype("float32")
    read = np.zeros((50, 2), bool)
    read[::7] = True
    torch.manual_seed(0)
    head = nn.Sequential(nn.Linear(16, 9), nn.Tanh(), nn.Linear(9, 1))
    why = wx.Contributions(values(lambda x: head(x[:, read])), method=method, baseline=baseline).fit(x).attribute(x[:2])
    assert why.signed[:, read].all() and not why.signed[:, ~read].any()
    assert why.se.all()


@pytest.mark.parametrize("seed", range(16))
def test_no_more_rows_than_the_budget_or_none_at_all(seed):
    rng = np.random.default_rng(seed)
    x, train = np.split(rng.normal(size=(9, rng.integers(2, 60), rng.integers(1, 4))), [1])
    budget = int(10 ** rng.uniform(1, 3.3))
    model = Counted([tangled, lambda x: tangled(x.round())][seed % 2])
    options = {"baseline": ["mean", "samples"][seed // 2 % 2], "interactions": [None, 3][seed // 4 % 2]}
    explainer = wx.Contributions(wx.Predictor(model, output="values"), budget=budget, **options).fit(train)
    try:
        why = explainer.attribute(x)
    except ValueError as error:
        assert model.rows == 0
        budget = int(re.search(r"Pass budget=(\d+)", str(error))[1])
        why = wx.Contributions(values(model), budget=budget, **options).fit(train).attribute(x)
    assert why.calls[0] < model.rows <= budget
    assert_allclose(total(why), why.output, atol=1e-9)


def test_the_default_budget_by_calls():
    for steps, budget in [(100, 2048), (1000, 4000)]:
        model = Counted(cubic)
        wx.Contributions(arrays(model), baseline=0.0).attribute(doubles(1, steps, 1))
        assert 0.9 * budget < model.rows <= budget


@pytest.mark.parametrize("method", ["mc", "gradients"])
def test_a_tolerance(method):
    x = doubles(1, 30, 2) / 8
    rough, fine = (
        wx.Contributions(values(cubic), method=method, baseline=0.0, tol=t).attribute(x) for t in (0.3, 0.04)
    )
    assert rough.calls < fine.calls and fine.se.max() <= 0.04 * fine.values.max()
    with pytest.warns(UserWarning, match="tol=1e-06 was not reached"):
        wx.Contributions(values(cubic), method=method, baseline=0.0, tol=1e-6, budget=600).attribute(x)


def test_a_budget_below_one_walk_makes_blocks_and_says_so():
    x = doubles(1, 100, 2)
    why = wx.Contributions(arrays(lambda x: x.sum((1, 2))), baseline=0.0, budget=150).attribute(x)
    table = why.by_player()
    assert why.meta["players"] == "blocks" and table["player"][1] == "feature 0, steps 4 to 7"
    assert_allclose(table["contribution"], x[0].T.reshape(50, 4).sum(1))
    assert why.top(1)["player"][0] == table["player"][table["contribution"].abs().argmax()]
    assert why.to_frame()["player"][9] == "feature 1, steps 4 to 7"
    stretches = why.stretches()[:-1]
    assert not (stretches["from"] % 4).any() and (stretches["to"] % 4 == 3).all()


def test_exact_is_refused_or_exact():
    x = doubles(1, 7, 2)
    why = wx.Contributions(values(cubic), method="exact", baseline=0.0).attribute(x)
    assert_allclose(why.signed[0], cubic_values(x[0]))
    assert not why.se.any()
    with pytest.raises(ValueError, match="method='exact' needs far too many rows for 60 players"):
        wx.Contributions(never, method="exact", baseline=0.0).attribute(doubles(1, 30, 2))


# Gradients, and what they cannot see

BLIND_SPOTS = {
    "a threshold": (lambda x: (x[:, 3, 0] > 0.5).to(x.dtype), {3: 1}),
    "rounding": (lambda x: x[:, 3, 0].round(), {3: 1}),
    "detach": (lambda x: x[:, 3, 0].detach(), {3: 1}),
    "two that cancel": (lambda x: 1.0 * (x[:, 3, 0] > 0.5) - 1.0 * (x[:, 4, 0] > 0.5), {3: 1, 4: -1}),
    "two detached that cancel": (lambda x: (x[:, 3, 0] - x[:, 4, 0]).detach(), {3: 1, 4: -1}),
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("also_smooth", [True, False])
@pytest.mark.parametrize("name", BLIND_SPOTS)
def test_what_gradients_miss_is_found_by_calls(name, also_smooth, seed):
    blind, hidden = BLIND_SPOTS[name]
    weights = torch.linspace(-1, 1, 40, dtype=torch.float64)
    weights[3:5] *= also_smooth
    model = values(lambda x: 1 + x[..., 0] @ weights + blind(x))
    why = wx.Contributions(model, baseline=0.0, seed=seed).attribute(np.ones((1, 40, 1)))
    assert_allclose(
        why.signed[0, :, 0], weights.numpy() + pd.Series(hidden).reindex(range(40), fill_value=0).to_numpy(), atol=1e-9
    )
    assert why.meta["estimator"] == "mc" and why.meta["skipped"]["gradients"]
    with pytest.raises(ValueError, match="method='gradients' cannot be used"):
        wx.Contributions(model, method="gradients", baseline=0.0, seed=seed).attribute(np.ones((1, 40, 1)))


def test_gradients_that_are_not_finite_or_not_there():
    x = abs(doubles(1, 20, 1))
    for model in (values(lambda x: x.sqrt().sum((1, 2))), values(lambda x: np.sqrt(x.numpy()).sum((1, 2)))):
        why = wx.Contributions(model, baseline=0.0).attribute(x)
        assert why.meta["estimator"] == "mc"
        assert_allclose(why.signed, np.sqrt(x))


class Clinical(nn.Module):
    """Measurements with a mask, a code at every step, an age, a ward in an embedding and a unit that is looked up."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.drug, self.ward = nn.Embedding(4, 2), nn.Embedding(3, 1)
        self.rnn, self.head = nn.GRU(4, 6, batch_first=True), nn.Linear(6, 1)
        self.register_buffer("of_unit", torch.tensor([0.0, 0.4]))

    def forward(self, x, mask, age, ward, unit):
        steps = torch.cat([x[..., :1], mask[..., :1].to(x.dtype), self.drug(x[..., 1].long())], 2)
        return (
            self.head(self.rnn(steps)[0].mean(1))[:, 0] + age / 5 + self.ward(ward)[:, 0] / 3 + self.of_unit[unit]
        ).tanh()


@pytest.mark.parametrize("mask_type", [float, bool])
def test_gradients_serve_masks_extras_and_embedded_codes(mask_type):
    rng = np.random.default_rng(0)
    train = np.stack([rng.normal(size=(30, 5)), rng.choice([0, 0, 0, 1, 2, 3], (30, 5))], 2)
    train[0, :, 1] = [1, 2, 3, 1, 2]

    def extras(rows):
        known = {"age": np.linspace(2, -1, 30), "ward": np.r_[2, [0] * 29], "unit": np.r_[1, [0] * 29]}
        return {"mask": wx.PerStep(np.ones((30, 5, 2), mask_type)[rows], removed=0)} | {
            k: v[rows] for k, v in known.items()
        }

    def explained(method):
        explainer = wx.Contributions(values(Clinical().double()), method=method, baseline="mean")
        explainer.fit(train, extras=extras(slice(None)), categorical=[1])
        return explainer.attribute(train[:1], extras=extras(slice(1)))

    why, exact = explained("auto"), explained("exact")
    table, truth = why.by_player(), exact.by_player()["contribution"]
    assert why.meta["estimator"] == "gradients" and truth.all()
    assert relative_error(table["contribution"], truth) < 0.01
    assert (abs(table["contribution"] - truth) < 2 * table["se"]).mean() > 0.75


def test_tokens_go_by_their_embeddings_unless_the_model_also_compares_them():
    model = wx.models.TransformerClassifier(20, hidden=8).double().eval()
    tokens = np.arange(1, 13)[None]
    exact = wx.Contributions(model, method="exact", baseline=0).attribute(tokens)
    why = wx.Contributions(model, baseline=0).attribute(tokens)
    assert why.meta["estimator"] == "gradients" and relative_error(why.signed, exact.signed) < 0.02

    counts_padding = wx.Predictor(lambda x: model(x)[:, 0] + (x == 0).sum(1), output="logits")
    why = wx.Contributions(counts_padding, baseline=0).attribute(tokens)
    assert why.meta["estimator"] == "mc"
    assert_allclose(why.signed, exact.signed - 1, atol=0.05)


def test_gradients_under_no_grad_and_inference_mode_and_with_gaps():
    x = doubles(1, 30, 2) / 8
    x[0, 4, 1] = np.nan
    explainer = wx.Contributions(values(lambda x: cubic(x.nan_to_num())), baseline=0.0)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            why = explainer.attribute(x)
        assert why.meta["estimator"] == "gradients" and why.signed[0, 4, 1] == 0
        assert relative_error(why.signed[0], cubic_values(np.nan_to_num(x[0]))) < 0.02


def test_a_model_that_looks_ahead_only_in_differences_is_not_taken_for_causal():
    model = values(lambda x: x.cumsum(1) + (x[:, -1:] - x[:, -2:-1]))
    why = wx.Contributions(model, baseline=0.0).attribute(np.ones((1, 6, 1)), at=1)
    assert_allclose(why.signed.ravel(), [1, 1, 0, 0, -1, 1])


# References


def test_the_mean_is_used_only_where_it_is_fair_and_every_base_is_named():
    train = doubles(100, 12, 1)
    stuck = arrays(lambda x: 1 - x.std((1, 2)))
    for model, baseline, kind, words, base in [
        (stuck, None, "samples", "on average over 64 training series", None),
        (stuck, "mean", "mean", "for a flat series at the training mean", 1),
        (arrays(lambda x: x.sum((1, 2))), None, "mean", "for a flat series at the training mean", 12 * train.mean()),
        (stuck, 3.0, "given", "for the reference input", 1),
        (arrays(lambda x: (x / x.std(1, keepdims=True)).max((1, 2))), None, "samples", "training series", None),
    ]:
        with np.errstate(all="ignore"):
            why = wx.Contributions(model, baseline=baseline).fit(train).attribute(2 * train[:1], block=3)
        assert why.reference.tolist() == [kind]
        label = why.waterfall().axes[0].get_yticklabels()[0].get_text()
        assert all(words in text and "typical" not in text for text in (repr(why), why.sentence(), label))
        if base is None:
            assert abs(why.base[0] - model.model(train).mean()) < 0.5 * model.model(train).std()
        else:
            assert_allclose(why.base, base)


def test_a_flat_line_that_is_a_class_is_unfair_for_that_class_alone():
    def activity(x):
        lively = x.std((1, 2)) - 0.5
        return np.stack([2 - 20 * lively**2 * (lively > 0) - abs(x.mean((1, 2))) * -0.1, x[:, 0, 0], -x[:, 0, 0]], 1)

    train = doubles(60, 6, 1) * np.repeat([0.01, 2], 30)[:, None, None]
    explainer = wx.Contributions(wx.Predictor(activity, output="logits", inputs="numpy")).fit(train)
    assert explainer.attribute(train[[0, 0]], target=[0, 1]).reference.tolist() == ["samples", "mean"]
    assert explainer.attribute_outputs(train[:1]).of(1).reference.tolist() == ["samples"]


def test_the_fairness_test_is_made_once_a_call():
    train, model = doubles(80, 3, 1), Counted(cubic)
    why = wx.Contributions(arrays(model)).fit(train).attribute(train[:10])
    assert (
        model.rows == why.calls.sum() + why.meta["probe_calls"] + 10 + 2 + 64
    )  # the predictions, the mean (twice), the samples


def test_training_series_bring_their_own_extras_and_any_length():
    train = [np.full((length, 1), level) for length, level in [(2, 1.0), (5, 2.0), (3, 6.0)]]
    model = values(lambda x, gain, mask: (x * mask).sum((1, 2)) * gain)
    masks = wx.PerStep([np.ones_like(series) for series in train], removed=0)
    explainer = wx.Contributions(model, baseline="samples").fit(train, extras={"gain": [1.0, 2, 3], "mask": masks})
    why = explainer.attribute(
        np.ones((1, 4, 1)), extras={"gain": [1.0], "mask": wx.PerStep(np.ones((1, 4, 1)), removed=0)}
    )
    assert_allclose([why.base[0], total(why)[0]], [4 * (1 + 4 + 18) / 3, 4])


def test_against_gives_each_series_its_own_reference(tmp_path):
    x, other = doubles(3, 3, 2), doubles(3, 3, 2, seed=1)
    for options in ({}, {"out": tmp_path}):
        why = wx.Contributions(values(tangled)).attribute(x, against=other, **options)
        assert_allclose(why.signed, [by_cells(tangled, *pair) for pair in zip(x, other)], atol=1e-12)
    assert "for the series that it is compared with" in why.sentence(2)
    with pytest.raises(ValueError, match="differs in the data"):
        wx.Contributions(values(tangled)).attribute(x, against=other + 1, out=tmp_path)
    with pytest.warns(UserWarning, match="a pool.*against="):
        wx.Contributions(values(tangled), baseline=other).attribute(x)

    ragged = wx.Contributions(values(tangled)).attribute([x[0], x[1, :2]], against=[other[0], other[1, :2]])
    assert_allclose(ragged.signed[1, :2], by_cells(tangled, x[1, :2], other[1, :2]), atol=1e-12)


def test_a_target_for_each_series():
    model, x = small_gru(n_classes=3), replace(as_split(doubles(3, 2)), classes=("a", "b", "c"))
    explainer = wx.Contributions(model, baseline=0.0)
    expected = [
        wx.Contributions(model, baseline=0.0, target=t).attribute(x[s]).signed[0] for s, t in enumerate([2, 0, 2])
    ]
    for target in (
        [2, 0, 2],
        np.array([2.0, 0, 2]),
        torch.tensor([2, 0, 2]),
        ["c", "a", "c"],
        pd.Series(["c", "a", "c"]),
    ):
        assert_allclose(explainer.attribute(x, target=target).signed, expected, atol=1e-12)
    assert explainer.attribute(x, target="b").target.tolist() == [1, 1, 1]


# Players


@pytest.mark.parametrize("shape", [(4,), (4, 2), (2, 4, 1), (2, 4, 2)])
def test_labels_of_every_shape_equal_enumeration(shape):
    x = doubles(2, 4, 2)
    numbers = np.random.default_rng(1).permutation(np.arange(np.prod(shape)) % 3).reshape(shape)
    why = wx.Contributions(values(tangled), baseline=0.0).attribute(x, players=np.array(["<a>", "b", "c"])[numbers])
    cells = np.broadcast_to(numbers[:, None] if len(shape) == 1 else numbers, x.shape)
    for series in range(2):
        present, owners = np.unique(cells[series], return_inverse=True)
        expected = by_cells(tangled, x[series], owners=owners.reshape(4, 2))
        assert_allclose(why.signed[series], expected, atol=1e-12)
        table = why.by_player().query(f"series == {series}").set_index("player")["contribution"]
        names = np.array(["<a>", "b", "c"])[present]
        assert_allclose(table[names], np.bincount(owners.ravel(), expected.ravel()), atol=1e-12)
        assert set(why.stretches(series)["feature"]) == {*names, "all else"}
        assert why.top(1, series=series)["player"][0] == table.abs().idxmax()
    assert_array_equal(why.to_frame()["player"], np.array(["<a>", "b", "c"])[cells].ravel())
    assert "<a>" not in why._repr_html_()


def test_events_that_share_a_code_or_a_time():
    effects = np.array([0, 1.0, 10])
    events = replace(
        as_split(np.array([[[1], [2], [1]]])), vocabulary=("none", "visit", "lab"), times=np.array([[3, 3, 7]])
    )
    explainer = wx.Contributions(arrays(lambda x: effects[x].sum((1, 2))), baseline=0)
    for players, expected in [("codes", {"visit": 2, "lab": 10}), ("times", {"time 3": 11, "time 7": 1})]:
        table = explainer.attribute(events, players=players).by_player()
        assert dict(zip(table["player"], table["contribution"])) == pytest.approx(expected)


def level_and_last(distance):
    last = np.zeros_like(distance)
    last[-1] = distance[-1] - distance.mean(0)
    return {"level": np.broadcast_to(distance.mean(0), distance.shape), "last": last}


@pytest.mark.parametrize("method", ["exact", "mc", "gradients"])
def test_added_parts_equal_enumeration_with_what_they_leave_over(method):
    x, references = doubles(1, 5, 2) / 3, doubles(2, 5, 2, seed=1) / 3
    explainer = wx.Contributions(values(lambda x, age: tangled(x) * age), method=method, baseline=references)
    why = explainer.fit(x, extras={"age": [1.0]}).attribute(x, extras={"age": [2.0]}, players=level_and_last)

    def worth(present, reference):
        parts = list(level_and_last(x[0] - reference).values())
        parts.append(x[0] - reference - sum(parts))
        return tangled(torch.tensor(reference + np.tensordot(present[:3], parts, 1))[None]) * (1 + present[3])

    table = why.by_player()
    assert table["player"].tolist() == ["level", "last", "left over", "age"]
    expected = shapley(lambda present: sum(worth(present, reference) for reference in references) / 2, 4)
    assert (abs(table["contribution"] - expected) <= 3 * table["se"] + 1e-12).all() and table["se"].max() < 0.05
    assert_allclose(total(why), why.output)


# Several outputs, pairs, and counterfactuals


def horizons(x):
    return x[:, -24:, 0] * (1 + x.mean((1, 2))[:, None] ** 2) + x[:, :1, 1]


def test_24_outputs_by_calls_take_the_rows_of_one():
    x, model = doubles(1, 30, 2), Counted(horizons)
    outputs = wx.Contributions(values(model, context=30), baseline=0.0).attribute_outputs(x)
    assert model.rows <= 2048 and outputs.meta["estimator"] == "mc" and outputs.targets == tuple(range(24))
    for horizon in (0, 23):
        why = outputs.of(horizon)
        assert_allclose([why.output, total(why)], [horizons(x)[:, horizon]] * 2)
        assert why.top(2)["time"].isin([0, 6 + horizon]).all()
    assert outputs.of(-1).target == 23 and outputs.of(3).plot_forecast(history=0).axes


@pytest.mark.parametrize("make", [values, arrays])
def test_named_outputs_equal_single_ones_and_survive_saving(make, tmp_path):
    def model(x):
        return x[:, [0, 1, 1, -1], 0] * x[:, :1, 1] * x[:, 1:2, 1]

    x = doubles(3, 3, 2)
    wanted = {"sum": lambda y: y[:, :2].sum(1), "peak": lambda y: np.max(y, axis=1), "noon": 1}
    explainer = wx.Contributions(make(model), baseline=0.0, interactions=3)
    fresh = explainer.attribute_outputs(x, wanted)
    fresh.save(tmp_path / "outputs.wx")
    sharded = explainer.attribute_outputs(x, wanted, out=tmp_path / "folder")
    for outputs in (fresh, wx.load(tmp_path / "outputs.wx"), sharded):
        assert outputs.targets == ("sum", "peak", "noon")
        for name, function in [("sum", lambda z: model(z)[0, :2].sum()), ("peak", lambda z: model(z).max())]:
            assert_allclose(outputs[1:].of(name).signed[1], by_cells(function, x[2]), atol=1e-12)
        single = explainer.attribute(x, target=1)
        assert_allclose(outputs.of(1).signed, single.signed, atol=1e-12)
        pd.testing.assert_frame_equal(outputs.of("noon").interactions(2), single.interactions(2))
        assert "puts noon at" in outputs.of("noon").sentence() and "noon" in outputs._repr_html_()
    drawn = fresh.plot(2).axes[0].images[0].get_array()
    assert_allclose(drawn.sum(1), [fresh.of(name).output[2] for name in wanted])
    assert len(fresh.to_frame()) == 3 * x.size
    with pytest.raises(ValueError, match="not among the outputs"):
        fresh.of(3)


def test_a_few_outputs_go_by_gradients():
    x = doubles(1, 50, 2) / 10
    model = values(lambda x: torch.stack([cubic(x), 1e6 * cubic(-2 * x)], 1))
    runs = [wx.Contributions(model, baseline=0.0, seed=seed).attribute_outputs(x) for seed in range(20)]
    assert {outputs.meta["estimator"] for outputs in runs} == {"gradients"}
    for target, truth in enumerate([cubic_values(x[0]), 1e6 * cubic_values(-2 * x[0])]):
        results = [outputs.of(target) for outputs in runs]
        assert np.mean([relative_error(why.signed[0], truth) for why in results]) < 0.01
        assert np.mean([np.abs(why.signed[0] - truth) <= 2 * why.se[0] for why in results]) > 0.9


@pytest.mark.parametrize("method", ["exact", "mc", "gradients"])
def test_interactions_equal_their_definition(method):
    x = doubles(1, 6, 1)
    why = wx.Contributions(values(tangled), method=method, baseline=0.0, interactions=4).attribute(x)

    def worth(players):
        return tangled(torch.tensor(x * np.isin(range(6), players)[:, None])).item()

    def index(a, b):
        others = set(range(6)) - {a, b}
        coalitions = [list(chosen) for size in range(5) for chosen in combinations(others, size)]
        signs = list(product([([], -1), ([a], 1)], [([], -1), ([b], 1)]))
        return sum(i * j * worth(s + p + q) / (5 * comb(4, len(s))) for s in coalitions for (p, i), (q, j) in signs)

    table = why.interactions()
    assert len(table) == 6 and {*table["a"], *table["b"]} == {f"feature 0, step {t}" for t in why.top(4)["time"]}
    expected = [index(int(a[-1]), int(b[-1])) for a, b in zip(table["a"], table["b"])]
    assert (abs(table["effect"] - expected) <= 3 * table["se"] + 1e-12).all()
    assert table["se"].any() == (method != "exact") and table["se"].max() < 0.1
    assert_allclose(
        np.sort(why.plot_interactions().axes[0].images[0].get_array().compressed()), np.sort(table["effect"])
    )


@pytest.mark.parametrize("seed", range(6))
def test_a_counterfactual_crosses_and_needs_each_of_its_players(seed, tmp_path):
    x = doubles(1, 12, 2, seed=seed)
    options = [{}, {"block": 4}, {"against": -x}, {"since": 5}, {"players": np.arange(12) % 5}, {}][seed]
    reference = {2: -x, 3: np.concatenate([x[:, :6], x[:, 5:6].repeat(6, 1)], 1)}.get(seed, 0 * x)
    explainer = wx.Contributions(values(lambda x, gain: gain * tangled(x)), baseline=0.0)
    explainer.attribute(x, extras={"gain": [2.0]}, **options).save(tmp_path / "why.wx")
    why = wx.load(tmp_path / "why.wx")
    to = 0.7 * why.base[0] + 0.3 * why.output[0]
    table = explainer.counterfactual(why, to=to)

    def output_without(rows):
        changed = x.copy()
        for _, row in rows.iterrows():
            cells = (
                np.arange(12) % 5 == int(row["player"])
                if seed == 4
                else (slice(row["from"], row["to"] + 1), int(row["feature"][-1]))
            )
            changed[0][cells] = reference[0][cells]
        return 2 * tangled(torch.tensor(changed)).item()

    side = np.sign(why.output[0] - to)
    assert_allclose(table["output"], [output_without(table[: row + 1]) for row in range(len(table))])
    assert side * (table["output"].iloc[-1] - to) < 0
    assert all(side * (output_without(table.drop(row)) - to) >= 0 for row in table.index)
    with pytest.warns(UserWarning, match="No removal that was tried"):
        assert explainer.counterfactual(why, to=-side * 100).empty


def test_a_counterfactual_needs_the_explainer_and_the_function_behind_the_result():
    x = abs(doubles(1, 5, 2))
    explainer = wx.Contributions(values(cubic), baseline=0.0)
    why = explainer.attribute(x, players=level_and_last)
    assert explainer.counterfactual(why, to=1.0, players=level_and_last)["player"].tolist() == ["level"]
    with pytest.raises(ValueError, match="Pass players="):
        explainer.counterfactual(why, to=1.0)
    with pytest.raises(ValueError, match="Use the one that made it"):
        wx.Contributions(values(cubic), baseline=1.0).counterfactual(explainer.attribute(x))


# Bad arguments


@pytest.mark.parametrize(
    "settings, options, message",
    [
        ({"method": "fast"}, {}, "method='fast' is not known"),
        ({"baseline": "median"}, {}, "baseline='median' is not known"),
        ({"baseline": "samples"}, {}, r"Call \.fit"),
        ({"interactions": 1}, {}, "interactions must be at least 2"),
        ({"tol": 0}, {}, "tol must be above 0"),
        ({"tol": 0.1, "method": "exact"}, {}, "does not sample"),
        ({}, {"players": [1, 2]}, r"labels of shape \(4,\).*got shape \(2,\)"),
        ({}, {"players": [1, None, 2, 2]}, "no label at step 1"),
        ({}, {"players": [1, 2, np.nan, 2]}, "no label at step 2"),
        ({}, {"players": "hours"}, "players='hours' is not known"),
        ({}, {"players": "codes"}, "needs one token at each step"),
        ({}, {"players": "times"}, "needs a split with times"),
        ({}, {"players": [1, 1, 2, 2], "block": 2}, "Pass only players="),
        ({}, {"players": lambda distance: distance}, "must return a dict"),
        ({}, {"players": lambda distance: {"level": distance.mean(0)}}, r"'level' of players= has shape \(2,\)"),
        ({}, {"players": lambda distance: {"odd": distance * np.nan}}, "'odd' of players= holds NaN"),
        ({}, {"against": np.zeros((2, 4, 2))}, "one series for each of x"),
        ({}, {"against": np.zeros((3, 5, 2))}, "against has 5 steps for series 0"),
        ({}, {"against": np.zeros((4, 2))}, "against must hold a series for each"),
        ({}, {"against": np.full((3, 4, 2), np.nan)}, "Only one of x and against is NaN"),
        ({}, {"against": np.zeros((3, 4, 2)), "since": 1}, "Pass only one"),
        ({}, {"target": [0, 1]}, "target holds 2 targets, but x has 3 series"),
        ({}, {"target": [0, 1, 0.5]}, "Each entry of target must be a whole number"),
    ],
)
def test_bad_arguments_are_refused_before_the_model_is_called(settings, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        wx.Contributions(never, **{"baseline": 0.0, **settings}).attribute(doubles(3, 4, 2), **options)


def test_bad_targets_and_outputs_are_refused_after_the_probe_alone(tmp_path):
    model = Counted(horizons)
    explainer, x = wx.Contributions(values(model, context=30), baseline=0.0), doubles(40, 30, 2)
    with pytest.raises(ValueError, match="target=24 is out of range"):
        explainer.attribute(x, target=[0] * 39 + [24], out=tmp_path)
    with pytest.raises(ValueError, match=r"'day' failed.*one number for each row"):
        explainer.attribute_outputs(x, {"day": lambda y: y.sum(0)})
    assert model.rows < 100


@pytest.mark.parametrize("method", ["mc", "gradients"])
def test_a_series_game_is_freed_without_the_garbage_collector(method):
    games_alive = []

    def model(x):
        games_alive.append(sum(type(thing) is ModelGame for thing in gc.get_objects(0)))
        return cubic(x)

    gc.collect()
    gc.disable()
    try:
        wx.Contributions(values(model), method=method, baseline=0.0, budget=400).attribute(doubles(8, 10, 2))
    finally:
        gc.enable()
    assert 1 <= max(games_alive) <= 3
