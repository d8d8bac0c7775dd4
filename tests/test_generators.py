"""What stands in for a removed observation."""

import numpy as np
import pytest
import torch
from as_a_device import as_a_device
from numpy.testing import assert_allclose, assert_array_equal
from pins import saved
from zoo import D, H, Net, gru, logits, series

import winordx as wx


def with_age(count=12, steps=10):
    """Series whose feature 1 differs between series and is constant within each."""
    x = series(count, steps)
    x[..., 1] = x[:, :1, 1]
    return x


def quick_gru():
    return wx.models.GRUGenerator(epochs=2, hidden=4)


@pytest.mark.parametrize("samples", [None, 3])
def test_a_constant_feature_scores_at_step_0_alone(samples):
    x = with_age()
    winit = wx.WinIT(wx.models.GRUClassifier(D, hidden=H), generator=quick_gru(), samples=samples).fit(x)
    exp = winit.attribute(x[:3])
    assert exp.values[:, 0, 1].all() and not exp.values[:, 1:, 1].any()
    assert exp.values[:, 1:, 0].all()


def test_a_feature_that_changes_in_one_training_series_is_forecast():
    x = with_age()
    x[5, 7:, 1] += 1
    forecast = quick_gru().fit(x).forecast(torch.tensor(x), torch.tensor([4]), 2)
    assert (forecast[:, 0, 0, 0, 1].numpy() != x[:, 3, 1]).all()


def test_what_is_carried_is_saved(tmp_path):
    x = with_age()
    quick_gru().fit(x).save(tmp_path / "generator.wx")
    forecast = wx.load(tmp_path / "generator.wx").forecast(torch.tensor(x), torch.tensor([0, 4]), 2)[:, :, 0, :, 1]
    assert_allclose(forecast[:, 0], x[..., 1].mean(), rtol=1e-5)
    assert_array_equal(forecast[:, 1], x[:, 4:6, 1])


def test_a_generator_of_format_1_carries_nothing():
    x = with_age()
    forecast = saved("GRUGenerator").forecast(torch.tensor(x), torch.tensor([4]), 2)
    assert (forecast[:, 0, 0, 0, 1].numpy() != x[:, 3, 1]).all()


@pytest.mark.parametrize("make", [quick_gru, wx.models.CarryGenerator, wx.models.MarginalGenerator])
def test_forecasts_are_the_same_in_any_units(make):
    x = with_age()
    units = np.array([1e-12, 1e12, 1], np.float32)
    noise = torch.randn(len(x), 10, 2, 3, D)
    plain, rescaled = (
        make().fit(data).forecast(torch.tensor(data), torch.arange(10), 3, noise) for data in (x, x * units)
    )
    assert_allclose(rescaled.numpy() / units, plain, atol=1e-4)


CODES = [0, 1, 4, 5]


