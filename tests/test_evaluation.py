"""Masking against a loop over cells, and `evaluate` against its definitions."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from zoo import MODELS, series

import winordx as wx
from winordx.core.series import as_split


def literal(x, scores, lengths, strategy, k=None, fraction=None):
    x, masked = x.copy(), np.zeros(x.shape, bool)
    cells = sorted(((s, t, f) for s, t, f in np.ndindex(x.shape) if 0 < t < lengths[s]), key=lambda c: -scores[c])
    cells = cells if fraction is None else cells[: round(fraction * len(cells))]
    for s, length in enumerate(lengths):
        own, started = [cell[1:] for cell in cells if cell[0] == s], 0
        quota = len(own) if k is None else k
        for t, f in own:
            if (masked[s].sum() if strategy == "std-bal" else started) >= quota:
                break
            if not masked[s, t, f]:
                line, stop = x[s, :length, f].astype(float), t + 1
                while stop < length and (strategy == "end" or abs(line[stop] - line[t]) <= line.std()):
                    stop += 1
                x[s, t:stop, f], masked[s, t:stop, f], started = x[s, t - 1, f], True, started + 1
    return x, masked


@pytest.mark.parametrize("strategy", ["end", "std", "std-bal"])
@pytest.mark.parametrize("selection", [{"k": 1}, {"k": 6}, {"k": 99}, {"fraction": 0.1}])
@pytest.mark.parametrize("seed", range(3))
def test_mask(strategy, selection, seed):
    x, scores, lengths = series(5, seed=seed).cumsum(1), series(5, seed=9 + seed), [14, 1, 7, 14, 2]
    found = wx.evaluation.mask(x, scores, strategy=strategy, lengths=lengths, **selection)
    for ours, expected in zip(found, literal(x, scores, lengths, strategy, **selection)):
        assert_array_equal(ours, expected)


def test_ties_fall_at_random_and_groups_expand():
    x = series(300)
    masked = wx.evaluation.mask(x, np.zeros_like(x), strategy="end", k=1)[1]
    assert masked[:, -1].sum(0).min() > 70 and not masked[:, 0].any()
    exp = wx.WinIT(MODELS["gru"][1](), generator="carry", groups={"outer": [0, 2]}).attribute(x[:3])
    assert wx.evaluation.mask(x[:3], exp, strategy="end", k=99)[1][:, 1:].all(1).tolist() == [[True, False, True]] * 3


def test_evaluate():
    model, x = MODELS["gru"][1]().eval(), series(60)
    data = wx.datasets.from_arrays(x, np.arange(60) % 2, test_fraction=0.5)
    scores, unfitted = series(30, seed=5), wx.WinIT(model, generator="marginal")
    table = wx.evaluate(model, data, {"mine": scores, "WinIT": unfitted}, k=3)
    assert list(table["method"].unique()) == ["mine", "WinIT", "Random"] and not unfitted.is_fitted

    def risk(x):
        return model(torch.tensor(x))[:, -1, 0].sigmoid().detach().numpy()

    test, found = data.test, table.query("method == 'mine'").set_index(["strategy", "selection", "metric"])["value"]
    changed, masked = literal(test.x, scores, test.lengths, "std", k=3)
    assert_allclose(
        found["std", "k=3", "auc_drop"], roc_auc_score(test.y, risk(test.x)) - roc_auc_score(test.y, risk(changed))
    )
    assert_allclose(found["std", "k=3", "prediction_change"], abs(risk(test.x) - risk(changed)).mean(), atol=1e-7)
    assert found["std", "k=3", "cells_masked"] == masked.sum() / 30

    changed, total = test.x.copy(), 0
    for cells in np.argsort(-scores[:, 1:].reshape(30, -1))[:, :3].T:
        before, (t, f) = risk(changed), np.divmod(cells, 3)
        changed[range(30), t + 1, f] = changed[range(30), t, f]
        total += abs(risk(changed) - before).mean()
    assert_allclose(found["", "k=3", "cumulative_difference"], total, atol=1e-6)
    assert len(wx.evaluation.plot(table).axes) == 7


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"explainers": {"a": np.zeros((3, 14, 2))}}, "must have the shape of x"),
        ({"explainers": {"a": np.full((3, 14, 3), np.nan)}}, "cannot be ranked"),
        ({"strategies": ["zero"]}, "'zero' is not known"),
        ({"fraction": 5}, "below 1"),
        ({"at": 14}, "at=14 is outside series 0"),
        ({"at": 0}, "at least 2 steps"),
        ({"background": series(features=2)}, "background has 2 features"),
    ],
)
def test_bad_input(options, error):
    with pytest.raises(ValueError, match=error):
        wx.evaluate(MODELS["gru"][1](), series(), **{"explainers": {"a": series()}} | options)


def metric(table, method, name, strategy):
    return table.query("method == @method and metric == @name and strategy == @strategy")["value"].item()


def values_of(function):
    return wx.Predictor(function, output="values", inputs="torch")


def carried_forward(count, seed):
    """Series in which a third of the cells are measurements, and which those are."""
    rng = np.random.default_rng(seed)
    measured = rng.random((count, 14, 3)) < 0.33
    measured[:, 0] = True
    latest = np.maximum.accumulate(measured * np.arange(14)[:, None], 1)
    return np.take_along_axis(rng.integers(0, 3, measured.shape).astype(np.float32), latest, 1), measured


def literal_edits(x, measured, scores, strategy, mean, k):
    """One series after each of its top cells in turn is set to the mean, or its measurement is dropped."""
    original = x
    x = x.copy()
    measured = measured.copy()
    cells = sorted(((t, f) for t, f in np.ndindex(x.shape) if t > 0), key=lambda cell: -scores[cell])
    for t, f in cells[:k]:
        if strategy == "mean":
            x[t, f] = mean[f]
        else:
            measured[t, f] = False
            for step in range(len(x)):
                x[step, f] = original[step, f] if measured[step, f] else x[step - 1, f]
        yield x.copy()


@pytest.mark.parametrize("strategy", ["mean", "undo"])
@pytest.mark.parametrize("marked", [False, True])
@pytest.mark.parametrize("seed", range(2))
def test_the_small_edits_and_their_cumulative_difference(strategy, marked, seed):
    model = MODELS["gru"][1]().eval()
    x, measured = carried_forward(4, seed)
    if not marked:  # a measurement that repeats the last one cannot be seen
        measured = np.diff(x, axis=1, prepend=np.nan) != 0
    data = replace(as_split(x), measured=measured if marked else None)
    scores = series(4, seed=seed + 5)
    train = series(5, seed=9) + 2

    edits = [literal_edits(*arrays, strategy, train.mean((0, 1)), 20) for arrays in zip(x, measured, scores)]
    paths = np.array([[start, *steps] for start, steps in zip(x, edits)])
    risks = model(torch.tensor(paths).flatten(0, 1))[:, -1, 0].sigmoid().detach().numpy().reshape(4, 21)

    background = {"background": train} if strategy == "mean" else {}
    masked = wx.evaluation.mask(data, scores, strategy=strategy, k=20, **background)[0]
    assert_allclose(masked, paths[:, -1], atol=1e-6)
    table = wx.evaluate(model, data, {"mine": scores}, strategies=[strategy], k=20, fraction=None, **background)
    cumulative = metric(table, "mine", "cumulative_difference", strategy)
    assert_allclose(cumulative, np.abs(np.diff(risks)).sum(1).mean(), atol=1e-6)
    change = metric(table, "mine", "prediction_change", strategy)
    assert_allclose(change, np.abs(risks[:, -1] - risks[:, 0]).mean(), atol=1e-6)


def test_the_mean_is_the_training_parts_and_a_code_stays_a_code():
    x = series(40, 4)
    x[..., 1] = np.random.default_rng(0).choice([1, 4], (40, 4), p=[0.7, 0.3])
    data = wx.datasets.from_arrays(x, np.arange(40) % 2, test_fraction=0.5)
    model = values_of(lambda x: x[:, -1, :2])
    last = data.test.x[:, -1]
    options = {"strategies": "mean", "k": 99, "fraction": None, "cumulative": False}

    table = wx.evaluate(model, data, {"all": data.test.x}, target=0, **options)
    expected = np.abs(last[:, 0] - data.train.x[..., 0].mean()).mean()
    assert_allclose(metric(table, "all", "prediction_change", "mean"), expected, rtol=1e-5)

    declared = wx.evaluate(model, data, {"all": data.test.x}, target=1, categorical=[1], **options)
    fitted = {"all": wx.baselines.Jump(model).fit(data.train, categorical=[1])}
    for table in (declared, wx.evaluate(model, data, fitted, target=1, **options)):
        assert_allclose(metric(table, "all", "prediction_change", "mean"), np.abs(last[:, 1] - 1).mean(), rtol=1e-5)


def test_an_explainer_that_was_not_told_of_the_codes_is_fitted_or_refused():
    model = values_of(lambda x: x.sum((1, 2)))
    x = series().round()
    with pytest.raises(ValueError, match=r"explainers\['FO'\] was not told of all the categorical features"):
        wx.evaluate(model, x, {"FO": wx.baselines.FO(model).fit(x)}, categorical=[0], k=1)
    wx.evaluate(model, x, {"FO": wx.baselines.FO(model)}, categorical=[0], k=1)
    wx.evaluate(model, x, {"FO": wx.baselines.FO(model)}, categorical=[0], k=1, background=x)  # it is fitted for us


def test_a_stretch_of_codes_ends_when_the_code_changes():
    x = np.array([0, 90, 90, 91, 0, 0.0]).reshape(1, 6, 1)
    scores = (np.arange(6) == 1).reshape(x.shape)
    assert wx.evaluation.mask(x, scores, k=1)[1].sum() == 3
    assert wx.evaluation.mask(x, scores, k=1, categorical=[0])[1].sum() == 2


ONE_CELL = {"strategies": ["mean"], "k": 1, "fraction": None, "background": np.zeros((1, 1, 3))}


def test_an_explanation_is_judged_at_its_own_step():
    model = values_of(lambda x: x[..., 0])
    x = series(20)
    lengths = np.tile([14, 12], 10)
    winit = wx.WinIT(model, generator="marginal").fit(0 * x)
    at_10 = winit.attribute(x, lengths=lengths, at=10)
    tables = [
        wx.evaluate(model, x, {"WinIT": at_10}, lengths=lengths, **ONE_CELL),
        wx.evaluate(model, x, {"WinIT": winit}, lengths=lengths, at=10, **ONE_CELL),
        wx.evaluate(model, x, {"WinIT": at_10.values}, lengths=lengths, at=10, **ONE_CELL),
    ]
    for table in tables:
        assert_allclose(metric(table, "WinIT", "prediction_change", "mean"), np.abs(x[:, 10, 0]).mean(), rtol=1e-5)
    everything = wx.evaluate(model, x, {"WinIT": at_10}, lengths=lengths, **ONE_CELL | {"k": 99})
    assert metric(everything, "Random", "cells_masked", "mean") == 10 * 3

    mixed = {"WinIT": at_10, "IG": wx.baselines.IntegratedGradients(model)}
    with pytest.raises(ValueError, match="'WinIT' explains the prediction at step 10 of series 0, and 'IG' the one"):
        wx.evaluate(model, x, mixed, lengths=lengths, **ONE_CELL)


def test_an_explanation_is_judged_on_its_own_target():
    model = values_of(lambda x: x[:, -1] * torch.tensor([1, 100, 100]))
    x = series(20)
    first, second = (wx.baselines.IntegratedGradients(model, target=target) for target in (0, 1))
    table = wx.evaluate(model, x, {"IG": first}, **ONE_CELL | {"k": 99})
    assert_allclose(metric(table, "IG", "prediction_change", "mean"), np.abs(x[:, -1, 0]).mean(), rtol=1e-5)
    with pytest.raises(ValueError, match="'a' explains target=0, and 'b' target=1"):
        wx.evaluate(model, x, {"a": first, "b": second}, **ONE_CELL)
    table = wx.evaluate(model, x, {"a": first, "b": second}, target=0, **ONE_CELL)
    assert metric(table, "b", "prediction_change", "mean") == 0


def test_the_auc_of_one_class_and_of_named_classes():
    x = series(90, 2)
    labels = np.array([1, 2, 5])[x[:, 1].argmax(1)]
    estimator = LogisticRegression().fit(x.reshape(90, -1), labels)
    model = wx.Predictor(estimator, context=2)
    data = replace(as_split(x), y=labels)
    masked = x.copy()
    masked[:, 1, 2] = 0
    before, after = (roc_auc_score(labels == 5, estimator.predict_proba(z.reshape(90, -1))[:, 2]) for z in (x, masked))
    table = wx.evaluate(model, data, {"mine": np.broadcast_to([0, 0, 1], x.shape)}, target="5", **ONE_CELL)
    assert_allclose(metric(table, "mine", "auc_drop", "mean"), before - after)


def test_one_class_gets_a_useful_message():
    data = replace(as_split(series()), y=np.zeros(3, int))
    with pytest.warns(UserWarning, match="are of class 0, and an AUC needs two classes") as caught:
        table = wx.evaluate(MODELS["gru"][1](), data, {"a": series()}, k=2)
    assert len(caught) == 1 and "auc_drop" not in set(table["metric"])


def test_scores_of_other_series_or_another_order_are_refused():
    model = MODELS["gru"][1]()
    x = 1e-12 * series()
    exp = wx.baselines.Jump(model).attribute(x, feature_names=["a", "b", "c"])
    with pytest.raises(ValueError, match="of other series than x"):
        wx.evaluate(model, 2 * x, {"Jump": exp})
    with pytest.raises(ValueError, match="has its features in the order"):
        wx.evaluate(model, as_split(x, feature_names=["b", "a", "c"]), {"Jump": exp})
    with pytest.raises(ValueError, match="order"):
        wx.evaluate(model, exp.data, {"Jump": exp}, background=as_split(x, feature_names=["b", "a", "c"]))


def test_extras_are_cut_with_the_series_and_a_mask_is_told_of_removal():
    model = values_of(lambda x, seen, age: (x * seen).sum((1, 2)) * age)
    x = series(4) + 5
    age = np.arange(1.0, 5)
    extras = {"seen": wx.PerStep(np.ones_like(x), removed=0), "age": age}
    scores = np.zeros_like(x)
    scores[:, 3, 1] = 1
    table = wx.evaluate(model, x, {"mine": scores}, strategies=["mean", "undo"], k=1, at=6, extras=extras)
    for strategy in ("mean", "undo"):
        expected = (x[:, 3, 1] * age).mean()
        assert_allclose(metric(table, "mine", "cumulative_difference", strategy), expected, rtol=1e-4)


def test_padded_windows_and_a_fixed_batch_size():
    layer = torch.nn.Linear(14 * 3, 1)

    def fixed(x):
        assert x.shape == (5, 14, 3)
        return layer(x.flatten(1))

    plain = values_of(lambda x: layer(torch.nn.functional.pad(x, (0, 0, 14 - x.shape[1], 0)).flatten(1)))
    model = wx.Predictor(fixed, output="values", context=14, pad="front", batch_size=5)
    options = {"strategies": ["std", "mean"], "k": 3, "lengths": [14, 6, 9]}
    tables = [wx.evaluate(predictor, series(), {"a": series(seed=1)}, **options) for predictor in (model, plain)]
    assert_allclose(tables[0]["value"], tables[1]["value"], atol=1e-6)


@pytest.mark.parametrize("units", [1e-12, 1e12])
def test_the_table_is_the_same_in_any_units(units):
    model = MODELS["gru"][1]().eval()
    scale = np.array([units, 1, 1], np.float32)
    rescaled = wx.Predictor(lambda x: model(x / torch.tensor(scale)), output="logits", inputs="torch")
    options = {"explainers": {"a": series(seed=1)}, "strategies": ["std-bal", "mean", "undo"], "k": 4}
    expected = wx.evaluate(model, series(), **options).query("method == 'a'")
    table = wx.evaluate(rescaled, series() * scale, **options).query("method == 'a'")
    assert_allclose(table["value"], expected["value"], atol=1e-6)


def test_ordshaps_players_are_ranked_by_the_size_of_their_value():
    model = values_of(lambda x: x.sum((1, 2)))
    x = np.array([0, 0, 1, 1, -3, -3, 2, 2.0]).reshape(1, 8, 1)
    order = wx.OrdShap(model, baseline=0.0).attribute(x, block=2)
    assert np.flatnonzero(wx.evaluation.mask(x, order, strategy="mean", k=4)[1]).tolist() == [4, 5, 6, 7]
    table = wx.evaluate(model, x, {"OrdShap": order}, strategies="mean", k=4, background=0 * x)
    assert metric(table, "OrdShap", "cumulative_difference", "mean") == 10


def test_contributions_are_judged_with_the_later_steps_that_they_score():
    looks_ahead = values_of(lambda x: x[..., 0].flip(1).cumsum(1).flip(1))
    x = series(6)
    why = wx.Contributions(looks_ahead, baseline=0.0).attribute(x, at=4)
    table = wx.evaluate(looks_ahead, x, {"Contributions": why}, **ONE_CELL)
    expected = np.abs(x[:, 4:, 0]).max(1).mean()
    assert_allclose(metric(table, "Contributions", "prediction_change", "mean"), expected, rtol=1e-5)
