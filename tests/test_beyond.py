"""Signed scores, the automatic window, episodes, the monitor and the fused cells."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from zoo import MODELS, D, Net, Table, distribution, gru, last_logits, logits, oracle, plain, series

import winordx as wx
from winordx.paper.beyond_tables import planted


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


def test_the_automatic_window_with_extras_and_with_a_fixed_context():
    def late(x, gain):
        return gain[:, None] * torch.nn.functional.pad(x[..., 0], (4, 0))[:, :-4]

    x = series(6, 50)
    winit = wx.WinIT(wx.Predictor(late, output="values"), window="auto", generator="marginal").fit(x)
    assert winit.attribute(x, extras={"gain": np.ones(6)}).meta["window"] == 5
    fixed = wx.Predictor(lambda x: x[:, 0, 0], output="values", context=7)
    assert wx.WinIT(fixed, window="auto", generator="marginal").fit(x).attribute(x).meta["window"] == 7


@pytest.mark.parametrize("at", [None, -1])
def test_an_episodes_change_is_that_of_removing_it(at):
    model, x = MODELS["gru"][1]().eval(), series(3, 20).cumsum(1)
    winit = wx.WinIT(model, generator="carry", window=4).fit(x)
    exp = winit.attribute(x, lengths=[20, 12, 20], at=at)
    episodes = winit.episodes(exp)
    assert {one.series for one in episodes} == {0, 1, 2} and len(episodes.to_frame()) == len(episodes)
    for one in episodes:
        both, f = np.repeat(x[[one.series], : exp.lengths[one.series]], 2, 0), exp.feature_names.index(one.feature)
        both[1, one.start : one.end + 1, f] = both[0, one.start - 1, f] if one.start else x[..., f].mean()
        changes = -np.diff(model(torch.tensor(both))[..., 0].sigmoid().detach(), axis=0)[0]
        changes = changes[one.start : one.end + 4] if at is None else changes[-1:]
        assert_allclose(one.change, changes[abs(changes).argmax()], atol=1e-5)
        assert ("raised" in str(one)) == (one.direction == "up") == (one.change > 0)
    with pytest.raises(ValueError, match="not of this model"):
        wx.WinIT(wx.models.GRUClassifier(D), generator="carry").episodes(exp)


def test_planted_events_are_found_among_larger_ones():
    data = planted(150, seed=7)
    model = wx.Predictor(lambda x: (4 * torch.nn.functional.pad(x[..., 0], (2, 0))[:, :-2] - 6).sigmoid())
    winit = wx.WinIT(model, generator="carry").fit(data.train)
    overlaps = np.zeros(len(data.test))
    for one in winit.episodes(winit.attribute(data.test), k=1):
        true, found = set(np.flatnonzero(data.test.truth[one.series, :, 0])), set(range(one.start, one.end + 1))
        overlaps[one.series] = len(true & found) / len(true | found) * (one.feature == "feature 0")
    assert (overlaps >= 0.5).mean() >= 0.9


def test_a_model_that_ignores_its_input_has_no_episodes():
    winit = wx.WinIT(lambda x: (0 * x[..., 0]).sigmoid(), generator="carry")
    assert repr(winit.episodes(winit.attribute(series()))) == "No stretch changes the prediction."


def follows_the_batch(winit, x, **extras):
    exp = winit.attribute(x[None], extras={key: [value] for key, value in extras.items()})
    monitor = winit.monitor(extras=extras)
    for t, step in enumerate(x):
        prediction, importance = monitor.update(step)
        starts = np.arange(max(0, t + 1 - exp.meta["window"]), t + 1)
        assert_allclose(importance, exp.by_lag[0, starts, :, t - starts], atol=1e-5)
        assert_allclose(prediction, exp.predictions[0, t], atol=1e-5)
    return monitor


@pytest.mark.parametrize("name", MODELS)
def test_the_monitor_on_every_model(name):
    engine, make = MODELS[name]
    monitor = follows_the_batch(wx.WinIT(logits(make()), window=4, generator="carry"), series(1)[0])
    assert (monitor.engine == "resume") == (engine == "resume")


@pytest.mark.parametrize("generator", ["gru", "marginal", "carry", "unfitted", "own"])
def test_the_monitor_with_generators_groups_and_missing_values(generator):
    model, x = Net(lambda m, x: plain(m, x.nan_to_num(2)), rnn=gru()), series(6)
    x[0, :2, 0] = x[0, 5:8, 1] = x[0, 9] = np.nan
    given = {"unfitted": "carry", "own": Table(14, 1, 5)}.get(generator, generator)
    groups = None if generator == "unfitted" else [[0, 1], [2]]
    winit = wx.WinIT(logits(model), window=5, generator=given, groups=groups, distance="js", compile=True)
    follows_the_batch(winit if generator == "unfitted" else winit.fit(x), x[0])


def test_the_monitor_with_a_context_and_extras():
    model = wx.Predictor(lambda x, gain: gain * x.prod(1).sum(1), output="values", context=3, inputs="torch")
    follows_the_batch(wx.WinIT(model, window=5, generator="carry"), series(1)[0], gain=2.0)


def test_the_monitor_keeps_no_growing_past_and_survives_bad_input():
    monitor, widest = wx.WinIT(model := MODELS["gru"][1](), generator="carry").monitor(), []
    monitor.update(np.zeros(D))
    model.register_forward_pre_hook(lambda _, given: widest.append(given[0].shape[1]))
    for step in series(1, 60)[0]:
        monitor.update(step)
    assert max(widest) <= 3 and len(monitor._past) == 10
    for bad, error in [([1, 2], "3 finite numbers"), ([1, 2, np.inf], "finite"), ([1, 2, np.nan], "does not accept")]:
        with pytest.raises(ValueError, match=error):
            monitor.update(bad)
    assert monitor.update(np.ones(D)).importance.shape == (10, D) and monitor.steps == 62


def test_the_monitor_stops_at_memory_that_it_cannot_follow():
    model = Net(lambda m, x: plain(m, x) + ((x[..., :1] - 7).abs() < 0.01).cummax(1).values, rnn=gru())
    monitor = wx.WinIT(logits(model), generator="carry").monitor()
    for value in (0, 1, 7):
        monitor.update(np.full(D, value))
    for error in ("memory outside its recurrent layers", "has stopped"):
        with pytest.raises(ValueError, match=error):
            monitor.update(np.zeros(D))


@pytest.mark.parametrize("name", [name for name, (engine, _) in MODELS.items() if engine == "resume"])
def test_fused_cells_equal_the_literal_algorithm(name):
    model, x, generator = MODELS[name][1](), series(), Table(14, 2, 4)
    exp = wx.WinIT(logits(model), window=4, generator=generator, samples=2, compile=True).attribute(x)
    assert_allclose(exp.by_lag, oracle(model, x, generator), atol=1e-5)
    assert exp.meta["engine"] == "resume"


def test_without_a_compiler_there_is_a_notice_and_the_same_result(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", str(tmp_path / "no-such-compiler"))
    model = MODELS["gru"][1]()
    with pytest.warns(UserWarning, match="needs a C compiler"):
        exp = wx.WinIT(model, generator="carry", compile=True).attribute(series())
    assert (exp.values == wx.WinIT(model, generator="carry").attribute(series()).values).all()
