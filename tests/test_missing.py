"""NaN as a meaningful input."""

import itertools
import math

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.ensemble import HistGradientBoostingClassifier
from zoo import D, Net, Table, gru, logits, oracle, plain, series

import winordx as wx


def aware():
    return Net(lambda m, x: plain(m, torch.cat([x.nan_to_num(), x.isnan()], -1)), rnn=gru(2 * D))


def holed(count=4, steps=10):
    x = series(count, steps)
    x[np.random.default_rng(1).random(x.shape) < 0.3] = x[0, 2] = x[-1, :2, 0] = np.nan
    return x


def test_winit_leaves_missing_cells_missing():
    model, x, generator = aware(), holed(), Table(10, 1, 4)
    exp = wx.WinIT(logits(model), window=4, generator=generator).attribute(x)
    for s, one in enumerate(torch.tensor(x)):
        as_filled = Net(lambda m, z, one=one: model(z.masked_fill(one[: z.shape[1]].isnan(), torch.nan)))
        expected = oracle(as_filled, one.nan_to_num()[None], generator)[0]
        assert_allclose(exp.by_lag[s], expected * ~np.isnan(x[s, ..., None]), atol=1e-5)
    assert exp.meta["engine"] == "resume" and not exp.signed[np.isnan(x)].any()


@pytest.mark.parametrize("method", ["gru", "carry", "marginal", *wx.baselines.__all__])
def test_every_method_scores_them_0_and_never_fills_them(method):
    x, seen = np.repeat(holed(1), 3, 0), []
    model = Net(lambda m, x: m.inner(x).mean(1), inner=aware())  # pooled, so that every call starts at step 0
    if method in wx.baselines.__all__:
        explainer = getattr(wx.baselines, method)(logits(model), **{"Dynamask": {"steps": 3}}.get(method, {}))
    else:
        explainer = wx.WinIT(logits(model), generator=method, engine="prefix")
    explainer.fit(holed(8))
    model.register_forward_pre_hook(lambda _, given: seen.append(given[0].isnan().numpy()))
    exp = explainer.attribute(x)
    assert not exp.values[np.isnan(x)].any() and exp.values[~np.isnan(x)].any()
    whole = [missing for missing in seen if missing.shape[1] == x.shape[1] and missing.any()]  # a probe has no NaN
    for missing in [*whole, seen[-1]]:
        assert (missing == np.isnan(x[0, : missing.shape[1]])).all()
    assert np.isfinite(wx.evaluate(logits(model), x, {"it": exp}, k=2, fraction=None)["value"]).all()


def test_ordshap_equals_its_definition():
    model, x, d = aware(), holed(1, 4), 4

    def w(present, order):
        row = np.where(np.isin(range(d), present)[:, None] | np.isnan(x[0]), x[0], 0.5)
        return model(torch.tensor(row[list(order)][None], dtype=torch.float32))[0, -1, 0].sigmoid().item()

    gamma = np.zeros((d, d))
    for order, i in itertools.product(itertools.permutations(range(d)), range(d)):
        for size in range(d):
            for some in itertools.combinations(set(range(d)) - {i}, size):
                gamma[i, order.index(i)] += (w([*some, i], order) - w(some, order)) / (d * math.comb(d - 1, size) * 6)
    found = wx.OrdShap(logits(model), baseline=0.5).attribute(x)
    assert_allclose(found.gamma[0], gamma, atol=1e-6)
    assert_allclose(found.predictions, w(range(d), range(d)), atol=1e-6)
    sampled = wx.OrdShap(logits(model), baseline=0.5, method="ls", budget=600).attribute(holed(1))
    assert sampled.value[0, 2] == sampled.position[0, 2] == 0 and sampled.calls[0] + sampled.meta["probe_calls"] <= 600


def test_trees_that_read_nan():
    x = holed(200, 3)
    trees = HistGradientBoostingClassifier(max_iter=5).fit(x.reshape(200, -1), x[:, 1, 1] > 0)
    exp = wx.WinIT(wx.Predictor(trees, context=3), generator="marginal").fit(x).attribute(x[:20], at=-1)
    assert exp.values.sum(0).argmax() == 1 * D + 1


@pytest.mark.parametrize("make", [wx.WinIT, wx.OrdShap, wx.baselines.FO])
def test_a_model_that_refuses_them_gets_the_first_one_named(make):
    partly = logits(Net(lambda m, x: plain(m, torch.cat([x[..., :1].nan_to_num(), x[..., 1:]], -1)), rnn=gru()))
    x = series(9, 6)
    explainer = make(partly).fit(x)
    x[1, 2, 0] = x[6, 4, 2] = x[8, 0, 1] = np.nan
    for call in (explainer.attribute, explainer.fit):
        with pytest.raises(ValueError, match="NaN at series 6, step 4, feature 'feature 2', and the model does not"):
            call(x)


def test_training_names_them():
    with pytest.raises(ValueError, match=r"NaN at series \d+, step"):
        wx.models.fit(wx.models.GRUClassifier(D, hidden=4), wx.datasets.from_arrays(holed(10), [0, 1] * 5).train)