def coded(count=20, steps=8, seed=0):
    """A stream of events, a ward that changes once, and a measurement."""
    rng = np.random.default_rng(seed)
    events = rng.choice(CODES, (count, steps), p=[0.1, 0.1, 0.2, 0.6])
    wards = np.repeat(rng.choice(CODES, (count, 2)), steps // 2, 1)
    return np.stack([events, wards, rng.normal(size=(count, steps))], 2).astype(np.float32)


class Unaware:
    """A user's generator, which knows nothing of codes."""

    def forecast(self, x, starts, steps, noise=None):
        return 2.3 + (x.new_zeros(len(x), len(starts), 1, steps, D) if noise is None else 5 * noise)


GENERATORS = {"gru": quick_gru, "carry": lambda: "carry", "marginal": lambda: "marginal", "own": Unaware}


@pytest.mark.parametrize("samples", [None, 4])
@pytest.mark.parametrize("generator", GENERATORS)
def test_the_model_is_given_no_code_that_training_lacked(generator, samples):
    given = set()

    def model(x):
        given.update(x[..., :2].unique().tolist())
        return (x[:, -3:].sum((1, 2)) / 10).sigmoid()

    x = coded()
    predictor = wx.Predictor(model, output="probs", inputs="torch")
    winit = wx.WinIT(predictor, window=3, generator=GENERATORS[generator](), samples=samples).fit(x, categorical=[0, 1])
    exp = winit.attribute(x[:2])
    assert exp.values[..., :2].any() and winit.episodes(exp)
    if samples is None:
        monitor = winit.monitor()
        importance = [monitor.update(step).importance for step in x[0]]
        assert_allclose(importance[-1], exp.by_lag[0, [5, 6, 7], :, [2, 1, 0]], atol=1e-6)
    assert given == set(CODES)


@pytest.mark.parametrize("generator", GENERATORS)
def test_a_new_code_alone_matters(generator):
    x = coded()
    stay = x[:1].copy()
    stay[0, 3, 0] = 2
    model = wx.Predictor(lambda x: 4.0 * (x[..., 0] == 2).sum(1) - 2, output="logits", inputs="torch")
    exp = wx.WinIT(model, generator=GENERATORS[generator]()).fit(x, categorical=[0, 1]).attribute(stay, at=-1)
    assert np.argwhere(exp.values[0]).tolist() == [[3, 0]]


def test_a_ward_is_carried_and_an_event_is_drawn(tmp_path):
    x = coded()
    quick_gru().fit(x, categorical=[0, 1]).save(tmp_path / "generator.wx")
    generator = wx.load(tmp_path / "generator.wx")
    mean = generator.forecast(torch.tensor(x), torch.tensor([5]), 2)[:, 0, 0]
    assert (mean[..., 0] == 5).all()
    assert_array_equal(mean[..., 1], x[:, [4, 4], 1])

    draws = generator.forecast(torch.tensor(x), torch.tensor([5]), 1, torch.randn(len(x), 1, 200, 1, D))[..., 0]
    assert_allclose(
        [(draws == code).float().mean() for code in CODES], [(x[..., 0] == code).mean() for code in CODES], atol=0.03
    )


def test_a_generator_that_came_fitted_counts_as_a_fit_and_keeps_its_codes():
    x = coded()
    model = wx.models.GRUClassifier(D, hidden=H)
    fitted = wx.WinIT(model, generator="marginal").fit(x, categorical=[0])
    reused = wx.WinIT(model, generator=fitted.generator)
    assert reused.is_fitted and not wx.WinIT(model, generator=quick_gru()).is_fitted
    exp = reused.attribute(x[:2])
    assert exp.meta["categorical"] == ["feature 0"]
    assert_array_equal(exp.values, fitted.attribute(x[:2]).values)


@pytest.mark.parametrize("generator", GENERATORS)
@pytest.mark.parametrize("at", [None, -1])
def test_on_a_device_no_generator_needs_float64_and_no_piece_waits(generator, at, monkeypatch):
    x = coded()
    model = wx.models.GRUClassifier(D, hidden=H)
    winit = wx.WinIT(model, window=3, generator=GENERATORS[generator](), samples=2, aggregate="max")
    expected = winit.fit(x, categorical=[0, 1]).attribute(x[:2], at=at)
    waits = []
    for rows in (10_000, 24):
        with as_a_device(monkeypatch, rows) as device:
            exp = winit.attribute(x[:2], at=at)
        waits.append(+device.waits)
        assert exp.meta["engine"] == "resume"
        assert_allclose(exp.values, expected.values, atol=1e-6)
    assert waits[0] == waits[1]


def test_on_a_device_episodes_and_the_monitor_need_no_float64(monkeypatch):
    x = coded()
    winit = wx.WinIT(wx.models.GRUClassifier(D, hidden=H), window=3, generator=quick_gru()).fit(x, categorical=[0])
    exp = winit.attribute(x[:1])
    with as_a_device(monkeypatch):
        episodes = winit.episodes(exp)
        update = winit.monitor().update(x[0, 0].astype(float))
    assert str(episodes) == str(winit.episodes(exp))
    assert_allclose(update.importance[0], exp.by_lag[0, 0, :, 0], atol=1e-6)


def test_a_model_with_an_embedding_of_codes_keeps_its_fast_route():
    def embedded(m, x):
        return m.head(m.rnn(m.table(x[..., 0].long()) + x[..., 2:])[0])

    model = logits(Net(embedded, table=torch.nn.Embedding(6, D), rnn=gru()))
    x = coded()
    winit = wx.WinIT(model, window=3, generator=quick_gru()).fit(x, categorical=[0])
    monitor = winit.monitor()
    importance = monitor.update(x[0, 0]).importance
    exp = winit.attribute(x[:2])
    assert (exp.meta["engine"], monitor.engine) == ("resume", "resume")
    assert_allclose(importance[0], exp.by_lag[0, 0, :, 0], atol=1e-6)
