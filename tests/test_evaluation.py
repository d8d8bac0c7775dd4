"""Masking against a loop over cells, and `evaluate` against its definitions."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import roc_auc_score
from zoo import MODELS, series

import winordx as wx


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
    assert list(table["method"].unique()) == ["mine", "WinIT", "Random"] and not unfitted._fitted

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
    ],
)
def test_bad_input(options, error):
    with pytest.raises(ValueError, match=error):
        wx.evaluate(MODELS["gru"][1](), series(), **{"explainers": {"a": series()}} | options)
